# shellcheck shell=bash

# use_bookworm FOLDER: points apt's commands at an empty Debian 12 system there, so that what they
# download does not depend on the host's distribution or on what it has installed.
use_bookworm() {
    mkdir -p "$1"/{etc/apt/{apt.conf.d,preferences.d},var/lib/apt/lists/partial,var/cache/apt/archives/partial}
    touch "$1/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
        "${BENCHYARD_DEBIAN_MIRROR:-http://deb.debian.org/debian} bookworm main" >"$1/etc/apt/sources.list"
    apt-config dump | sed -n '/^Acquire::https\?::Proxy/Ip' >"$1/apt.conf"
    cat >>"$1/apt.conf" <<END
Dir "$1";
Dir::State::status "$1/status";
APT::Architecture "amd64";
APT::Architectures "amd64";
APT::Install-Recommends "false";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "3";
END
    export APT_CONFIG=$1/apt.conf
    apt-get -q update --error-on=any
}
