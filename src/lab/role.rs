//! Reads `roles/NAME.yaml`.

use std::time::Duration;

use super::attributes::{self, Layer};
use super::fields::{Field, Fields};
use super::library::is_name;
use super::node::Name;
use super::{Network, PoolSize, Size, Template};
use crate::units::{ByteSize, Span};

pub const KEYS: &[&str] = &[
    "description",
    "image",
    "include",
    "recipes",
    "attributes",
    "runs_on",
    "size",
    "network",
    "ready",
    "ready_timeout",
    "boot_timeout",
    "pool",
    "snapshot",
    "layers",
    "rebuild_every",
];
pub const SIZE_KEYS: &[&str] = &["cpus", "memory", "disk"];
pub const POOL_KEYS: &[&str] = &["warm", "max", "remember"];

const DEFAULT_SIZE: Size = Size { cpus: 1, memory: 1 << 30, disk: 10 << 30 };
const DEFAULT_POOL: PoolSize = PoolSize { warm: 0, auto: None, max: None };
const MAX_POOL: u32 = 100_000;
const NETWORKS: [(&str, Network); 2] = [("outbound", Network::Outbound), ("none", Network::None)];

/// A role as written, before anything that it names is looked up.
pub struct RoleFile {
    pub description: String,
    pub image: Option<Name>,
    pub include: Vec<Name>,
    pub recipes: Vec<Name>,
    pub attributes: Layer,
    /// Whether a key was unknown, so that something may be missing here.
    pub misspelt: bool,
    pub runs_on: Vec<String>,
    pub size: Size,
    pub network: Network,
    pub ready: Option<Template>,
    pub ready_timeout: Duration,
    pub boot_timeout: Duration,
    pub pool: PoolSize,
    pub snapshot: bool,
    pub layers: bool,
    pub rebuild_every: Option<Duration>,
}

pub fn read(root: Field<'_>) -> Option<RoleFile> {
    let fields = root.map(KEYS)?;
    let image = fields.get("image");
    let image = image.or_else(|| fields.lacks("a role needs an image; add `image: NAME`"));
    let timeout = |key, minutes| fields.read(key, Field::duration).unwrap_or(Duration::from_mins(minutes));
    Some(RoleFile {
        misspelt: fields.misspelt,
        description: fields.read("description", Field::text).unwrap_or_default().to_owned(),
        image: image.and_then(Field::name),
        include: fields.list("include", Field::name),
        recipes: fields.list("recipes", Field::name),
        attributes: fields.read("attributes", attributes::read).unwrap_or_default(),
        runs_on: fields.list("runs_on", |item| {
            let what = "`vm`, `container` or a provider's name";
            item.text_that(is_name, what).map(str::to_owned)
        }),
        size: fields.read("size", |field| field.map(SIZE_KEYS)).map_or(DEFAULT_SIZE, size),
        network: fields.read("network", |field| field.one_of("network", &NETWORKS)).unwrap_or(Network::Outbound),
        ready: fields.read("ready", Field::template),
        ready_timeout: timeout("ready_timeout", 2),
        boot_timeout: timeout("boot_timeout", 5),
        pool: fields.read("pool", pool).unwrap_or(DEFAULT_POOL),
        snapshot: fields.read("snapshot", Field::boolean).unwrap_or(true),
        layers: fields.read("layers", Field::boolean).unwrap_or(true),
        rebuild_every: fields.read("rebuild_every", |field| Some(field.at_least(Span(Duration::from_secs(1)))?.0)),
    })
}

fn size(fields: Fields<'_>) -> Size {
    let bytes = |key| Some(fields.get(key)?.at_least(ByteSize(16 << 20))?.0);
    Size {
        cpus: fields.read("cpus", |field| field.number(1..=1024)).unwrap_or(DEFAULT_SIZE.cpus),
        memory: bytes("memory").unwrap_or(DEFAULT_SIZE.memory),
        disk: bytes("disk").unwrap_or(DEFAULT_SIZE.disk),
    }
}

fn pool(field: Field<'_>) -> Option<PoolSize> {
    let fields = field.map(POOL_KEYS)?;
    let follows_demand = fields.get("warm").is_some_and(|warm| warm.is_word("auto"));
    let warm = fields.get("warm").filter(|_| !follows_demand).and_then(|field| field.number(0..=MAX_POOL)).unwrap_or(0);
    let remember = fields.read("remember", |field| match follows_demand {
        true => field.duration(),
        false => field.refuse("`remember` has a meaning only with `warm: auto`"),
    });
    let auto = follows_demand.then(|| remember.unwrap_or(Duration::from_mins(15)));
    let max = fields.read("max", |field| field.number(1..=MAX_POOL));
    if let Some(max) = max.filter(|max| warm > *max) {
        return field.refuse(format!("`warm` is {warm}, but `max` is only {max}; raise `max`"));
    }
    Some(PoolSize { warm, auto, max })
}
