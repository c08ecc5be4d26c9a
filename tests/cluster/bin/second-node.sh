#!/bin/bash
# The second node's first process. second.sh starts it inside private namespaces; never run it outside them.
set -euo pipefail
. "$(dirname "$0")/env.sh"
NAME=second SUBNET=10.244.1 OWN=$STATE/second
. "$HERE/node-parts.sh"
isolate
touch wants-link; await ip link show uplink
ip addr add 10.244.255.2/30 dev uplink; ip link set uplink up; ip route add default via 10.244.255.1
start_containerd "$WORK"/images/{pause,grpo-trainer-cpu}.tar
join
touch ready; wait
