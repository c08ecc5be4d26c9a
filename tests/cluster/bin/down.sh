#!/bin/bash
# Ends the one process that up.sh started. Its PID namespace, mounts and network go with it.
set -eu
. "$(dirname "$0")/env.sh"
[ -d "$STATE" ] || exit 0
if is_up; then kill -KILL "$(cat "$STATE/pid")"; fi
[ ! -f "$STATE/cgroups" ] || while read -r group; do
  for _ in $(seq 150); do
    [ -d "$group" ] || break
    find "$group" -depth -type d -delete 2>/dev/null || sleep .2
  done
  [ ! -d "$group" ] || { echo "still in use: $group" >&2; exit 1; }
done <"$STATE/cgroups"
rm -rf --one-file-system "$STATE"
