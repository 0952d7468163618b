//! The lab that is measured, and the same thirty steps as a playbook.

pub fn role(recipes: &str, more: &str) -> String {
    format!("image: debian-12\nrecipes: [{recipes}]\nsize: {{ memory: 512MiB }}\n{more}\n")
}

/// Each step as a recipe's and as Ansible's: 4 users, 8 directories, 10 templates, 8 commands.
fn steps(template: &str) -> (String, String) {
    let users = (0..4).map(|n| (format!("user: user{n}"), format!("user: {{ name: user{n}, shell: /bin/bash }}")));
    let directories = (0..8).map(|n| {
        let access = format!("owner: user{0}, group: user{0}, mode: '0750'", n % 4);
        (
            format!("{{ directory: /srv/app{n}, {access} }}"),
            format!("file: {{ path: /srv/app{n}, state: directory, {access} }}"),
        )
    });
    let templates = (0..10).map(|n| {
        let path = format!("/srv/app{}/{n}.conf", n % 8);
        (
            format!("{{ template: {path}, source: app.j2, mode: '0640' }}"),
            format!("template: {{ dest: {path}, src: {template}, mode: '0640' }}"),
        )
    });
    let commands = (0..8).map(|n| {
        let (command, made) =
            (format!("sort /srv/app{n}/{n}.conf > /srv/app{n}/sorted"), format!("/srv/app{n}/sorted"));
        (format!("{{ run: {command}, creates: {made} }}"), format!("shell: {{ cmd: {command}, creates: {made} }}"))
    });
    users
        .chain(directories)
        .chain(templates)
        .chain(commands)
        .map(|(ours, theirs)| (format!("  - {ours}\n"), format!("  - {theirs}\n")))
        .unzip()
}

pub fn files(public_key: &str) -> Vec<(&'static str, String)> {
    let template = "lab/recipes/thirty/templates/app.j2";
    let (recipe, tasks) = steps(template);
    let settings = "providers: { here: { kind: libvirt, capacity: { cpus: 10 } } }
images: { debian_sources: ['deb [trusted=yes] http://198.51.100.2/debian {suite} main'] }";
    let ansible =
        "[defaults]\nhost_key_checking = False\nprivate_key_file = key\nremote_user = root\nremote_port = 2222
interpreter_python = /usr/bin/python3\n[ssh_connection]\npipelining = True\n";
    let mut files = vec![
        ("./benchyard.yaml", settings.into()),
        ("lab/images/debian-12.yaml", "bootstrap: { debian: bookworm, packages: [python3, openssh-server] }".into()),
        (
            "lab/recipes/ssh/recipe.yaml",
            format!("steps: [{{ file: /root/.ssh/authorized_keys, content: '{}' }}]", public_key.trim()),
        ),
        (
            "lab/recipes/no-agent/recipe.yaml",
            "steps: [run: 'rm /etc/systemd/system/multi-user.target.wants/benchyard-*']".into(),
        ),
        ("lab/roles/baseline.yaml", role("ssh, no-agent", "")),
        ("lab/recipes/thirty/recipe.yaml", format!("attributes: {{ port: 8000 }}\nsteps:\n{recipe}")),
        (template, "{% for n in range(20) %}worker{{ n }} = {{ port + n }}\n{% endfor %}".into()),
        (
            "./playbook.yaml",
            format!("- hosts: all\n  gather_facts: false\n  vars: {{ port: 8000 }}\n  tasks:\n{tasks}"),
        ),
        ("./ansible.cfg", ansible.into()),
    ];
    files.extend(
        ["lab/roles/thirty-0.yaml", "lab/roles/thirty-1.yaml", "lab/roles/thirty-2.yaml"]
            .map(|path| (path, role("thirty", "layers: false"))),
    );
    files
}
