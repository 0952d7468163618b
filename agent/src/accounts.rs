//! Users and groups from `/etc`. A static program cannot use the C library's name service.

use std::{fs, io};

pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
    pub shell: String,
}

fn table(path: &str) -> Vec<Vec<String>> {
    // A minimal image has no such file, and so no accounts.
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).lines().map(|line| line.split(':').map(String::from).collect()).collect()
}

fn unknown(what: &str, name: &str) -> io::Error {
    io::Error::other(format!("the bench has no {what} `{name}`; create it in an earlier step"))
}

/// By name or number.
pub fn user(name: &str) -> io::Result<Account> {
    let listed = table("/etc/passwd").into_iter().find_map(|row| {
        let [login, _, uid, gid, _, home, shell] = <[String; 7]>::try_from(row).ok()?;
        (login == name || uid == name).then_some(())?;
        Some(Account { name: login, uid: uid.parse().ok()?, gid: gid.parse().ok()?, home, shell })
    });
    let unlisted = || {
        let uid = if name == "root" { 0 } else { name.parse().ok()? };
        Some(Account { name: name.into(), uid, gid: uid, home: "/".into(), shell: "/bin/sh".into() })
    };
    listed.or_else(unlisted).ok_or_else(|| unknown("user", name))
}

/// By name or number.
pub fn group(name: &str) -> io::Result<u32> {
    let listed = table("/etc/group").into_iter().find(|row| row[0] == name).and_then(|row| row.get(2)?.parse().ok());
    listed.or_else(|| name.parse().ok()).ok_or_else(|| unknown("group", name))
}

pub fn groups_of(account: &Account) -> Vec<u32> {
    let joined = table("/etc/group")
        .into_iter()
        .filter_map(|row| row.get(3)?.split(',').any(|member| member == account.name).then(|| row[2].parse().ok())?);
    std::iter::once(account.gid).chain(joined).collect()
}
