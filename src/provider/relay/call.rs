//! A provider's calls as messages.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use crate::ids::BenchId;
use crate::lab::Image;
use crate::progress::Progress;
use crate::provider::{Group, Machine, Part, Provider};

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Also answers what the provider freezes, which it knows only then.
    Inspect,
    Probe,
    Prepare(Image),
    Create(Machine),
    StartAhead(Machine),
    Resume(BenchId),
    Arrive(Machine),
    IsRunning(BenchId),
    Stop(BenchId),
    Start(Machine),
    Join(BenchId, Group),
    Console(BenchId),
    Freeze(Machine),
    Destroy(BenchId),
    List,
    Size(Part),
    Remove(Part),
    Close,
}

/// A line of the answer. The first ones say what is happening, and the last what came of it.
#[derive(Serialize, Deserialize)]
pub enum Line {
    Doing(String),
    Done(Result<Value, String>),
}

impl Call {
    pub async fn perform(&self, on: &dyn Provider, progress: &Progress) -> Result<Value> {
        Ok(match self {
            Call::Inspect => to_value((on.inspect().await?, on.freezes())),
            Call::Probe => to_value(on.probe().await?),
            Call::Prepare(image) => to_value(on.prepare(image, progress).await?),
            Call::Create(machine) => to_value(on.create(machine).await?),
            Call::StartAhead(machine) => to_value(on.start_ahead(machine).await?),
            Call::Resume(bench) => to_value(on.resume(*bench).await?),
            Call::Arrive(machine) => to_value(on.arrive(machine, progress).await?),
            Call::IsRunning(bench) => to_value(on.is_running(*bench).await?),
            Call::Stop(bench) => to_value(on.stop(*bench).await?),
            Call::Start(machine) => to_value(on.start(machine).await?),
            Call::Join(bench, group) => to_value(on.join(*bench, group).await?),
            Call::Console(bench) => to_value(on.console(*bench).await?),
            Call::Freeze(machine) => to_value(on.freeze(machine).await?),
            Call::Destroy(bench) => to_value(on.destroy(*bench).await?),
            Call::List => to_value(on.list().await?),
            Call::Size(part) => to_value(on.size(part).await?),
            Call::Remove(part) => to_value(on.remove(part).await?),
            Call::Close => to_value(on.close().await?),
        }?)
    }
}
