#!/bin/bash
# Builds the GPU image as far as Debian's and Python's registries allow, and runs images/check_entry_points.py in
# it as a pod would: as the image's user, with a read-only root, and here with no network.
#
# The base is the test cluster's Debian, which tests/cluster/bin/setup.sh makes. flash-attn and FlashInfer's
# kernels are left out. It needs root and 15 GB of disk. It leaves nothing behind, unless it is given a folder
# to work in; a second run there finds the packages installed.
set -euo pipefail
work=${1:+$(realpath -m "$1")}
cd "$(dirname "$0")/.."
base=${CLUSTER_DIR:-${TMPDIR:-/tmp}/grpo-cluster}/images/python.tar
[ -f "$base" ] || { echo "There is no $base. Run tests/cluster/bin/setup.sh first." >&2; exit 2; }

is_kept=$work
work=${work:-$(mktemp -d -t grpo-gpu-image.XXXXXX)}
builder() { buildah --root "$work/root" --runroot "$work/run" --storage-driver overlay "$@"; }
clean_up() {
  builder rm --all >/dev/null
  ! mountpoint -q "$work/root/overlay" || umount "$work/root/overlay"
  [ -n "$is_kept" ] || rm -rf --one-file-system "$work"
}
trap clean_up EXIT

# No folder of local wheels is offered, since a CPU build of torch in it would win over the CUDA build.
certificates=/etc/ssl/certs/ca-certificates.crt
mkdir -p "$work/opt"
printf '[global]\ncert = %s\ntimeout = 180\n' "$certificates" >"$work/pip.conf"
builder pull -q "docker-archive:$base" >/dev/null
# /opt is a folder of this machine. As a layer, it would take three more times its size while it is committed.
builder bud --isolation chroot --pull-never -f images/trainer-gpu.Dockerfile -t localhost/gpu \
  --build-arg BASE_IMAGE=localhost/python:dev --build-arg FLASH_ATTN=0 --build-arg FLASHINFER_KERNELS=0 \
  -v "$certificates:$certificates:ro" -v "$work/pip.conf:/etc/pip.conf:ro" -v "$work/opt:/opt" .
echo "/opt holds $(du -sh "$work/opt" | cut -f 1)."

setting() { builder inspect --type image --format "$1" localhost/gpu; }
root=$(builder mount "$(builder from --pull-never localhost/gpu)")
mapfile -t variables < <(setting '{{range .OCIv1.Config.Env}}{{println .}}{{end}}' | grep .)
# shellcheck disable=SC2016
unshare --mount --net --pid --fork bash -euc '
  root=$1 opt=$2 user=$3 && shift 3
  ip link set lo up
  mount --bind -o ro "$root" "$root"
  mount --bind -o ro "$opt" "$root/opt"
  mount -t proc proc "$root/proc"
  mount -t sysfs -o ro sysfs "$root/sys"
  mount --rbind /dev "$root/dev"
  mount -t tmpfs tmpfs "$root/dev/shm"
  mount -t tmpfs tmpfs "$root/tmp"
  exec chroot --userspec="$user" "$root" env -i "$@"
' - "$root" "$work/opt" "$(setting '{{.OCIv1.Config.User}}')" -C "$(setting '{{.OCIv1.Config.WorkingDir}}')" \
  "${variables[@]}" python /src/images/check_entry_points.py
