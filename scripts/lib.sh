# shellcheck shell=bash
# Shared by the scripts in this folder.

# Debian leaves these off an ordinary user's PATH.
[[ :$PATH: == *:/usr/sbin:* ]] || PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

usage() {
    printf 'usage: scripts/%s %s\n' "${0##*/}" "$*" >&2
    exit 2
}

fixtures_folder() { realpath -m "${BENCHYARD_FIXTURES:-$HOME/.cache/benchyard-fixtures}"; }

# Holds a folder for each group of programs that comes from conda-forge.
programs_folder() { realpath -m "${BENCHYARD_PROGRAMS:-$HOME/.cache/benchyard-programs}"; }

# Sets the array `root` to the words that run a command as root with our environment.
# shellcheck disable=SC2034
find_root() {
    root=()
    ((EUID != 0)) || return 0
    command -v sudo >/dev/null || die "this needs root, and there is no sudo"
    # Names, not values, so that no secret shows in the process list. sudo resets PATH regardless.
    local names
    names=$(compgen -e | grep -E '^(HOME$|BENCHYARD_|CARGO_|RUST|https?_proxy$|no_proxy$)' | paste -sd,)
    root=(sudo "--preserve-env=$names" env "PATH=$PATH")
}

# wait_until SECONDS COMMAND...: fails if COMMAND has not succeeded in that time.
wait_until() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}
