# shellcheck shell=sh
# What both packages do around their files; scripts/package puts it before each call.
# rpm would expand a per cent sign, so there is none.
set -e
home=/var/lib/benchyard
drop_in=/etc/systemd/system/benchyard.service.d
linger=/var/lib/systemd/linger

systemd_runs() { test -d /run/systemd/system; }

# Rootless Podman needs a range of ids, and useradd gives a system user none.
add_range() {
    touch "/etc/$1"
    if grep -q '^benchyard:' "/etc/$1"; then return; fi
    first=100000
    while IFS=: read -r _ start count || [ "$start" ]; do
        case $start$count in '' | *[!0-9]*) continue ;; esac
        [ $((start + count)) -le "$first" ] || first=$((start + count))
    done <"/etc/$1"
    usermod "--add-$1s" "$first-$((first + 65535))" benchyard
}

# As the user, so that root follows no link in a folder that isn't its own.
# shellcheck disable=SC2016
fill_home() {
    runuser -u benchyard -- env --ignore-environment --chdir="$home" HOME="$home" PATH=/usr/bin:/bin sh -ec '
        if [ -e lab ] || [ -e data ]; then exit; fi
        # Some builds of Podman would copy the whole image for each container.
        mkdir -p .config/containers
        { echo "[storage]"; echo "driver = \"overlay\""; } >.config/containers/storage.conf
        rm -rf .starter
        said=$(benchyard init .starter 2>&1) || { echo "$said" >&2; exit 1; }
        mv .starter/lab .
        rm -r .starter'
}

# Podman gets its cgroups from the user's own systemd, whose name a packaged unit can't know.
attach_user_manager() {
    uid=$(id -u benchyard)
    mkdir -p "$drop_in" "$linger"
    cat >"$drop_in/10-user-manager.conf" <<END
# Written by the package at each upgrade. Use "systemctl edit benchyard" for your own changes.
[Unit]
Wants=user@$uid.service
After=user@$uid.service

[Service]
Environment=XDG_RUNTIME_DIR=/run/user/$uid DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/$uid/bus
END
    # Or logging out as that user would end it, and the benches with it.
    touch "$linger/benchyard"
}

after_install() {
    getent passwd benchyard >/dev/null ||
        useradd --system --user-group --home-dir "$home" --shell /bin/sh --comment Benchyard benchyard
    add_range subuid
    add_range subgid
    # A folder that is new, or a volume that was just mounted.
    if [ ! -d "$home" ] || [ -O "$home" ]; then install -d -m 750 -o benchyard -g "$(id -g benchyard)" "$home"; fi
    fill_home
    attach_user_manager
    if systemd_runs; then
        systemctl daemon-reload
        systemctl try-restart benchyard.service || echo "benchyard did not restart; see: journalctl -u benchyard" >&2
    fi
}

before_removal() {
    if systemd_runs; then systemctl stop benchyard.service; fi
    if command -v systemctl >/dev/null; then systemctl --quiet disable benchyard.service; fi
}

after_removal() {
    rm -f "$drop_in/10-user-manager.conf" "$linger/benchyard"
    [ ! -d "$drop_in" ] || rmdir --ignore-fail-on-non-empty "$drop_in"
    if systemd_runs; then systemctl daemon-reload; fi
    echo "benchyard: $home, its user and any benches are kept"
}
