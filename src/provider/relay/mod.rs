//! A provider as the leader of several servers sees it. Each call, and each byte to an agent, waits
//! for the leader's term; then it goes to the provider itself, or to the server on the provider's host.

mod call;
mod remote;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use benchyard_agent::frame::CHUNK;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::{Group, Holds, Inspection, Inventory, Joined, Machine, MachineKind, Origin, Part, Provider};
use crate::guest::Channel;
use crate::ids::BenchId;
use crate::lab::Image;
use crate::progress::Progress;
use crate::term::Term;
pub use call::{Call, Line};
pub use remote::Remote;

/// Where a server offers its local providers to the leader.
pub const PATH: &str = "/.benchyard/providers/";
pub const EPOCH: &str = "benchyard-epoch";

pub struct Relay {
    /// With `remote`, it is asked only what is the same for all of its kind.
    own: Arc<dyn Provider>,
    remote: Option<Remote>,
    term: Term,
    freezes: Mutex<Holds>,
}

impl Relay {
    pub fn new(own: Arc<dyn Provider>, remote: Option<Remote>, term: Term) -> Relay {
        Relay { freezes: own.freezes().into(), own, remote, term }
    }

    async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        self.call_with(call, &Progress::default()).await
    }

    async fn call_with<T: DeserializeOwned>(&self, call: Call, progress: &Progress) -> Result<T> {
        self.term.held().await;
        let answer = match &self.remote {
            Some(remote) => remote.call(self.term.epoch, &call, progress).await,
            None => call.perform(&*self.own, progress).await,
        };
        Ok(serde_json::from_value(answer?)?)
    }
}

#[async_trait]
impl Provider for Relay {
    fn kind(&self) -> MachineKind {
        self.own.kind()
    }

    async fn inspect(&self) -> Result<Inspection> {
        let (inspection, freezes) = self.call(Call::Inspect).await?;
        *self.freezes.lock() = freezes;
        Ok(inspection)
    }

    async fn probe(&self) -> Result<()> {
        self.call(Call::Probe).await
    }

    async fn prepare(&self, image: &Image, progress: &Progress) -> Result<Origin> {
        self.call_with(Call::Prepare(image.clone()), progress).await
    }

    async fn create(&self, machine: &Machine) -> Result<()> {
        self.call(Call::Create(machine.clone())).await
    }

    async fn start_ahead(&self, machine: &Machine) -> Result<()> {
        self.call(Call::StartAhead(machine.clone())).await
    }

    async fn resume(&self, bench: BenchId) -> Result<()> {
        self.call(Call::Resume(bench)).await
    }

    async fn arrive(&self, machine: &Machine, progress: &Progress) -> Result<()> {
        self.call_with(Call::Arrive(machine.clone()), progress).await
    }

    async fn connect(&self, bench: BenchId) -> Result<Channel> {
        self.term.held().await;
        let Channel { from, mut to } = match &self.remote {
            Some(remote) => remote.connect(self.term.epoch, bench).await?,
            None => self.own.connect(bench).await?,
        };
        let ((near, far), term) = (tokio::io::duplex(2 * CHUNK), self.term.clone());
        tokio::spawn(async move {
            let mut far = BufReader::with_capacity(2 * CHUNK, far);
            while let bytes @ [_, ..] = far.fill_buf().await? {
                term.held().await;
                let sent = to.write(bytes).await?;
                to.flush().await?;
                far.consume(sent);
            }
            to.shutdown().await
        });
        Ok(Channel { from, to: Box::new(near) })
    }

    async fn is_running(&self, bench: BenchId) -> Result<bool> {
        self.call(Call::IsRunning(bench)).await
    }

    fn fate(&self, bench: BenchId) -> Option<String> {
        self.own.fate(bench)
    }

    fn cannot_stop(&self) -> Option<&'static str> {
        self.own.cannot_stop()
    }

    async fn stop(&self, bench: BenchId) -> Result<()> {
        self.call(Call::Stop(bench)).await
    }

    async fn start(&self, machine: &Machine) -> Result<()> {
        self.call(Call::Start(machine.clone())).await
    }

    async fn join(&self, bench: BenchId, group: &Group) -> Result<Joined> {
        self.call(Call::Join(bench, group.clone())).await
    }

    async fn console(&self, bench: BenchId) -> Result<Vec<u8>> {
        self.call(Call::Console(bench)).await
    }

    fn freezes(&self) -> Holds {
        *self.freezes.lock()
    }

    async fn freeze(&self, machine: &Machine) -> Result<Origin> {
        self.call(Call::Freeze(machine.clone())).await
    }

    async fn destroy(&self, bench: BenchId) -> Result<()> {
        self.call(Call::Destroy(bench)).await
    }

    async fn list(&self) -> Result<Inventory> {
        self.call(Call::List).await
    }

    async fn size(&self, part: &Part) -> Result<u64> {
        self.call(Call::Size(part.clone())).await
    }

    async fn remove(&self, part: &Part) -> Result<()> {
        self.call(Call::Remove(part.clone())).await
    }

    async fn close(&self) -> Result<()> {
        self.call(Call::Close).await
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;
    use crate::guest::Guest;
    use crate::ids::InstallationId;
    use crate::lab::{Network, Size};
    use crate::provider::{Images, open_all};

    #[tokio::test(start_paused = true)]
    async fn nothing_reaches_a_provider_or_an_agent_while_the_term_has_lapsed() -> Result<()> {
        let (settings, dir) = (crate::yaml::parse("", b"providers: { a: { kind: simulated } }")?, tempfile::tempdir()?);
        let (_, own) = open_all(&settings, InstallationId::random(), dir.path(), &Images::new(&settings)).remove(0);
        let (term, bench, long) = (Term::endless(), BenchId::random(), Duration::from_secs(60));
        let relay = Relay::new(own.clone(), None, term.clone());
        let origin = Origin { holds: Holds::Image, image_digest: String::new(), parts: Vec::new(), detail: ().into() };
        let size = Size { cpus: 1, memory: 1, disk: 1 };
        relay
            .create(&Machine { bench, hostname: "a".into(), size, network: Network::None, origin, becomes: None })
            .await?;
        let guest = Guest::greet(relay.connect(bench).await?, 1).await?;

        term.last_until(Duration::ZERO);
        let mut ping = std::pin::pin!(guest.ping());
        assert!(timeout(long, &mut ping).await.is_err() && timeout(long, relay.destroy(bench)).await.is_err());
        assert!(own.is_running(bench).await?);
        term.last_until(Duration::MAX);
        ping.await?;
        assert!(!term.has_lasted(long));
        Ok(())
    }
}
