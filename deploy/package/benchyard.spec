# scripts/package defines `release_version` and `work`, and lays out the files.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.zstdio

Name: benchyard
Version: %{release_version}
Release: 1
Summary: Test-bench orchestrator
License: Apache-2.0
Requires: ca-certificates, gnupg2, tzdata
Requires(post): coreutils, grep, shadow-utils, util-linux
Recommends: podman, slirp4netns, fuse-overlayfs, nftables, iproute, git-core
Suggests: libvirt-daemon-kvm, qemu-img, openssh-clients

%description
Benchyard keeps warm pools of VMs and containers, configured from git, and
gives every CI job and every tester a clean one at once.

%install
cp -a '%{work}/root/.' '%{buildroot}'

%post -f %{work}/post

%preun -f %{work}/preun

%postun -f %{work}/postun

%files
%dir /etc/benchyard
%config(noreplace) /etc/benchyard/benchyard.yaml
/usr/bin/*
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%dir /usr/share/doc/benchyard
%license /usr/share/doc/benchyard/copyright
%license /usr/share/doc/benchyard/notices.gz
%doc /usr/share/doc/benchyard/*.md
%doc /usr/share/doc/benchyard/deploy
%doc /usr/share/doc/benchyard/docs
