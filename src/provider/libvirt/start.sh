# shellcheck shell=sh
# Installs and starts the agent in a VM. It may be run at every boot, and more than once.
set -e
seed=${0%/*}
agent=/usr/local/lib/benchyard/agent
unit=/etc/systemd/system/benchyard-agent.service

mkdir /run/benchyard-started 2>/dev/null || exit 0
if [ ! -x "$agent" ]; then
    mkdir -p "${agent%/*}"
    cp "$seed/agent" "$agent"
    chmod 755 "$agent"
fi

if [ ! -d /run/systemd/system ]; then
    cd /
    setsid sh -c "while :; do env -i $agent port; sleep 1; done" </dev/null >/dev/console 2>&1 &
elif [ ! -e "$unit" ]; then
    cat >"$unit" <<END
[Unit]
Description=Benchyard agent
StartLimitIntervalSec=0
[Service]
ExecStart=/usr/bin/env -i $agent port
Restart=always
KillMode=process
OOMPolicy=continue
TasksMax=infinity
END
    mkdir -p /etc/systemd/system/multi-user.target.wants
    ln -s "$unit" /etc/systemd/system/multi-user.target.wants/
    systemctl start --no-block benchyard-agent
fi
