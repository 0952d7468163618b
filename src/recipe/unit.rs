//! Enough of a systemd service unit to run it where no init system does.

use anyhow::{Context, Result, ensure};

use crate::lab::service_name;

#[derive(Debug, PartialEq)]
pub struct Unit {
    pub user: Option<String>,
    pub cwd: Option<String>,
    pub env: Vec<(String, String)>,
    /// To be made for the unit's user.
    pub folders: Vec<String>,
    /// A script that ends once the service has been set up.
    pub start: String,
    /// A script that runs for as long as the service does.
    pub keep: String,
    /// A script that ends a daemon, which ending `keep` does not reach.
    pub stop: Option<String>,
}

/// Where the unit may be, in systemd's order.
pub fn paths(name: &str) -> Vec<String> {
    let name = service_name(name);
    let template = name.split_once('@').map(|(prefix, _)| format!("{prefix}@"));
    let names = [name.to_owned()].into_iter().chain(template);
    names
        .flat_map(|name| ["/etc", "/usr/lib", "/lib"].map(|root| format!("{root}/systemd/system/{name}.service")))
        .collect()
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Like [`quoted`], but the shell expands each `${NAME}`. `$$` is one dollar sign.
fn with_variables(word: &str) -> String {
    let escaped = word.replace('\\', r"\\").replace('"', "\\\"").replace('`', "\\`");
    let pieces = escaped.split("$$").map(|piece| piece.replace('$', r"\$").replace(r"\${", "${"));
    format!("\"{}\"", pieces.collect::<Vec<_>>().join(r"\$"))
}

/// One `Exec` line as a shell command. systemd expands `$NAME` as a word and `${NAME}` anywhere.
fn command(line: &str) -> Result<String> {
    let bare = line.trim_start_matches(['-', '+', '!', ':']);
    let word = |word: &String| match word.strip_prefix('$') {
        Some(name) if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') => word.clone(),
        _ if word.split("$$").any(|piece| piece.contains("${")) => with_variables(word),
        _ => quoted(&word.replace("$$", "$")),
    };
    let words = shlex::split(bare).with_context(|| format!("the unit's line `{line}` has an open quote"))?;
    let may_fail = line[..line.len() - bare.len()].contains('-');
    Ok(words.iter().map(word).collect::<Vec<_>>().join(" ") + if may_fail { " || true" } else { "" })
}

impl Unit {
    pub fn parse(name: &str, text: &str) -> Result<Unit> {
        let instance = service_name(name).split_once('@').map_or("", |(_, instance)| instance);
        let specifiers = |piece: &str| {
            piece.replace("%i", instance).replace("%I", &instance.replace('-', "/")).replace("%t", "/run")
        };
        let text =
            text.replace("\r\n", "\n").replace("\\\n", " ").split("%%").map(specifiers).collect::<Vec<_>>().join("%");
        let section = text
            .lines()
            .map(str::trim)
            .skip_while(|line| *line != "[Service]")
            .skip(1)
            .take_while(|line| !line.starts_with('['));
        let settings: Vec<_> =
            section.filter_map(|line| line.split_once('=')).map(|(key, value)| (key.trim(), value.trim())).collect();
        let all =
            |wanted: &'static str| settings.iter().filter(move |(key, _)| *key == wanted).map(|&(_, value)| value);
        let words = |key| all(key).flat_map(|value| shlex::split(value).unwrap_or_default());
        let commands = |key| all(key).map(|line| Ok(command(line)? + "\n")).collect::<Result<String>>();

        let read = |file: &str| match file.strip_prefix('-') {
            Some(file) => format!("if [ -e {0} ]; then set -a; . {0}; set +a; fi\n", quoted(file)),
            None => format!("set -a; . {}; set +a\n", quoted(file)),
        };
        let variables: String = all("EnvironmentFile").map(read).collect();
        let (before, main) = (commands("ExecStartPre")?, commands("ExecStart")?);
        ensure!(!main.is_empty(), "the unit {name} has no ExecStart; give the step a `command`");
        let mut stop = None;
        let (start, keep) = match (all("Type").next_back(), all("PIDFile").next_back()) {
            (Some("forking"), Some(file)) => {
                let pid = format!("\"$(cat {} 2>/dev/null)\"", quoted(file));
                let alive = format!("kill -0 {pid} 2>/dev/null");
                let wait_until =
                    |done: &str| format!("n=0; until {done} || [ $((n += 1)) -gt 200 ]; do sleep 0.05; done\n");
                let gone = wait_until("! kill -0 \"$pid\" 2>/dev/null");
                stop = Some(format!(
                    "pid={pid}; kill \"$pid\" 2>/dev/null || exit 0\n{gone}[ $n -le 200 ] || kill -9 \"$pid\" || true\n"
                ));
                // A daemon may write its file only after its starter has ended.
                (before + &main + &wait_until(&alive), format!("while :; do sleep 1; {alive} || {main}done\n"))
            }
            (Some("forking" | "oneshot"), _) => (before + &main, "exec sleep 2147483647\n".into()),
            _ => (before, format!("exec {main}")),
        };
        let folders = [
            ("RuntimeDirectory", "/run"),
            ("StateDirectory", "/var/lib"),
            ("LogsDirectory", "/var/log"),
            ("CacheDirectory", "/var/cache"),
        ];
        Ok(Unit {
            user: all("User").next_back().map(String::from),
            cwd: all("WorkingDirectory").next_back().map(|folder| folder.trim_start_matches(['-', '~']).into()),
            env: words("Environment")
                .filter_map(|pair| pair.split_once('=').map(|(name, value)| (name.into(), value.into())))
                .collect(),
            folders: folders
                .into_iter()
                .flat_map(|(key, root)| words(key).map(move |folder| format!("{root}/{folder}")))
                .collect(),
            start: variables.clone() + &start,
            keep: variables + &keep,
            stop,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_simple_unit_becomes_two_scripts() {
        let text = "[Unit]\nUser=no\n[Service]\nUser=shop\n#User=no\nEnvironment=A=1 \"B=two words\"\nRuntimeDirectory=shop\n\
            ExecStartPre=-/bin/check %i\nExecStart=/bin/shop -g 'a; b' \\\n $OPTIONS --at=${A} 100%%i\n[Install]\nExecStart=/no";
        let expected = Unit {
            user: Some("shop".into()),
            cwd: None,
            env: vec![("A".into(), "1".into()), ("B".into(), "two words".into())],
            folders: vec!["/run/shop".into()],
            start: "'/bin/check' 'eu' || true\n".into(),
            keep: "exec '/bin/shop' '-g' 'a; b' $OPTIONS \"--at=${A}\" '100%i'\n".into(),
            stop: None,
        };
        assert_eq!(Unit::parse("shop@eu", text).unwrap(), expected);
    }

    #[test]
    fn only_what_systemd_expands_is_expanded() {
        let line = command(r"printf '%s|' '$${A}' '${A} $A $$ $${A} $(true) `true` \${A}'").unwrap();
        let printed = std::process::Command::new("sh").args(["-ec", &line]).env("A", "1").output().unwrap().stdout;
        assert_eq!(String::from_utf8_lossy(&printed), r"${A}|1 $A $ ${A} $(true) `true` \1|");
    }

    #[test]
    fn a_daemon_that_writes_its_file_late_can_be_stopped_at_once() {
        let dir = tempfile::tempdir().unwrap();
        let daemon =
            "trap 'touch ended; exit' TERM; sleep 0.2; echo $$ > pid; for n in $(seq 500); do sleep 0.02; done";
        std::fs::write(dir.path().join("daemon"), daemon).unwrap();
        let unit = "[Service]\nType=forking\nPIDFile=pid\nExecStart=sh -c 'sh daemon &'";
        let Unit { start, stop, .. } = Unit::parse("a", unit).unwrap();
        for script in [start, stop.unwrap(), "test -e ended".into()] {
            assert!(
                std::process::Command::new("sh").args(["-ec", &script]).current_dir(&dir).status().unwrap().success()
            );
        }
    }

    #[test]
    fn fuzz_service_units() {
        let sample = "[Service]\nType=forking\nPIDFile=%t/a.pid\nEnvironmentFile=-/etc/a\nEnvironment=\"A=b c\"\nStateDirectory=a b\n\
            WorkingDirectory=-~\nExecStartPre=-+/bin/a %I\nExecStart=/bin/a '$$' \\\n $B ${A} 1%%\n";
        crate::fuzz::check(&[sample], |bytes| Unit::parse("a@b-c", &String::from_utf8_lossy(bytes)).is_ok());
    }
}
