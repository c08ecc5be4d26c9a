#!/bin/bash
# The cluster's first process. up.sh starts it inside the private namespaces; never run it outside them.
set -euo pipefail
. "$(dirname "$0")/env.sh"
[ "$PPID" = 1 ] && [ "$(cat /proc/1/comm)" = catatonit ] || { echo "use up.sh" >&2; exit 1; }
IP=10.244.0.1
k() { kubectl --kubeconfig "$STATE/admin.conf" --cache-dir "$STATE/cache" "$@"; }
await() {
  local end=$((SECONDS + 120))
  until "$@" &>/dev/null; do
    ((SECONDS < end)) || { echo "timed out: $* (see $STATE/log)"; exit 1; }
    sleep .3
  done
}

cd "$STATE"; hostname node
run() { local n=$1; "$@" >"$STATE/log/$n.log" 2>&1 & }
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
ip link set lo up; ip link add cni0 type bridge; ip addr add $IP/24 dev cni0; ip link set cni0 up
ip route add 10.96.0.0/16 dev cni0
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1

key() { openssl ecparam -name prime256v1 -genkey -noout -out "pki/$1.key"; }
key ca; key sa; key tls; key admin
openssl req -x509 -key pki/ca.key -subj /CN=test-ca -addext keyUsage=critical,keyCertSign -out pki/ca.crt
sign() { openssl req -x509 -CA pki/ca.crt -CAkey pki/ca.key -key "pki/$1.key" -out "pki/$1.crt" -subj "$2" \
  -addext basicConstraints=CA:FALSE "${@:3}" 2>/dev/null; }
sign tls /CN=node -addext "subjectAltName=IP:$IP,IP:10.96.0.1,DNS:kubernetes.default.svc"
sign admin /O=system:masters/CN=admin
cat >admin.conf <<E
{"apiVersion":"v1","kind":"Config","current-context":"t",
 "clusters":[{"name":"t","cluster":{"server":"https://$IP:6443","certificate-authority":"$STATE/pki/ca.crt"}}],
 "users":[{"name":"t","user":{"client-certificate":"$STATE/pki/admin.crt","client-key":"$STATE/pki/admin.key"}}],
 "contexts":[{"name":"t","context":{"cluster":"t","user":"t","namespace":"default"}}]}
E
run etcd --data-dir /run/etcd
# etcd 3.4.16 lacks RequestWatchProgress: with WatchList on, a watch with no resourceVersion fails.
run kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$IP --service-cluster-ip-range=10.96.0.0/16 \
  --feature-gates=WatchList=false,SizeBasedListCostEstimate=false \
  --authorization-mode=RBAC --allow-privileged \
  --enable-admission-plugins=OwnerReferencesPermissionEnforcement,ExtendedResourceToleration \
  --client-ca-file=pki/ca.crt --tls-cert-file=pki/tls.crt --tls-private-key-file=pki/tls.key \
  --service-account-{key,signing-key}-file=pki/sa.key --service-account-issuer=https://kubernetes.default.svc \
  --kubelet-client-certificate=pki/admin.crt --kubelet-client-key=pki/admin.key --kubelet-preferred-address-types=InternalIP

cat >cni/10.conflist <<E
{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"bridge","bridge":"cni0","isDefaultGateway":true,
 "hairpinMode":true,"ipam":{"type":"host-local","subnet":"10.244.0.0/24"}}]}
E
cat >containerd.toml <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:dev"
  restrict_oom_score_adj = true   # root may lack CAP_SYS_RESOURCE
  disable_apparmor = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$STATE/cni" }
E
run containerd --config containerd.toml; await test -S /run/containerd/containerd.sock
for t in "$WORK"/images/*.tar; do ctr -n k8s.io images import "$t" >/dev/null; done

await k get --raw /readyz; echo "API ready at ${SECONDS}s"
run kube-controller-manager --kubeconfig=admin.conf --leader-elect=false --secure-port=0 \
  --service-account-private-key-file=pki/sa.key --root-ca-file=pki/ca.crt --flex-volume-plugin-dir=/run/flex
run kube-scheduler --kubeconfig=admin.conf --leader-elect=false --secure-port=0

cat >kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $STATE/pki/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/kubelet/volumeplugins
clusterDNS: [$IP]
clusterDomain: cluster.local
resolvConf: ""
oomScoreAdj: 0
imageGCHighThresholdPercent: 100              # no registry to pull from again
evictionHard: {memory.available: 100Mi}       # the default disk thresholds are percentages
E
cat >Corefile <<E
.:53 {
  bind $IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $STATE/admin.conf t
    pods insecure
  }
}
E
run kubelet --kubeconfig=admin.conf --config=kubelet.yaml --node-ip=$IP
run kube-proxy --kubeconfig=admin.conf --proxy-mode=iptables --cluster-cidr=10.244.0.0/24 --conntrack-max-per-core=0 --oom-score-adj=0
run coredns -conf Corefile
await k wait --for=condition=Ready node/node --timeout=1s
k patch node node --subresource=status --type=merge -p '{"status":{"capacity":{"nvidia.com/gpu":"8"},"allocatable":{"nvidia.com/gpu":"8"}}}' >/dev/null
k taint node node nvidia.com/gpu=present:NoSchedule >/dev/null       # as a managed cluster taints its GPU nodes
await k get serviceaccount default; echo "cluster ready at ${SECONDS}s"
touch ready; wait
