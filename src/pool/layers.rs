//! Which layer a build starts from, and where it keeps new ones.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::build::Build;
use crate::ids::FreezeId;
use crate::lab::{Prefix, Role, Variant};
use crate::moment::Moment;
use crate::provider::{Holds, Origin};
use crate::store::Layer;

/// Each is one more file that every read of a clone's disk may have to look in.
const MAX_DEPTH: u32 = 8;
/// About what it costs to keep a layer and go on from it.
const EXPENSIVE: Duration = Duration::from_secs(5);

/// One build's way through its layers. By default it has none.
#[derive(Default)]
pub(super) struct Layering {
    /// Where layers may be kept, each with its digest.
    prefixes: Vec<(Prefix, String)>,
    layer_after: Option<Duration>,
    /// When the work since the last layer will be worth another.
    due_at: Option<Instant>,
    applied_at: Moment,
    /// What the present machine started from, if not from the image.
    pub base: Option<Layer>,
    /// The steps that the base holds, or after which a layer was last found impossible.
    pub settled: usize,
    pub done: usize,
    /// How many ids the build has used.
    pub freezes: u32,
    /// As the steps see them.
    pub facts: String,
    /// What is volatile, but comes with every boot.
    pub from_boot: BTreeSet<String>,
    /// Whether a failure now might not have happened without layers.
    pub in_doubt: bool,
    /// The base, until a machine has come up from it.
    pub untried: Option<FreezeId>,
}

impl Layering {
    /// Starts from the longest prefix of which the role may use a layer.
    pub async fn choose(build: &Build<'_>, image: &Origin) -> Result<Layering> {
        let Build { pool, snapshot, role, work, .. } = *build;
        let (store, provider, now) = (&pool.store, &snapshot.provider, Moment::now());
        let serving = store.serving_snapshot(&role.name, provider).await?;
        if serving.is_some_and(|serving| serving.is_outworn(role.rebuild_every, now)) {
            store.start_afresh(&role.name, provider).await?;
        }
        // An attempt after a failure does without, so that no layer can keep a role broken.
        if !role.layers || snapshot.failures > 0 {
            return Ok(Layering::default());
        }
        let names = [&*role.name, Variant::of(&role.name).role];
        let ground = serde_json::to_string(&(image, &snapshot.fingerprint, role.size, role.network))?;
        let keyed = |prefix: Prefix| (prefix.clone(), prefix.key(&ground));
        let mut layering = Layering {
            prefixes: role.prefixes().into_iter().map(keyed).collect(),
            layer_after: pool.settings.layer_after.map(|span| span.0),
            applied_at: now.max(store.fresh_start(names, provider).await?),
            ..Layering::default()
        };
        for (prefix, digest) in layering.prefixes.iter().rev() {
            let is_young = |layer: &Layer| role.rebuild_every.is_none_or(|every| now < layer.applied_at + every);
            if let Some(layer) = store.layer(provider, digest).await?.filter(is_young)
                && store.build_on_layer(snapshot.id, names, &layer).await?
            {
                let recipes: Vec<_> = role.recipes[..prefix.recipes].iter().map(|recipe| &*recipe.name).collect();
                let (recipes, at) = (recipes.join(", "), layer.applied_at);
                work.progress.begin(format_args!("from a layer: {recipes} (applied {at} for role {})", layer.role));
                (layering.done, layering.settled, layering.applied_at) = (prefix.steps, prefix.steps, at);
                // Only a build from the image has the id without a number.
                (layering.base, layering.freezes) = (Some(layer), 1);
                break;
            }
        }
        // Nothing that nobody has vouched for shapes another role, not even by its time-outs.
        if Variant::of(&role.name).unmerged {
            layering.prefixes.clear();
        }
        Ok(layering)
    }

    /// For building the same snapshot again, whose parts may not take the earlier ones' names.
    pub fn none_after(failed: &Layering) -> Layering {
        Layering { freezes: failed.freezes, ..Layering::default() }
    }

    /// A layer of memory saves a boot, while a layer of files costs one.
    pub fn started(&mut self, took: Duration, from: Holds, keeps_files_only: bool) {
        let work = match self.layer_after {
            Some(set) => set,
            None if keeps_files_only => EXPENSIVE.max(took),
            None if from == Holds::Image => EXPENSIVE.saturating_sub(took),
            None => EXPENSIVE,
        };
        self.due_at = Instant::now().checked_add(work);
    }

    fn depth(&self) -> u32 {
        self.base.as_ref().map_or(0, |base| base.depth)
    }

    fn prefix_of(&self, done: usize) -> Option<&(Prefix, String)> {
        self.prefixes.iter().find(|(prefix, _)| prefix.steps == done)
    }

    pub fn may_keep_more(&self) -> bool {
        self.depth() < MAX_DEPTH && self.prefixes.iter().any(|(prefix, _)| prefix.steps >= self.done)
    }

    /// The chain's last place is kept for the layer below the last recipe, which is edited most.
    pub fn is_due(&self, done: usize) -> bool {
        let more_follow = self.prefixes.iter().any(|(prefix, _)| prefix.steps > done && !prefix.is_whole);
        done > self.settled
            && self.prefix_of(done).is_some()
            && self.depth() + u32::from(more_follow) < MAX_DEPTH
            && self.due_at.is_some_and(|at| at <= Instant::now())
    }

    pub fn last_recipe<'a>(&self, role: &'a Role) -> &'a str {
        self.prefix_of(self.done).map_or("", |(prefix, _)| &role.recipes[prefix.recipes - 1].name)
    }

    /// What has just been frozen is the base from now on.
    pub fn keep(&mut self, build: &Build<'_>, id: FreezeId, hostname: String, origin: String) -> Result<&Layer> {
        let layer = Layer {
            id,
            provider: build.snapshot.provider.clone(),
            digest: self.prefix_of(self.done).context("no layer can be kept here")?.1.clone(),
            role: build.role.name.clone(),
            hostname,
            facts: self.facts.clone(),
            origin,
            depth: self.depth() + 1,
            size: None,
            applied_at: self.applied_at,
            used_at: Moment::now(),
        };
        self.settled = self.done;
        Ok(self.base.insert(layer))
    }
}
