# shellcheck shell=sh
# Lists what a machine would lose by starting again from its files. Argument: units|leftovers

if [ "$1" = units ]; then
    [ -d /run/systemd/system ] || exit 0
    systemctl show --all --property=Id,ActiveState,UnitFileState '*.service' | while IFS='=' read -r key value; do
        case $key in
        Id) unit=$value ;;
        ActiveState) state=$value ;;
        UnitFileState)
            case $state-$value in
            active-disabled | active-transient) echo "$unit, which runs but is not enabled" ;;
            inactive-enabled) echo "$unit, which is enabled but stopped" ;;
            esac
            ;;
        esac
    done
    exit 0
fi

# What systemd has started is in a group of its own.
ours=$(cat /proc/self/cgroup 2>/dev/null || true)
for process in /proc/[0-9]*; do
    # shellcheck disable=SC3013 # dash, bash and busybox all have -ef
    if [ "$process" = "/proc/$$" ] || [ "$process/exe" -ef "/proc/$PPID/exe" ]; then continue; fi
    read -r stat 2>/dev/null <"$process/stat" || continue
    # shellcheck disable=SC2086 # its fields
    set -- ${stat##*) }
    # Kernel threads and zombies have no memory.
    if [ "${21}" != 0 ] && [ "$(cat "$process/cgroup" 2>/dev/null)" = "$ours" ]; then
        echo "the process ${stat%) *})"
    fi
done

for file in /tmp/* /tmp/.[!.]* /dev/shm/*; do
    case $file in /tmp/systemd-private-* | /tmp/.*-unix) continue ;; esac
    if [ -e "$file" ]; then echo "$file"; fi
done

while read -r _ place _; do
    case $place in
    /proc/* | /sys/* | /run/*) ;;
    /etc/hosts | /etc/resolv.conf) echo "a change to $place ($(md5sum <"$place" | cut -c1-8))" ;;
    *) echo "the mount $place" ;;
    esac
done </proc/mounts
