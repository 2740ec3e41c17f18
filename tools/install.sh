#!/usr/bin/env bash
# Installs the programs that Berth's tests need, where they are missing or out of date.
#
#   tools/install.sh GROUP...
#
#   test    file system tools, etcd, kube-apiserver and Helm
#   e2e     those, and a container runtime, the rest of Kubernetes and the CSI sidecars
#   kernel  file system tools and QEMU
#   lint    golangci-lint
#   helm    Helm alone
#
# Debian packages go where apt puts them. The rest goes to $BERTH_TOOLS, by default
# ~/.cache/berth/tools. Whatever can be installed is; the exit status is 1 if anything is left.
set -euo pipefail

kubernetes_version=1.34.3
helm_version=4.2

tools=${BERTH_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/berth/tools}
mkdir -p "$tools/bin"
tools=$(cd "$tools" && pwd)
cd "$(dirname "$0")"
go=${GO:-go}
PATH=$PATH:/usr/sbin:/sbin

debian=() # PACKAGE:PROGRAM
conda=()  # PACKAGE=VERSION
built=()  # PROGRAM=GO-PACKAGE

want() {
	local csi=github.com/kubernetes-csi
	case $1 in
	filesystems)
		debian+=(e2fsprogs:mkfs.ext4 xfsprogs:mkfs.xfs util-linux:blkid mount:losetup fdisk:sfdisk)
		;;
	helm)
		conda+=("kubernetes-helm=$helm_version")
		;;
	test)
		want filesystems
		want helm
		conda+=("kubernetes-server=$kubernetes_version")
		built+=(etcd=go.etcd.io/etcd/server/v3)
		;;
	e2e)
		want test
		debian+=(containerd:containerd runc:runc buildah:buildah busybox-static:busybox iproute2:ip
			containernetworking-plugins:/usr/lib/cni/loopback ca-certificates:update-ca-certificates)
		conda+=("kubernetes-node=$kubernetes_version" "kubernetes-client=$kubernetes_version")
		built+=("csi-provisioner=$csi/external-provisioner/v6/cmd/csi-provisioner"
			"csi-resizer=$csi/external-resizer/v2/cmd/csi-resizer"
			"csi-snapshotter=$csi/external-snapshotter/v8/cmd/csi-snapshotter"
			"snapshot-controller=$csi/external-snapshotter/v8/cmd/snapshot-controller")
		;;
	kernel)
		want filesystems
		debian+=(qemu-system-x86:qemu-system-x86_64 busybox-static:busybox cpio:cpio kmod:modprobe)
		;;
	lint)
		built+=(golangci-lint=github.com/golangci/golangci-lint/v2/cmd/golangci-lint)
		;;
	*)
		echo "install.sh: no group '$1'; want test, e2e, kernel, lint or helm" >&2
		exit 2
		;;
	esac
}

status=0
cannot() {
	echo "install.sh: $*" >&2
	status=1
}

install_debian() {
	local entry missing=()
	for entry in "${debian[@]}"; do
		command -v "${entry#*:}" >/dev/null || missing+=("${entry%%:*}")
	done
	((${#missing[@]})) || return 0
	if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
		cannot "system packages need root and apt-get. Install these, or their equivalents: ${missing[*]}"
		return
	fi
	echo "install.sh: installing ${missing[*]}"
	if ! { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null; }; then
		cannot "apt-get could not install ${missing[*]}"
	fi
}

install_conda() {
	local entry verb=create missing=()
	for entry in "${conda[@]}"; do
		compgen -G "$tools/conda/conda-meta/${entry/=/-}[.-]*.json" >/dev/null || missing+=("$entry")
	done
	((${#missing[@]})) || return 0
	if ! command -v micromamba >/dev/null; then
		cannot "micromamba is not on PATH. Install it and run this again, or put the programs of these conda-forge packages on PATH: ${missing[*]}"
		return
	fi
	[[ -d $tools/conda/conda-meta ]] && verb=install
	echo "install.sh: installing ${missing[*]}"
	micromamba "$verb" --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge "${missing[@]}" ||
		cannot "micromamba could not install ${missing[*]}"
}

# A program is current if it was built from the module version that go.mod names.
is_current() {
	local module
	module=$("$go" version -m "$1" 2>/dev/null | awk '$1 == "mod" { print $2, $3 }')
	[[ -n $module ]] && awk -v want="$module" '$1 " " $2 == want { found = 1 } END { exit !found }' go.mod
}

install_built() {
	local entry program
	for entry in "${built[@]}"; do
		program=${entry%%=*}
		is_current "$tools/bin/$program" && continue
		echo "install.sh: building $program, which can take minutes"
		CGO_ENABLED=0 "$go" build -ldflags='-s -w' -o "$tools/bin/$program" "${entry#*=}" ||
			cannot "could not build $program"
	done
}

(($#)) || want ''
for group; do
	want "$group"
done
install_debian
install_conda
install_built
exit "$status"
