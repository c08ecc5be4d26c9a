# shellcheck shell=bash
# What both nodes do. Each sets NAME, SUBNET and OWN, its folder, and sources this inside its private namespaces.
[ "$PPID" = 1 ] && [ "$(cat /proc/1/comm)" = catatonit ] || { echo "use up.sh" >&2; exit 1; }
CONTROL_PLANE=10.244.0.1
IP=$SUBNET.1
k() { kubectl --kubeconfig "$STATE/admin.conf" --cache-dir "$STATE/cache" "$@"; }
run() { local n=$1; "$@" >"$OWN/log/$n.log" 2>&1 & }
await() {
  local end=$((SECONDS + 120))
  until "$@" &>/dev/null; do
    ((SECONDS < end)) || { echo "timed out: $* (see $OWN/log)"; exit 1; }
    sleep .3
  done
}

isolate() {
  cd "$OWN"; hostname "$NAME"
  mount -t tmpfs tmpfs /run; mount --bind lib /var/lib; mount --bind log /var/log
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ c _; do d=/sys/fs/cgroup/${c#name=}; [ -n "$c" ] || d+=unified; mkdir "$d"
    if [ -z "$c" ]; then mount -t cgroup2 cgroup2 "$d"; else mount -t cgroup -o "${c/name=/none,name=}" cgroup "$d"; fi
  done </proc/self/cgroup
  mount --bind /proc/sys/net /proc/sys/net; mount --rbind /proc/sys /proc/sys
  mount -o remount,bind,ro /proc/sys; mount -o remount,bind,ro /sys   # only /proc/sys/net stays writable
  # kubelet exits unless these read as it wants. Show it private stand-ins; the machine's values don't change.
  for t in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1; do
    f=$(mktemp -p /run); echo "${t#*=}" >"$f"; mount --bind "$f" "/proc/sys/${t%=*}"
  done
  mount --make-rshared /                                              # shared within this namespace only
  ip link set lo up; ip link add cni0 type bridge; ip addr add "$IP/24" dev cni0; ip link set cni0 up
  ip route add 10.96.0.0/16 dev cni0
  sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
}

start_containerd() { # IMAGE_ARCHIVE...
  cat >cni/10.conflist <<E
{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"bridge","bridge":"cni0","isDefaultGateway":true,
 "hairpinMode":true,"ipam":{"type":"host-local","subnet":"$SUBNET.0/24"}}]}
E
  cat >containerd.toml <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true   # root may lack CAP_SYS_RESOURCE
  disable_apparmor = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$OWN/cni" }
E
  run containerd --config containerd.toml; await test -S /run/containerd/containerd.sock
  for t; do ctr -n k8s.io images import "$t" >/dev/null; done
}

join() {
  cat >kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE/pki/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/kubelet/volumeplugins
clusterDNS: [$CONTROL_PLANE]
clusterDomain: cluster.local
resolvConf: ""
oomScoreAdj: 0
imageGCHighThresholdPercent: 100              # no registry to pull from again
evictionHard: {memory.available: 100Mi}       # the default disk thresholds are percentages
E
  run kubelet --kubeconfig="$STATE/admin.conf" --config=kubelet.yaml --node-ip="$IP"
  run kube-proxy --kubeconfig="$STATE/admin.conf" --proxy-mode=iptables --cluster-cidr=10.244.0.0/16 \
    --conntrack-max-per-core=0 --oom-score-adj=0
  await k wait --for=condition=Ready "node/$NAME" --timeout=1s
  k patch node "$NAME" --subresource=status --type=merge -p '{"status":{"capacity":{"nvidia.com/gpu":"8"},"allocatable":{"nvidia.com/gpu":"8"}}}' >/dev/null
  k taint node "$NAME" nvidia.com/gpu=present:NoSchedule >/dev/null       # as a managed cluster taints its GPU nodes
}
