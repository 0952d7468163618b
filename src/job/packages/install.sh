# shellcheck shell=sh
# The "install" step. Arguments: plan|install apt|rpm FOLDER NAME=VERSION...
# FOLDER has the named packages in named/, and the watched repository's indexes in repository/.
# "plan" refreshes the metadata and prints what would be installed. The server then adds those
# files to repository/, and "install" installs and verifies.
stage=$1 format=$2 folder=$3
shift 3
export DEBIAN_FRONTEND=noninteractive LC_ALL=C
list=/etc/apt/sources.list.d/${folder##*/}.list

apt_install() {
    [ ! -e "$folder/pins" ] || set -- -o "Dir::Etc::Preferences=$folder/pins" "$@"
    apt-get install --yes --quiet --no-install-recommends --allow-downgrades --allow-change-held-packages \
        -o DPkg::Lock::Timeout=120 -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confdef \
        -o Dpkg::Options::=--force-confold "$@" "$folder"/named/*
}

apt_plan() {
    mkdir -p "${list%/*}"
    for index in "$folder"/repository/.index-*; do
        echo "deb [trusted=yes] file:$folder/repository ${index##*/}/"
    done >"$list"
    apt-get update --quiet >&2 || echo "benchyard: not all of the bench's own sources could be refreshed" >&2
    apt_install --simulate 2>/dev/null && return
    # apt considers only a dependency's newest version, but an older build needs the parts of its own.
    printf 'Package: /./\nPin: version %s\nPin-Priority: 1001\n' "${1#*=}" >"$folder/pins"
    apt_install --simulate 2>/dev/null || rm "$folder/pins"
}

apt_has() {
    # shellcheck disable=SC2016 # dpkg's own variables
    found=$(dpkg-query --show --showformat='${db:Status-Status} ${Version}\n' "$1" | sed -n 's/^installed //p' | sort -u)
    [ -n "$found" ] && dpkg --compare-versions "$found" eq "$2"
}

# The server has checked these files, by the repository's checksums and signature.
rpm_install() {
    dnf install --repofrompath="benchyard-watched,$folder/repository" --setopt=benchyard-watched.gpgcheck=0 \
        --setopt=benchyard-watched.repo_gpgcheck=0 --setopt=localpkg_gpgcheck=0 --setopt=install_weak_deps=False \
        --setopt='*.skip_if_unavailable=1' "$@" "$folder"/named/*
}

rpm_plan() { rpm_install --refresh --assumeno 2>/dev/null; }

rpm_has() {
    found=$(rpm --query --queryformat '%{EPOCHNUM}:%{VERSION}-%{RELEASE}\n' "$1" | sed 's/^0://')
    echo "$found" | grep -qxF -- "$2"
}

case $format in apt) tool=apt-get ;; *) tool=dnf ;; esac
if ! command -v $tool >/dev/null; then
    echo "benchyard: the watched repository needs $tool, which this bench lacks" >&2
    exit 1
fi

if [ "$stage" = plan ]; then
    "${format}_plan" "$@" 2>"$folder/refreshed"
    exit
fi

trap 'rm -rf "$folder" "$list"' EXIT
# apt tries each compression of the local index, and reports those that it misses.
grep -v -e "file:$folder" -e 'File not found' -e 'Method gave a blank filename' "$folder/refreshed" || true
case $format in apt) apt_install ;; *) rpm_install --assumeyes ;; esac
for package; do
    if ! "${format}_has" "${package%%=*}" "${package#*=}"; then
        echo "benchyard: ${package%%=*} should be at ${package#*=}, but the bench has: ${found:-nothing}" >&2
        exit 1
    fi
    echo "benchyard: ${package%%=*} ${package#*=} is installed"
done
