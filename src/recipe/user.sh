# shellcheck shell=sh
# Adds or changes an account. Arguments: new|old NAME HOME SHELL GROUP...; an empty one is left alone.
state=$1 name=$2 home=$3 shell=$4
shift 4
if [ "$state" = new ] && [ -z "$shell" ]; then
    shell=/bin/bash
    [ -x "$shell" ] || shell=/bin/sh
fi

# Prints the number of an entry in one of the account files.
number() {
    while IFS=: read -r entry _ id _; do
        if [ "$entry" = "$2" ]; then echo "$id"; return; fi
    done <"/etc/$1"
    false
}

if command -v useradd >/dev/null; then
    groups=
    for group; do
        groupadd --force "$group"
        groups=$groups${groups:+,}$group
    done
    if [ "$state" = old ]; then
        exec usermod ${home:+--move-home --home "$home"} ${shell:+--shell "$shell"} \
            ${groups:+--append --groups "$groups"} "$name"
    fi
    own=--user-group
    if number group "$name" >/dev/null; then own=--gid=$name; fi
    exec useradd --create-home --no-log-init "$own" ${home:+--home-dir "$home"} --shell "$shell" \
        ${groups:+--groups "$groups"} "$name"
fi

# A busybox need not have adduser, so the files are edited.
unused() { awk -F: '{ used[$3] } END { n = 1000; while (n in used) n++; print n }' "/etc/$1"; }
add_group() { number group "$1" >/dev/null || echo "$1:x:$(unused group):" >>/etc/group; }
edit() {
    entries=$(entry=$2 name=$name home=$home shell=$shell awk -F: -v OFS=: "\$1 == ENVIRON[\"entry\"] { $3 } 1" "/etc/$1")
    printf '%s\n' "$entries" >"/etc/$1"
}

touch /etc/passwd /etc/group
if [ "$state" = new ]; then
    add_group "$name"
    owner=$(unused passwd):$(number group "$name")
    home=${home:-/home/$name}
    echo "$name:x:$owner::$home:$shell" >>/etc/passwd
    [ ! -e /etc/shadow ] || echo "$name:!:::::::" >>/etc/shadow
    [ -d "$home" ] || { mkdir -p "$home" && chown "$owner" "$home"; }
fi
# shellcheck disable=SC2016 # awk's fields
{
    [ -z "$home" ] || edit passwd "$name" '$6 = ENVIRON["home"]'
    [ -z "$shell" ] || edit passwd "$name" '$7 = ENVIRON["shell"]'
    for group; do
        add_group "$group"
        edit group "$group" '$4 = $4 ($4 == "" ? "" : ",") ENVIRON["name"]'
    done
}
