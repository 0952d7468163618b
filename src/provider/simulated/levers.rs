//! What a test may do to a simulated host behind the server's back.

use std::sync::Arc;

use super::{Agent, Simulated};
use crate::ids::BenchId;
use crate::provider::{Context, Images, NoRoom};
use crate::settings::Settings;

const FOREIGN: &str = "benchyard-another-b-000000000001";

impl Simulated {
    /// The provider of this name, on a host where another installation has a machine and a part.
    pub fn on_shared_host(name: &str, settings: &Settings) -> Simulated {
        let host = Simulated::new(Context {
            prefix: format!("benchyard-{name}"),
            folder: Default::default(),
            settings: settings.providers[name].clone(),
            images: Images::new(settings),
        });
        host.machines.lock().insert(FOREIGN.into(), Agent::new(FOREIGN));
        host.parts.lock().insert(FOREIGN.into());
        host
    }

    pub fn spares_what_is_foreign(&self) -> bool {
        self.machines.lock().get(FOREIGN).map(Arc::as_ref).is_some_and(Agent::is_running)
            && self.parts.lock().contains(FOREIGN)
    }

    pub fn has(&self, bench: BenchId) -> bool {
        self.agent(bench).is_ok()
    }

    pub fn runs(&self, bench: BenchId) -> bool {
        self.agent(bench).is_ok_and(|agent| agent.is_running())
    }

    pub fn is_well(&self, bench: BenchId) -> bool {
        let ails = |agent: Arc<Agent>| {
            let state = agent.state.lock();
            state.sick || state.silent
        };
        self.runs(bench) && !self.agent(bench).is_ok_and(ails)
    }

    /// Makes a machine of ours that the server never asked for.
    pub fn plant(&self, bench: BenchId) {
        self.machines.lock().insert(self.context.machine_name(bench), Agent::new("planted"));
    }

    pub fn sicken(&self, bench: BenchId) {
        self.agent(bench).iter().for_each(|agent| agent.state.lock().sick = true);
    }

    pub fn silence(&self, bench: BenchId) {
        self.agent(bench).iter().for_each(|agent| agent.state.lock().silent = true);
    }

    pub fn no_room() -> anyhow::Error {
        NoRoom("the simulated host is full".into()).into()
    }
}
