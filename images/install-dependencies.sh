#!/bin/sh
# Installs the dependencies of the given extras into /opt/venv. It runs before the source is copied, so that
# a change to the source leaves this layer, by far the largest, as it is.
set -eu
extras=$1
[ -d /opt/venv ] || python3 -m venv /opt/venv
cd /src
mkdir -p cli/grpo_cli crds/grpo_api operator/grpo_operator sandbox/grpo_sandbox trainer/grpo_trainer
echo 'VERSION = "0"' >crds/grpo_api/__init__.py
touch README.md
/opt/venv/bin/pip install --no-cache-dir -c constraints.txt ".[$extras]"
