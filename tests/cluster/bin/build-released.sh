#!/bin/bash
# Unpacks the first release, and builds its images as localhost/grpo-*:released, for the test of upgrades.
# Only the operator's is built from its own Dockerfile. The trainer's is its source on today's libraries.
set -euo pipefail
. "$(dirname "$0")/env.sh"
source=$WORK/released
rm -rf "$source"; mkdir "$source"
git -C "$ROOT" archive 9a2a5e047c664a81eb9d89e25340aa20ada8f65f | tar -x -C "$source"
cat >"$source/images/trainer-cpu.Dockerfile" <<E
FROM localhost/grpo-trainer-cpu:dev
COPY . /released
ENV PYTHONPATH=/released/crds:/released/trainer
E
GRPO_IMAGE_SOURCE=$source GRPO_IMAGE_TAG=released "$HERE/build-images.sh" operator trainer-cpu
