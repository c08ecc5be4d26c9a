#!/bin/bash
# Starts one-node Kubernetes in private namespaces, with no route out and no change to this machine's settings.
# in.sh runs a command on its network, and down.sh removes it.
set -euo pipefail
. "$(dirname "$0")/env.sh"
if is_up; then echo "a cluster is already up in $WORK" >&2; exit 1; fi
"$HERE/down.sh" # whatever a killed one left
"$HERE/setup.sh"
mkdir -p "$STATE"/{log,lib,pki,cni}
(
  # A child of the caller's own cgroup in every hierarchy, so that the caller's limits still apply.
  while IFS=: read -r _ controller path; do
    controller=${controller#name=}
    group=/sys/fs/cgroup/${controller:-unified}${path%/}/grpo-cluster
    mkdir -p "$group"
    echo "$group" >>"$STATE/cgroups"
    if [ "$controller" = cpuset ]; then
      for file in cpus mems; do cat "$group/../cpuset.$file" >"$group/cpuset.$file"; done
    fi
    echo $BASHPID >"$group/cgroup.procs"
  done <<<"$(cat /proc/self/cgroup)"
  echo $BASHPID >"$STATE/pid"
  exec env -i CLUSTER_DIR="$WORK" HOME="$STATE" PATH="$WORK/env/bin:/usr/sbin:/usr/bin" \
    setsid unshare --net --mount --pid --uts --ipc --cgroup --mount-proc --kill-child catatonit -- "$HERE/node.sh"
) </dev/null >"$STATE/log/up.log" 2>&1 &
until [ -e "$STATE/ready" ]; do
  kill -0 $! 2>/dev/null || { cat "$STATE/log/up.log"; exit 1; }
  sleep .2
done
cat "$STATE/log/up.log"
