//! `outbox`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use reqwest::Method;

use super::client::Client;
use super::screen::{age, print_json, print_table, say, word};
use crate::ids::MessageId;
use crate::store::MessageState;
use crate::web::outbox::{MessageFilter, MessageView};

/// A message may have to wait for its destination, which the command doesn't sit out.
const PATIENCE: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
pub struct Outbox {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only those that wait or were given up
    #[arg(long)]
    undelivered: bool,
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Send a test message to a destination of the server's settings, and say whether it arrived
    Test { destination: String },
    /// Try a message that waits or was given up, now
    Retry { message: MessageId },
}

/// Waits for one more attempt at each, and fails unless all have arrived.
async fn follow(client: &Client, messages: Vec<(MessageId, u32)>, json: bool) -> Result<()> {
    let (started, mut seen) = (Instant::now(), Vec::new());
    for (id, attempts) in messages {
        let message = loop {
            let message: MessageView = client.get(&["outbox", &id.to_string()]).await?;
            if message.attempts > attempts || message.state != MessageState::Waiting || started.elapsed() > PATIENCE {
                break message;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        let error = message.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        say(format_args!("{id} ({}) {}{error}", message.about, word(message.state)));
        seen.push(message);
    }
    if json {
        print_json(&seen)?;
    }
    let missing = seen.iter().filter(|message| message.state != MessageState::Sent).count();
    ensure!(missing == 0, "{missing} of {} messages did not arrive", seen.len());
    Ok(())
}

impl Outbox {
    pub async fn execute(self, client: &Client, json: bool) -> Result<()> {
        match &self.action {
            Some(Action::Test { destination }) => {
                let ids: Vec<MessageId> = client.post(&["destinations", destination, "test"], &()).await?;
                follow(client, ids.into_iter().map(|id| (id, 0)).collect(), json).await
            }
            Some(Action::Retry { message }) => {
                let message: MessageView = client.post(&["outbox", &message.to_string(), "retry"], &()).await?;
                follow(client, vec![(message.id, message.attempts)], json).await
            }
            None => self.list(client, json).await,
        }
    }

    async fn list(&self, client: &Client, json: bool) -> Result<()> {
        let filter = MessageFilter { undelivered: Some(self.undelivered), limit: Some(self.limit) };
        let messages: Vec<MessageView> = client.call(Method::GET, &["outbox"], &filter).await?;
        if json {
            return print_json(&messages);
        }
        let row = |message: MessageView| {
            [
                message.id.to_string(),
                message.destination,
                word(message.state),
                message.attempts.to_string(),
                age(message.created_at),
                [message.about].into_iter().chain(message.error).collect::<Vec<_>>().join("\n"),
            ]
        };
        print_table(["MESSAGE", "DESTINATION", "STATE", "ATTEMPTS", "AGE", "ABOUT"], messages.into_iter().map(row))
    }
}
