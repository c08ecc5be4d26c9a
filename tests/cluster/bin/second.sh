#!/bin/bash
# A second node of the cluster that is up, with a kubelet, a containerd and a network of its own. It has only the
# trainer's image. `cut` drops every packet between the nodes until `heal`, and `down` ends it without a word.
set -euo pipefail
. "$(dirname "$0")/env.sh"
is_up || { echo "the cluster is not up" >&2; exit 1; }
OWN=$STATE/second
on() { nsenter -t "$(cat "$1/pid")" --net "${@:2}"; }

link() {
  for _ in $(seq 600); do [ -e "$OWN/wants-link" ] && break; sleep .1; done
  on "$STATE" ip link add second type veth peer name uplink netns "$(cat "$OWN/pid")"
  on "$STATE" sh -ec 'ip addr add 10.244.255.1/30 dev second; ip link set second up
    ip route add 10.244.1.0/24 via 10.244.255.2'
}

case ${1:-} in
  up) end_node "$OWN"; link & start_node "$OWN" second-node.sh grpo-cluster-second ;;
  down) end_node "$OWN" ;;
  cut) on "$OWN" nft -f - <<E
table inet cut {
  chain inward { type filter hook prerouting priority raw; iifname uplink drop; }
  chain outward { type filter hook postrouting priority raw; oifname uplink drop; }
}
E
  ;;
  heal) on "$OWN" nft delete table inet cut ;;
  *) echo "usage: second.sh up|down|cut|heal" >&2; exit 2 ;;
esac
