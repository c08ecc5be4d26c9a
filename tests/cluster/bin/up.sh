#!/bin/bash
# Starts one-node Kubernetes in private namespaces, with no route out and no change to this machine's settings.
# in.sh runs a command on its network, and down.sh removes it.
set -euo pipefail
. "$(dirname "$0")/env.sh"
if is_up; then echo "a cluster is already up in $WORK" >&2; exit 1; fi
"$HERE/down.sh" # whatever a killed one left
"$HERE/setup.sh"
start_node "$STATE" node.sh grpo-cluster
