# shellcheck shell=sh
# Functions that build and publish packages with the real tools, into the current folder.

# deb NAME VERSION [DEPENDS]: its program prints its version.
deb() {
    root=$(mktemp -d)
    mkdir -p pool "$root/DEBIAN" "$root/usr/bin"
    printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: Test <test@example.com>\nDescription: d\n%s' \
        "$1" "$2" "${3:+Depends: $3
}" >"$root/DEBIAN/control"
    printf '#!/bin/sh\necho this is %s %s\n' "$1" "$2" >"$root/usr/bin/$1"
    chmod -R 755 "$root"
    dpkg-deb --root-owner-group -Zgzip --build "$root" pool >/dev/null
}

# rpm_package NAME [EPOCH:]VERSION [REQUIRES]: its release is 1.
rpm_package() {
    root=$(mktemp -d)
    case $2 in *:*) echo "Epoch: ${2%:*}" ;; esac >"$root/spec"
    cat >>"$root/spec" <<END
Name: $1
Version: ${2#*:}
Release: 1
Summary: s
License: MIT
BuildArch: noarch
AutoReq: no
${3:+Requires: $3}
%description
%install
mkdir -p %buildroot/usr/bin
echo 'echo this is $1 $2' >%buildroot/usr/bin/$1
%files
%attr(755, root, root) /usr/bin/$1
END
    rpmbuild --quiet -bb --dbpath "$root" --define "_topdir $root" --define "_rpmdir $PWD" \
        --define '__os_install_post %nil' "$root/spec"
}

# index: the first half of publishing the suite "stable".
index() {
    mkdir -p dists/stable/main/binary-amd64
    apt-ftparchive packages pool | xz -1 >index.new
    mv index.new dists/stable/main/binary-amd64/Packages.xz
}

# release FOLDER [OPTION...]: prints its Release file.
release() { apt-ftparchive release "$@"; }

# sign KEY FOLDER: the second half.
sign() {
    release "$2" | gpg --batch --yes --local-user "$1" --clearsign --output signed.new
    mv signed.new "$2/InRelease"
}

# repodata KEY [OPTION...]
repodata() {
    key=$1
    shift
    createrepo_c --quiet --no-database "$@" .
    gpg --batch --yes --local-user "$key" --armor --detach-sign repodata/repomd.xml
}

# primary_as_zstd KEY: in a repodata folder. Debian 12's createrepo_c can't write zstd itself.
primary_as_zstd() {
    old=$(echo ./*primary.xml.gz)
    zcat "$old" | zstd >new
    sum=$(sha256sum new | cut -d' ' -f1)
    sed -i "s/$(sha256sum "$old" | cut -d' ' -f1)/$sum/; s/primary.xml.gz/primary.xml.zst/; /<size>/d" repomd.xml
    mv new "$sum-primary.xml.zst"
    gpg --batch --yes --local-user "$1" --armor --detach-sign repomd.xml
}
