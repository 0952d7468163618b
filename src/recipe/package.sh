# shellcheck shell=sh
# Installs the packages that are missing. Arguments: fresh|stale NAME[=VERSION]...
index=$1
shift

all() {
    has=$1
    shift
    for package; do "$has" "$package" || return 1; done
}

apt_has() {
    # shellcheck disable=SC2016 # dpkg's own variables
    found=$(dpkg-query --show --showformat='${db:Status-Status} ${Version}' "${1%%=*}" 2>/dev/null) || return 1
    # shellcheck disable=SC2254 # a version may be a pattern, as it may for apt
    case $1 in
    *=*) case $found in "installed "${1#*=}) ;; *) false ;; esac ;;
    *) [ "${found%% *}" = installed ] ;;
    esac
}

apt_install() {
    apt-get install --yes --quiet --no-install-recommends --allow-downgrades -o DPkg::Lock::Timeout=120 \
        -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold "$@"
}

rpm_has() { rpm --query --quiet "$1" || rpm --query --quiet --whatprovides "$1"; }
apk_has() { apk info --installed "$1" >/dev/null; }

if command -v apt-get >/dev/null; then
    all apt_has "$@" && unchanged
    export DEBIAN_FRONTEND=noninteractive
    # An earlier step may have added a source since the index was fetched.
    if [ "$index" = stale ] || ! apt_install "$@"; then
        apt-get update --quiet
        apt_install "$@"
    fi
elif command -v dnf >/dev/null; then
    for package; do
        shift
        case $package in *=*) package=${package%%=*}-${package#*=} ;; esac
        set -- "$@" "$package"
    done
    all rpm_has "$@" && unchanged
    dnf install --assumeyes --setopt=install_weak_deps=False "$@"
elif command -v apk >/dev/null; then
    all apk_has "$@" && unchanged
    apk add --no-progress --update-cache "$@"
else
    echo 'the image has none of apt-get, dnf and apk; use a "run" step' >&2
    exit 1
fi
