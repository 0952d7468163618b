# shellcheck shell=sh
# Runs ansible-playbook on the bench itself. Arguments: FOLDER PLAYBOOK [OPTION]...
private=$1/private files=$1/files playbook=$1/files/$2
shift 2

# Ansible reads the ansible.cfg of the working folder.
cd "${playbook%/*}" || exit
[ -e ansible.cfg ] || cd "$files" || exit
[ -e ansible.cfg ] || export ANSIBLE_ROLES_PATH="${ANSIBLE_ROLES_PATH:-$files/roles:$HOME/.ansible/roles:/usr/share/ansible/roles:/etc/ansible/roles}"

# Ansible refuses to start in a locale that isn't UTF-8.
export LC_ALL="${LC_ALL:-C.UTF-8}" ANSIBLE_PIPELINING="${ANSIBLE_PIPELINING:-1}"
if ! command -v sudo >/dev/null; then
    export ANSIBLE_BECOME_METHOD="${ANSIBLE_BECOME_METHOD:-su}" ANSIBLE_SU_FLAGS="${ANSIBLE_SU_FLAGS:--s /bin/sh}"
fi
# Whatever ansible.cfg says: folded YAML would split a secret past the mask, and a log file would keep it.
export ANSIBLE_STDOUT_CALLBACK=default ANSIBLE_CALLBACK_RESULT_FORMAT=json ANSIBLE_LOG_PATH=/dev/null
export ANSIBLE_NOCOLOR=1 ANSIBLE_FORCE_COLOR=0 ANSIBLE_INVENTORY_ENABLED=yaml ANSIBLE_CALLBACK_PLUGINS="$private"

exec ansible-playbook --connection local --inventory "$files/.benchyard-inventory.json" \
    --extra-vars "@$private/vars.json" "$@" "$playbook"
