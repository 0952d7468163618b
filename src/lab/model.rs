//! What a valid lab means: roles with their recipes expanded. Nothing here is unchecked.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Playbook;

const MAX_MESSAGE: usize = 2000;

/// Where something is written in the lab. Lines and columns count from 1.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: Arc<str>,
    pub line: usize,
    pub column: usize,
}

impl Place {
    /// The beginning of a file.
    pub fn start_of(file: &str) -> Self {
        Self { file: file.into(), line: 1, column: 1 }
    }

    pub fn problem(&self, message: impl Into<String>) -> Problem {
        // A message may quote a value of any length.
        let message = message.into();
        Problem { place: self.clone(), message: message[..message.floor_char_boundary(MAX_MESSAGE)].to_owned() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}

/// A fault in the lab, with its cause and a likely mend.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Problem {
    pub place: Place,
    pub message: String,
}

/// A bare operating system.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    pub source: ImageSource,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ImageSource {
    Bootstrap(Bootstrap),
    /// At least one of the two is there.
    ReadyMade {
        vm: Option<VmImage>,
        container: Option<ContainerImage>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bootstrap {
    /// The suite, such as `bookworm`.
    pub debian: String,
    /// Sorted, each once.
    pub packages: Vec<String>,
}

/// A file by path or URL. A URL always has a checksum, in lower-case hex.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Download {
    pub location: String,
    pub sha256: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VmImage {
    pub disk: Download,
    pub kernel: Option<Download>,
    pub initrd: Option<Download>,
    pub cmdline: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ContainerImage {
    /// A name that the container engine has or can pull.
    Reference(String),
    /// A tar archive of a root file system.
    Rootfs(Download),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub cpus: u32,
    /// In bytes, as is `disk`.
    pub memory: u64,
    pub disk: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    Outbound,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolSize {
    pub warm: u32,
    /// With `warm: auto`, how long demand is remembered.
    pub auto: Option<Duration>,
    /// `None`: only the providers' capacity limits the role.
    pub max: Option<u32>,
}

/// A role with everything that it includes.
#[derive(Debug)]
pub struct Role {
    pub name: String,
    /// Twelve hex digits of a hash of all that shapes a bench, and of nothing else.
    pub version: String,
    pub description: String,
    pub image: Arc<Image>,
    /// In the order in which they run, each once.
    pub recipes: Vec<Arc<Recipe>>,
    pub attributes: serde_json::Map<String, serde_json::Value>,
    /// `vm`, `container` or provider names; empty when the role leaves the choice to the server.
    pub runs_on: Vec<String>,
    pub size: Size,
    pub network: Network,
    pub ready: Option<Template>,
    pub ready_timeout: Duration,
    /// How long a machine may take until its agent answers and its init system has settled.
    pub boot_timeout: Duration,
    pub pool: PoolSize,
    pub snapshot: bool,
    pub layers: bool,
    pub rebuild_every: Option<Duration>,
}

#[derive(Debug)]
pub struct Recipe {
    pub name: String,
    pub steps: Vec<Step>,
}

/// A Jinja template: a string of a step, or a file in a recipe's `templates/`.
#[derive(Clone, Debug, Serialize)]
pub struct Template {
    pub source: String,
    #[serde(skip)]
    pub place: Place,
}

/// A Jinja expression, as in `when`.
#[derive(Clone, Debug, Serialize)]
pub struct Condition(pub Template);

#[derive(Clone, Debug, Serialize)]
pub struct Step {
    #[serde(skip)]
    pub place: Place,
    /// The action's key, which tells `template` from `file`.
    #[serde(skip)]
    pub key: &'static str,
    pub action: Action,
    pub when: Option<Condition>,
    pub creates: Option<Template>,
    pub only_if: Option<Template>,
    pub unless: Option<Template>,
    /// Who runs a `run` step, a service's `command`, and the guards.
    pub user: Option<Template>,
    pub cwd: Option<Template>,
    pub env: BTreeMap<String, Template>,
    #[serde(skip)]
    pub timeout: Duration,
    #[serde(skip)]
    pub retries: u32,
    /// Services to restart at the recipe's end if this step changed anything.
    pub restart: Vec<Template>,
    pub each_bench: bool,
    pub secrets: Vec<String>,
}

impl Step {
    /// Every template of the step. `when` is an expression, and not among them.
    pub fn templates(&self) -> Vec<&Template> {
        let mut all = Vec::new();
        match &self.action {
            Action::Package(names) => all.extend(names),
            Action::User { name, home, shell, groups } => {
                all.push(name);
                all.extend(home.iter().chain(shell).chain(groups));
            }
            Action::Directory { path, access } | Action::File { path, access, .. } => {
                all.push(path);
                all.extend(access.owner.iter().chain(&access.group));
            }
            Action::Service { name, command, .. } => {
                all.push(name);
                all.extend(command);
            }
            Action::Run(text) | Action::Restart(text) => all.push(text),
            Action::Ansible(playbook) => all.extend(playbook.templates()),
            Action::Reboot => {}
        }
        if let Action::File { content: Content::Rendered(content), .. } = &self.action {
            all.push(content);
        }
        all.extend(self.creates.iter().chain(&self.only_if).chain(&self.unless));
        all.extend(self.user.iter().chain(&self.cwd));
        all.extend(self.env.values().chain(&self.restart));
        all
    }
}

#[derive(Clone, Debug, Serialize)]
pub enum Action {
    /// Each is `name` or `name=version`.
    Package(Vec<Template>),
    User {
        name: Template,
        home: Option<Template>,
        shell: Option<Template>,
        groups: Vec<Template>,
    },
    Directory {
        path: Template,
        access: Access,
    },
    /// `file` and `template` alike.
    File {
        path: Template,
        content: Content,
        access: Access,
    },
    Service {
        name: Template,
        command: Option<Template>,
        restart_on_clone: bool,
    },
    Run(Template),
    Restart(Template),
    Reboot,
    Ansible(Playbook),
}

impl Action {
    /// The action's key and what it acts on, with each template as `shown` gives it.
    pub fn words(&self, shown: impl Fn(&Template) -> String) -> (&'static str, String) {
        match self {
            Action::Package(names) => ("package", names.iter().map(shown).collect::<Vec<_>>().join(" ")),
            Action::User { name, .. } => ("user", shown(name)),
            Action::Directory { path, .. } => ("directory", shown(path)),
            Action::File { path, .. } => ("file", shown(path)),
            Action::Service { name, .. } => ("service", shown(name)),
            Action::Run(command) => ("run", shown(command)),
            Action::Restart(name) => ("restart", shown(name)),
            Action::Reboot => ("reboot", String::new()),
            Action::Ansible(playbook) => ("ansible", playbook.path.clone()),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub enum Content {
    /// A `file` step's `source`, byte for byte.
    Verbatim(#[serde(skip)] Bytes, Sha256Hex),
    /// A `template` step's `source`, or a step's `content`.
    Rendered(Template),
}

pub type Sha256Hex = String;

#[derive(Clone, Debug, Serialize)]
pub struct Access {
    pub owner: Option<Template>,
    pub group: Option<Template>,
    pub mode: Option<u32>,
}

/// What templates see of a bench as `facts`.
#[derive(Clone, Debug, Serialize)]
pub struct Facts {
    /// `ID` in os-release, such as `debian`; `linux` where there is none.
    pub os: String,
    pub os_version: String,
    pub arch: String,
    pub kernel: String,
    pub hostname: String,
    pub cpus: u32,
    pub memory: u64,
    /// `vm` or `container`.
    pub machine: String,
    /// `systemd` or `none`.
    pub init: String,
}
