//! Starting a job, and repeating a run, by hand.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::queue::to_the_end;
use super::{Cause, Order, Runs, commits};
use crate::ids::RunId;
use crate::lab::{Cell, Checkout, Job};
use crate::pool::Refusal;
use crate::store::{Run, Token};
use crate::yaml;

const MAX_VALUE: usize = 16 << 10;

#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct StartWish {
    pub parameters: BTreeMap<String, String>,
    /// A branch, a tag or a commit to check out instead of the job's own.
    #[serde(rename = "ref")]
    pub reference: Option<String>,
}

pub(super) fn check_parameters(job: &Job, given: &BTreeMap<String, String>) -> Result<(), String> {
    for (name, value) in given {
        let known: Vec<_> = job.parameters.keys().map(String::as_str).collect();
        let Some(parameter) = job.parameters.get(name) else {
            return Err(if known.is_empty() {
                "it has no parameters".into()
            } else {
                yaml::unknown("parameter", name, &known)
            });
        };
        if value.len() > MAX_VALUE || value.contains('\0') {
            return Err(format!("the value of `{name}` is over 16KiB or holds a NUL character"));
        }
        if !parameter.choices.is_empty() && !parameter.choices.contains(value) {
            return Err(format!("`{name}` takes one of: {}", parameter.choices.join(", ")));
        }
    }
    match job.parameters.iter().find(|(name, parameter)| parameter.default.is_none() && !given.contains_key(*name)) {
        Some((name, _)) => Err(format!("`{name}` has no default; add `--param {name}=VALUE`")),
        None => Ok(()),
    }
}

impl Runs {
    /// One run for each cell.
    pub async fn start(self: &Arc<Self>, caller: &Token, name: &str, wish: StartWish) -> Result<Vec<Run>> {
        caller.may_steer(name)?;
        // Whoever starts a job has often just pushed it. If the lab is away, its last commit serves.
        _ = tokio::time::timeout(Duration::from_secs(5), self.pool.fetch_lab()).await;
        let job = self.job(name)?;
        let StartWish { parameters, reference } = wish;
        let refusal = |why| Refusal::Invalid(format!("cannot start job {name}: {why}"));
        check_parameters(&job, &parameters).map_err(refusal)?;
        let mut cause = Cause { user: Some(caller.user.clone()), parameters, ..Cause::default() };
        if let Some(reference) = reference.map(Some) {
            let lacks = || refusal("it checks nothing out, so a ref means nothing; give it a `checkout`".into());
            let own = job.checkout.as_ref().ok_or_else(lacks)?;
            let chosen = Checkout { reference, ..own.clone() };
            let commit = self.resolve(&chosen).await.map_err(|error| refusal(format!("{error:#}")))?;
            cause.unwatched = chosen.reference != own.reference && !commits::is_watched(&job, &commit);
            // Or any token could hand the job's secrets to code that the lab never meant to have them.
            cause.untrusted = cause.unwatched && !caller.is_admin();
            cause.commit = Some(commit);
        }
        self.start_cells(job.clone(), job.cells(), cause).await
    }

    pub(super) async fn start_cells(
        self: &Arc<Self>,
        job: Arc<Job>,
        cells: Vec<Cell>,
        cause: Cause,
    ) -> Result<Vec<Run>> {
        let runs = self.clone();
        to_the_end(async move {
            let mut tx = runs.pool.store.begin().await?;
            runs.refuse_if_paused(&mut tx, &job.name).await?;
            let queued = runs.queue(&mut tx, &job, cells, cause, None, false).await?;
            tx.commit().await?;
            queued.iter().for_each(|run| runs.launch(run.clone()));
            Ok(queued)
        })
        .await
    }

    /// A finished run, and what gives another the same steps, cell, commit, package, parameters and role versions.
    pub(super) async fn to_repeat(&self, caller: &Token, id: RunId) -> Result<(Run, Order, Cause)> {
        let former = self.own(caller, id).await?;
        if let Some(whole) = former.parent {
            bail!(Refusal::Invalid(format!("run {id} is a shard, which is not repeated alone; repeat run {whole}")));
        }
        let Some(cause) = Cause::of(&former)? else {
            bail!(Refusal::Invalid(format!(
                "run {id} is no job's, so its upload and variables are gone; use `benchyard run` again"
            )));
        };
        ensure!(former.state.is_final(), Refusal::Conflict(format!("run {id} is not over; wait for it, or cancel it")));
        let mut order = Order::of(&former)?;
        let had =
            self.lease_of(&former).await?.and_then(|lease| lease.slots.iter().map(|slot| slot.snapshot).collect());
        order.like = had.filter(|_| order.like.is_empty()).unwrap_or(order.like);
        Ok((former, order, Cause { user: Some(caller.user.clone()), rerun_of: Some(id), rolling: false, ..cause }))
    }

    /// What was never approved still isn't.
    pub async fn rerun(self: &Arc<Self>, caller: &Token, id: RunId) -> Result<Run> {
        let (former, order, cause) = self.to_repeat(caller, id).await?;
        let run = Run { lane: former.lane.clone(), batch: former.batch, ..again(&former, &order, &cause)? };
        self.enqueue(vec![run.clone()]).await.map(|()| run)
    }

    /// Runs of one job.
    pub(super) async fn enqueue(self: &Arc<Self>, queued: Vec<Run>) -> Result<()> {
        let runs = self.clone();
        to_the_end(async move {
            let mut tx = runs.pool.store.begin().await?;
            let job = queued.first().and_then(|run| run.job.as_deref());
            runs.refuse_if_paused(&mut tx, job.unwrap_or_default()).await?;
            for run in &queued {
                runs.pool.store.insert_run(&mut tx, run).await?;
                runs.announce(&mut tx, run).await?;
            }
            tx.commit().await?;
            queued.into_iter().for_each(|run| runs.launch(run));
            Ok(())
        })
        .await
    }
}

/// A new run of the same job and cell.
pub(super) fn again(former: &Run, order: &Order, cause: &Cause) -> Result<Run> {
    let Run { job, cell, held, slot, repeat_of, .. } = former.clone();
    let cause = Some(serde_json::to_string(cause)?);
    Ok(Run { job, cell, cause, held, repeat_of, ..Run::new(slot, serde_json::to_string(order)?) })
}
