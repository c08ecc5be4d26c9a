#!/bin/bash
# Runs a command on the cluster's network, with the cluster's kubeconfig and no other.
set -eu
. "$(dirname "$0")/env.sh"
is_up || { echo "the cluster is not up" >&2; exit 1; }
exec nsenter -t "$(cat "$STATE/pid")" --net env -u KUBERNETES_SERVICE_HOST PATH="$WORK/env/bin:$PATH" \
  KUBECONFIG="$STATE/admin.conf" GRPO_TEST_KUBECONFIG="$STATE/admin.conf" KUBECACHEDIR="$STATE/cache" \
  HELM_{CACHE,CONFIG,DATA}_HOME="$STATE/helm" "$@"
