//! `monitors`, `runner`, `incidents` and `acknowledge`.

use anyhow::Result;
use reqwest::Method;

use super::client::Client;
use super::screen::{age, or_dash, print_json, print_table, word};
use crate::ids::IncidentId;
use crate::job::monitor::{IncidentView, RunnerChange, RunnerView, RunnerWish};
use crate::units::Span;
use crate::web::monitors::IncidentFilter;

fn print_runners(runners: &[RunnerView], json: bool) -> Result<()> {
    let row = |runner: &RunnerView| {
        let (last, silence) =
            (runner.last_result.as_ref(), runner.silenced_until.map(|until| format!("silenced until {until}")));
        let incidents = runner.incidents.iter().map(|incident| format!("{}: {}", incident.id, incident.breach.summary));
        [
            runner.title(),
            word(runner.state),
            or_dash(last.map(|last| last.run)),
            or_dash(last.map(|last| word(last.state))),
            or_dash(last.and_then(|last| last.duration)),
            or_dash(last.map(|last| age(last.finished_at))),
            incidents.chain(silence).collect::<Vec<_>>().join("; "),
        ]
    };
    let header = ["RUNNER", "STATE", "LAST RUN", "RESULT", "TOOK", "AGE", ""];
    if json { print_json(&runners) } else { print_table(header, runners.iter().map(row)) }
}

pub async fn board(client: &Client, json: bool) -> Result<()> {
    print_runners(&client.get::<Vec<_>>(&["monitors"]).await?, json)
}

#[derive(clap::Args)]
pub struct Runner {
    #[arg(value_enum)]
    change: RunnerChange,
    job: String,
    /// Such as region=eu [default: all of the job's]
    cell: Option<String>,
    /// How long a silence lasts [default: 1h]
    #[arg(long = "for", value_name = "TIME")]
    span: Option<Span>,
}

impl Runner {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        let wish = RunnerWish { change: self.change, cell: self.cell, span: self.span };
        print_runners(&client.post::<Vec<_>>(&["monitors", &self.job, "changes"], &wish).await?, json)
    }
}

fn print_incidents(incidents: &[IncidentView]) -> Result<()> {
    let row = |one: &IncidentView| {
        let (breach, id) = (&one.breach, one.id.to_string());
        let [state, severity, owner] = [word(one.state), word(breach.severity), or_dash(breach.owner.as_ref())];
        [id, one.runner(), state, severity, owner, age(one.opened_at), or_dash(breach.run), breach.summary.clone()]
    };
    print_table(["INCIDENT", "RUNNER", "STATE", "SEVERITY", "OWNER", "AGE", "RUN", "WHAT"], incidents.iter().map(row))
}

pub async fn incidents(client: &Client, filter: IncidentFilter, json: bool) -> Result<()> {
    let incidents: Vec<IncidentView> = client.call(Method::GET, &["incidents"], &filter).await?;
    if json { print_json(&incidents) } else { print_incidents(&incidents) }
}

pub async fn acknowledge(client: &Client, id: IncidentId, json: bool) -> Result<()> {
    let incident: IncidentView = client.call(Method::POST, &["incidents", &id.to_string(), "acknowledge"], &()).await?;
    if json { print_json(&incident) } else { print_incidents(&[incident]) }
}
