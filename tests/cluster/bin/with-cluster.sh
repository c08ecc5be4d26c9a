#!/bin/bash
# Builds the images, starts the cluster, runs a command in it, and removes the cluster. With no command it only builds.
set -euo pipefail
. "$(dirname "$0")/env.sh"

skip() { echo "Skipping the tests that need a cluster: $1"; exit 0; }
[ "$(uname -sm)" = "Linux x86_64" ] || skip "its programs are built for Linux on x86_64."
[ "$(id -u)" = 0 ] || skip "it needs root."
[ -d /sys/fs/cgroup/memory ] || skip "its kubelet needs the cgroup v1 hierarchies."
for program in apt-get micromamba; do
  command -v $program >/dev/null || { echo "The cluster is installed with $program. Install it first." >&2; exit 1; }
done

"$HERE/setup.sh"
[ -n "${GRPO_TEST_IMAGES_BUILT:-}" ] || "$HERE/build-images.sh"
[ -z "${GRPO_TEST_UPGRADE:-}" ] || "$HERE/build-released.sh" # here, since the cluster has no route out
[ $# -gt 0 ] || exit 0
"$HERE/up.sh"
trap '"$HERE/down.sh"' EXIT
"$HERE/in.sh" "$@"
