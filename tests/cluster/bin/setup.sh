#!/bin/bash
# Installs the cluster's programs and makes the two base images. Needs root, apt and micromamba. Idempotent.
set -euo pipefail
. "$(dirname "$0")/env.sh"
mkdir -p "$WORK/images"

packages=(containerd runc containernetworking-plugins buildah debootstrap catatonit nftables iptables conntrack iproute2)
if ! dpkg -s "${packages[@]}" &>/dev/null; then
  apt-get -o DPkg::Lock::Timeout=300 update -qq
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends \
    "${packages[@]}" >"$WORK/apt.log"
fi
[ -x "$WORK/env/bin/coredns" ] || micromamba create -y -q -p "$WORK/env" -c conda-forge \
  kubernetes-{server,node,client}=1.34.3 coredns=1.8.4 kubernetes-helm=4.2.0

# Unpacked and not installed, since the package would start a service.
if [ ! -x "$WORK/env/bin/promtool" ]; then
  mkdir -p "$WORK/prometheus"
  (cd "$WORK/prometheus" && apt-get -qq -o APT::Sandbox::User=root download prometheus &&
    { apt-get -qq -o APT::Sandbox::User=root download promtool 2>/dev/null || true; } && # apart after Debian 12
    for file in *.deb; do dpkg -x "$file" .; done)
  mv "$WORK"/prometheus/usr/bin/{prometheus,promtool} "$WORK/env/bin"
  rm -rf "$WORK/prometheus"
fi

# From Debian 13. With an older etcd, the API server cannot answer a list from its cache as on users' clusters.
if [ ! -x "$WORK/env/bin/etcd" ]; then
  rm -rf "$WORK/etcd"
  debootstrap --download-only --variant=minbase --include=etcd-server trixie "$WORK/etcd" >"$WORK/etcd.log"
  dpkg -x "$WORK"/etcd/var/cache/apt/archives/etcd-server_*.deb "$WORK/etcd"
  mv "$WORK/etcd/usr/bin/etcd" "$WORK/env/bin"
  rm -rf "$WORK/etcd"
fi

from_files() { # NAME FILES ENTRYPOINT [SETTINGS]
  local container
  container=$(builder from scratch)
  builder add -q "$container" "$2" / >/dev/null
  builder config --entrypoint "$3" --env PATH=/usr/local/bin:/usr/bin:/usr/sbin "${@:4}" "$container"
  builder commit -q --rm "$container" "localhost/$1:dev" >/dev/null
  archive "$1"
}
[ -f "$WORK/images/pause.tar" ] || from_files pause /usr/bin/catatonit '["/catatonit","-P"]'
if [ ! -f "$WORK/images/python.tar" ]; then
  rm -rf "$WORK/rootfs"
  unshare --mount debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
    bookworm "$WORK/rootfs" >"$WORK/debootstrap.log"
  rm -f "$WORK"/rootfs/var/cache/apt/archives/*.deb
  from_files python "$WORK/rootfs" '[]'
  rm -rf "$WORK/rootfs"
fi
# For sessions: an image with no C library and no Python, whose /app is root's.
if [ ! -f "$WORK/images/busybox.tar" ]; then
  rm -rf "$WORK/busybox"
  mkdir -p "$WORK"/busybox/{package,rootfs/{usr/bin,app}}
  (cd "$WORK/busybox" && apt-get -qq -o APT::Sandbox::User=root download busybox-static && dpkg -x ./*.deb package &&
    cp "$(find package -type f -path '*/bin/busybox')" rootfs/usr/bin && ln -s usr/bin rootfs/bin &&
    install -d -m 1777 rootfs/tmp &&
    for name in $(rootfs/bin/busybox --list | grep -vx busybox); do ln -s busybox "rootfs/usr/bin/$name"; done)
  from_files busybox "$WORK/busybox/rootfs" '["/bin/false"]' --workingdir /app
  rm -rf "$WORK/busybox"
fi
