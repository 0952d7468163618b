//! One watch on this installation's pods, which everybody who waits for one shares.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::state::{DELETED, State};

/// By name.
pub type Pods = HashMap<String, Seen>;

pub struct Seen {
    pub state: State,
    /// The entry stays until the bench is destroyed, to say what became of it.
    pub gone: bool,
}

#[derive(Default)]
pub struct Watch {
    pub pods: watch::Sender<Pods>,
    /// The watch has broken off since this was last cleared.
    pub troubled: AtomicBool,
}

impl Watch {
    pub fn follow(self: &Arc<Self>, api: Api<Pod>, selector: &str) -> AbortOnDropHandle<()> {
        let (watch, mut events) =
            (self.clone(), watcher::watcher(api, watcher::Config::default().labels(selector)).boxed());
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut listed = Vec::new();
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Apply(pod)) => watch.pods.send_modify(|pods| note(pods, &pod, false)),
                    Ok(Event::Delete(pod)) => watch.pods.send_modify(|pods| note(pods, &pod, true)),
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(pod)) => listed.push(pod),
                    Ok(Event::InitDone) => watch.pods.send_modify(|pods| {
                        pods.values_mut().for_each(|seen| seen.gone = true);
                        listed.drain(..).for_each(|pod| note(pods, &pod, false));
                    }),
                    Err(error) => {
                        tracing::debug!(%error, "the watch on pods broke off");
                        watch.troubled.store(true, Ordering::Relaxed);
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        }))
    }
}

fn note(pods: &mut Pods, pod: &Pod, gone: bool) {
    let seen = pods.entry(pod.name_any()).or_insert(Seen { state: State::Starting, gone });
    // The first cause is the true one: whatever ends, is then deleted.
    if !matches!(seen.state, State::Over(_)) {
        seen.state = State::of(pod);
    }
    seen.gone = gone;
}

impl Seen {
    pub fn state(&self) -> State {
        match &self.state {
            State::Over(_) => self.state.clone(),
            _ if self.gone => State::Over(DELETED.into()),
            state => state.clone(),
        }
    }
}
