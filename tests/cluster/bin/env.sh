# shellcheck shell=bash
# Sourced by the other scripts. CLUSTER_DIR holds the tools and images, which are kept, and the state.
HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
ROOT=$(realpath "$HERE/../../..")
WORK=${CLUSTER_DIR:-${TMPDIR:-/tmp}/grpo-cluster}
STATE=$WORK/state

# Checks the command line too, since the recorded id may have passed to another process.
is_up() { [ -s "$STATE/pid" ] && grep -qsF "tests/cluster/bin/node.sh" "/proc/$(cat "$STATE/pid")/cmdline"; }

builder() { buildah --root "$WORK/buildah/root" --runroot "$WORK/buildah/run" --storage-driver overlay "$@"; }

archive() { # NAME: writes localhost/NAME:dev to where the node loads images from
  local id
  id=$(builder inspect --type image --format '{{.FromImageID}}' "localhost/$1:dev")
  if [ "$id" = "$(cat "$WORK/images/$1.id" 2>/dev/null)" ]; then return; fi
  rm -f "$WORK/images/$1".{id,tar}
  builder push -q --disable-compression "localhost/$1:dev" "docker-archive:$WORK/images/$1.tar:localhost/$1:dev"
  echo "$id" >"$WORK/images/$1.id"
}
