//! The `user` step, with the shadow tools or without any.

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
        let state = if existing.is_some() { "old" } else { "new" };
        let arguments: Vec<_> =
            [state, &name, &home, &login].into_iter().chain(missing.iter().map(String::as_str)).collect();
        shell.succeed(include_str!("user.sh"), &arguments).await.map(|_| Outcome::Changed)
    }
}
