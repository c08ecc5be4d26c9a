#!/bin/bash
# Installs the committed source outside the checkout, from a wheel and then from a git URL, and runs the
# quickstart with each. With the wheel it also follows the tutorials that need no cluster.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

git clone -q "$root" clone
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./clone
mv clone/examples clone/constraints.txt .
rm -rf clone

# Older versions of pip take no git URL without a host.
for source in "file://$work/$(echo dist/*.whl)" "git+file://localhost$root"; do
  venv/bin/pip install --quiet --no-compile -c constraints.txt "grpo-operator[trainer,sandbox] @ $source"
  venv/bin/grpo run examples/quickstart.yaml --dir run
  venv/bin/grpo status run --json | grep '"beyondNoise": true'
  if [[ $source == file:* ]]; then
    (cd "$root" && GRPO_TEST_BIN=$work/venv/bin .venv/bin/pytest -q -m acceptance tests/tutorials)
  fi
  venv/bin/pip uninstall --quiet --yes grpo-operator
  rm -rf run
done
