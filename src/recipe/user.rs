//! The `user` step, with the shadow tools or with busybox's.

use anyhow::Result;

use super::Outcome;
use super::command::Shell;
use super::step::plain_name;

pub struct Account {
    pub name: String,
    pub home: Option<String>,
    pub shell: Option<String>,
    pub groups: Vec<String>,
}

/// Arguments: new|old NAME HOME SHELL GROUP...
const SCRIPT: &str = r#"
state=$1 name=$2 home=$3 shell=$4
shift 4
if command -v useradd >/dev/null; then
    for group; do groupadd --force "$group"; done
    groups=$(IFS=,; echo "$*")
    if [ "$state" = new ]; then
        [ -n "$shell" ] || { shell=/bin/bash; [ -x "$shell" ] || shell=/bin/sh; }
        exec useradd --create-home --no-log-init ${home:+--home-dir "$home"} --shell "$shell" ${groups:+--groups "$groups"} $OWN_GROUP "$name"
    fi
    exec usermod ${home:+--move-home --home "$home"} ${shell:+--shell "$shell"} ${groups:+--append --groups "$groups"} "$name"
fi
if [ "$state" = new ]; then
    adduser -D ${home:+-h "$home"} -s "${shell:-/bin/sh}" ${OWN_GROUP:+-G "$name"} "$name"
elif [ -n "$home$shell" ]; then
    entries=$(name=$name home=$home shell=$shell awk -F: -v OFS=: '$1 == ENVIRON["name"] {
        if (ENVIRON["home"] != "") $6 = ENVIRON["home"]
        if (ENVIRON["shell"] != "") $7 = ENVIRON["shell"] } 1' /etc/passwd)
    printf '%s\n' "$entries" >/etc/passwd
fi
for group; do
    grep -q "^$group:" /etc/group || addgroup "$group"
    addgroup "$name" "$group"
done
"#;

fn row<'a>(table: &'a str, name: &str) -> Option<Vec<&'a str>> {
    table.lines().map(|line| line.split(':').collect::<Vec<_>>()).find(|row| row[0] == name)
}

impl Account {
    /// Looks at the files itself, which is far quicker than starting `id` on the guest.
    pub async fn ensure(self, shell: &Shell<'_>) -> Result<Outcome> {
        let name = plain_name(self.name)?;
        let (users, groups) =
            tokio::try_join!(shell.guest.read_text("/etc/passwd"), shell.guest.read_text("/etc/group"))?;
        let (users, groups) = (users.unwrap_or_default(), groups.unwrap_or_default());
        let existing = row(&users, &name);
        let differing = |wanted: Option<String>, field: usize| {
            wanted
                .filter(|wanted| existing.as_ref().and_then(|row| row.get(field)) != Some(&wanted.as_str()))
                .unwrap_or_default()
        };
        let (home, login) = (differing(self.home, 5), differing(self.shell, 6));
        let is_member = |group: &String| {
            row(&groups, group).and_then(|row| Some(row.get(3)?.split(',').any(|member| member == name))) == Some(true)
        };
        let missing =
            self.groups.into_iter().filter(|group| !is_member(group)).map(plain_name).collect::<Result<Vec<_>>>()?;
        if existing.is_some() && home.is_empty() && login.is_empty() && missing.is_empty() {
            return Ok(Outcome::Unchanged);
        }
        let mut shell = shell.clone();
        // A group of the user's name that is there already becomes its own.
        let has_group = row(&groups, &name).is_some() || missing.contains(&name);
        shell.spec.env.insert("OWN_GROUP".into(), if has_group { format!("--gid={name}") } else { String::new() });
        let state = if existing.is_some() { "old" } else { "new" };
        let arguments: Vec<_> =
            [state, &name, &home, &login].into_iter().chain(missing.iter().map(String::as_str)).collect();
        shell.succeed(SCRIPT, &arguments).await.map(|_| Outcome::Changed)
    }
}
