# shellcheck shell=bash
# Sourced by the other scripts. CLUSTER_DIR holds the tools and images, which are kept, and the state.
HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
ROOT=$(realpath "$HERE/../../..")
WORK=${CLUSTER_DIR:-${TMPDIR:-/tmp}/grpo-cluster}
STATE=$WORK/state

# Checks the command line too, since the recorded id may have passed to another process.
is_up() { [ -s "${1:-$STATE}/pid" ] && grep -qs "tests/cluster/bin/.*node.sh" "/proc/$(cat "${1:-$STATE}/pid")/cmdline"; }

start_node() { # FOLDER SCRIPT CGROUP: runs the script as the first process of private namespaces
  mkdir -p "$1"/{log,lib,pki,cni}
  (
    # A child of the caller's own cgroup in every hierarchy, so that the caller's limits still apply.
    while IFS=: read -r _ controller path; do
      controller=${controller#name=}
      group=/sys/fs/cgroup/${controller:-unified}${path%/}/$3
      mkdir -p "$group"
      echo "$group" >>"$1/cgroups"
      if [ "$controller" = cpuset ]; then
        for file in cpus mems; do cat "$group/../cpuset.$file" >"$group/cpuset.$file"; done
      fi
      echo $BASHPID >"$group/cgroup.procs"
    done <<<"$(cat /proc/self/cgroup)"
    echo $BASHPID >"$1/pid"
    exec env -i CLUSTER_DIR="$WORK" HOME="$1" PATH="$WORK/env/bin:/usr/sbin:/usr/bin" \
      setsid unshare --net --mount --pid --uts --ipc --cgroup --mount-proc --kill-child catatonit -- "$HERE/$2"
  ) </dev/null >"$1/log/up.log" 2>&1 &
  until [ -e "$1/ready" ]; do
    kill -0 $! 2>/dev/null || { cat "$1/log/up.log"; return 1; }
    sleep .2
  done
  cat "$1/log/up.log"
}

end_node() { # FOLDER: ends the one process that start_node started. Its PID namespace, mounts and network go with it.
  [ -d "$1" ] || return 0
  if is_up "$1"; then kill -KILL "$(cat "$1/pid")"; fi
  [ ! -f "$1/cgroups" ] || while read -r group; do
    for _ in $(seq 150); do
      [ -d "$group" ] || break
      find "$group" -depth -type d -delete 2>/dev/null || sleep .2
    done
    [ ! -d "$group" ] || { echo "still in use: $group" >&2; return 1; }
  done <"$1/cgroups"
  rm -rf --one-file-system "$1"
}

builder() { buildah --root "$WORK/buildah/root" --runroot "$WORK/buildah/run" --storage-driver overlay "$@"; }

archive() { # NAME [TAG]: writes localhost/NAME:TAG to $ARCHIVE. The node loads those of the tag dev as it starts.
  local id tag=${2:-dev} file=$WORK/images/$1
  [ "$tag" = dev ] || file=$WORK/$1-$tag
  ARCHIVE=$file.tar
  id=$(builder inspect --type image --format '{{.FromImageID}}' "localhost/$1:$tag")
  if [ "$id" = "$(cat "$file.id" 2>/dev/null)" ]; then return; fi
  rm -f "$file".{id,tar}
  builder push -q --disable-compression "localhost/$1:$tag" "docker-archive:$ARCHIVE:localhost/$1:$tag"
  echo "$id" >"$file.id"
}
