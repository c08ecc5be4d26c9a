#!/bin/bash
# The cluster's first process. up.sh starts it inside the private namespaces; never run it outside them.
set -euo pipefail
. "$(dirname "$0")/env.sh"
NAME=node SUBNET=10.244.0 OWN=$STATE
. "$HERE/node-parts.sh"
isolate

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
run etcd --data-dir /run/etcd --quota-backend-bytes $((8 << 30))
# It shares few cores with all that is tested, so it trades memory for fewer garbage collections.
GOGC=400 GOMEMLIMIT=9GiB run kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$IP --service-cluster-ip-range=10.96.0.0/16 \
  --authorization-mode=RBAC --allow-privileged \
  --enable-admission-plugins=OwnerReferencesPermissionEnforcement,ExtendedResourceToleration \
  --client-ca-file=pki/ca.crt --tls-cert-file=pki/tls.crt --tls-private-key-file=pki/tls.key \
  --service-account-{key,signing-key}-file=pki/sa.key --service-account-issuer=https://kubernetes.default.svc \
  --kubelet-client-certificate=pki/admin.crt --kubelet-client-key=pki/admin.key --kubelet-preferred-address-types=InternalIP

start_containerd "$WORK"/images/*.tar

await k get --raw /readyz; echo "API ready at ${SECONDS}s"
run kube-controller-manager --kubeconfig=admin.conf --leader-elect=false --secure-port=0 \
  --service-account-private-key-file=pki/sa.key --root-ca-file=pki/ca.crt --flex-volume-plugin-dir=/run/flex
run kube-scheduler --kubeconfig=admin.conf --leader-elect=false --secure-port=0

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
run coredns -conf Corefile
join
await k get serviceaccount default; echo "cluster ready at ${SECONDS}s"
touch ready; wait
