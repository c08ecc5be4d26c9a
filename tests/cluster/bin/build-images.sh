#!/bin/bash
# Builds the project's images from images/ on the local base, and loads them if the cluster is up.
set -euo pipefail
. "$(dirname "$0")/env.sh"

# pip in the build gets this machine's certificates and its folder of wheels, if it has one.
certificates=/etc/ssl/certs/ca-certificates.crt
settings=$WORK/pip.conf
printf '[global]\ncert = %s\n' "$certificates" >"$settings"
mounts=(-v "$certificates:$certificates:ro" -v "$settings:/etc/pip.conf:ro")
if [ -d "${PIP_FIND_LINKS:-}" ]; then
  echo "find-links = /wheels" >>"$settings"
  mounts+=(-v "$PIP_FIND_LINKS:/wheels:ro")
fi

source=${GRPO_IMAGE_SOURCE:-$ROOT} tag=${GRPO_IMAGE_TAG:-dev}
[ $# -gt 0 ] || set -- operator trainer-cpu sandbox
for name; do
  started=$SECONDS
  builder bud --layers --isolation chroot --pull-never --build-arg BASE_IMAGE=localhost/python:dev "${mounts[@]}" \
    -f "$source/images/$name.Dockerfile" -t "localhost/grpo-$name:$tag" "$source" >"$WORK/build-$name.log" 2>&1 ||
    { tail -n 40 "$WORK/build-$name.log"; exit 1; }
  archive "grpo-$name" "$tag"
  if is_up; then
    nsenter -t "$(cat "$STATE/pid")" --mount ctr -n k8s.io images import "$ARCHIVE" >/dev/null
  fi
  echo "built grpo-$name in $((SECONDS - started)) s"
done
