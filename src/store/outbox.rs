//! The outbox. What a message's body holds is JSON that `job` defines.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_as};

use super::columns::text;
use super::{Store, Transaction};
use crate::ids::MessageId;
use crate::moment::Moment;

/// Who delivers a message, and so what its body is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MessageKind {
    Notice,
    Status,
    Bug,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum MessageState {
    Waiting,
    Sent,
    /// Given up.
    Failed,
    /// A newer one made it pointless before it left.
    Replaced,
}

/// No field may hold a secret: name the setting, and read it when delivering.
#[derive(Clone, Debug)]
pub struct NewMessage {
    pub kind: MessageKind,
    /// Each gets one message at a time, and none waits for another.
    pub destination: String,
    /// A destination's messages on one topic leave in order.
    pub topic: String,
    /// Whether it makes the undelivered messages on its topic pointless.
    pub replaces: bool,
    /// One line for whoever lists the outbox.
    pub about: String,
    pub body: String,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Message {
    pub id: MessageId,
    pub kind: MessageKind,
    pub destination: String,
    pub about: String,
    pub body: String,
    pub state: MessageState,
    #[sqlx(try_from = "i64")]
    pub attempts: u32,
    pub retry_at: Moment,
    pub error: Option<String>,
    pub created_at: Moment,
    pub finished_at: Option<Moment>,
}

/// What came of trying to deliver a message.
#[derive(Debug, PartialEq)]
pub enum Attempt {
    Sent,
    Again { error: String, at: Moment, hold_until: Moment },
    Failed { error: String },
}

impl Store {
    /// The message leaves if, and only if, `tx` commits.
    pub async fn enqueue(&self, tx: &mut Transaction, message: &NewMessage) -> Result<MessageId> {
        let (id, now) = (MessageId::random(), Moment::now());
        if message.replaces {
            query("UPDATE outbox SET state = 'replaced', finished_at = $3 WHERE state IN ('waiting', 'failed') AND destination = $1 AND topic = $2")
                .bind(&message.destination)
                .bind(&message.topic)
                .bind(now)
                .execute(&mut **tx)
                .await?;
        }
        query(
            "INSERT INTO outbox (id, position, kind, destination, topic, about, body, state, retry_at, created_at)
             VALUES ($1, (SELECT COALESCE(MAX(position), 0) + 1 FROM outbox), $2, $3, $4, $5, $6, 'waiting', $7, $7)",
        )
        .bind(id)
        .bind(message.kind)
        .bind(&message.destination)
        .bind(&message.topic)
        .bind(text(&message.about))
        .bind(&message.body)
        .bind(now)
        .execute(&mut **tx)
        .await?;
        self.enqueued.notify_one();
        Ok(id)
    }

    /// For a message that reports no other write.
    pub async fn post(&self, message: &NewMessage) -> Result<MessageId> {
        let mut tx = self.begin().await?;
        let id = self.enqueue(&mut tx, message).await?;
        tx.commit().await?;
        Ok(id)
    }

    /// Returns when there may be a new message.
    pub async fn enqueued(&self) {
        self.enqueued.notified().await;
    }

    /// Each destination's next message, and when it may leave.
    pub async fn next_messages(&self) -> Result<Vec<(Message, Moment)>> {
        // On the writer, which is free only once the transaction that woke us has ended.
        let holds: Vec<(String, Moment)> = query_as(
            // DISTINCT would read every waiting message. This steps from one destination to the next.
            "WITH RECURSIVE live (destination) AS (
                 SELECT MIN(destination) FROM outbox WHERE state = 'waiting'
                 UNION ALL SELECT (SELECT MIN(destination) FROM outbox WHERE state = 'waiting' AND destination > live.destination)
                 FROM live WHERE live.destination IS NOT NULL)
             SELECT destination, (SELECT MAX(hold_until) FROM outbox WHERE destination = live.destination)
             FROM live WHERE destination IS NOT NULL",
        )
        .fetch_all(&self.writer)
        .await?;
        let mut next = Vec::new();
        for (destination, hold_until) in holds {
            let first: Option<Message> = query_as(
                "SELECT * FROM outbox AS this WHERE state = 'waiting' AND destination = $1 AND NOT EXISTS (
                     SELECT 1 FROM outbox WHERE state = 'waiting' AND destination = $1 AND topic = this.topic AND position < this.position
                 ) ORDER BY retry_at, position LIMIT 1",
            )
            .bind(destination)
            .fetch_optional(&self.readers)
            .await?;
            next.extend(first.map(|message| {
                let due = message.retry_at.max(hold_until);
                (message, due)
            }));
        }
        Ok(next)
    }

    pub async fn record_attempt(&self, id: MessageId, attempt: &Attempt) -> Result<()> {
        let (now, never) = (Moment::now(), Moment::default());
        let (state, error, retry_at, hold_until) = match attempt {
            Attempt::Sent => (MessageState::Sent, None, now, never),
            Attempt::Again { error, at, hold_until } => (MessageState::Waiting, Some(error), *at, *hold_until),
            Attempt::Failed { error } => (MessageState::Failed, Some(error), now, never),
        };
        // One that was replaced on its way stays so, but what its destination asked for counts.
        query(
            "UPDATE outbox SET state = CASE state WHEN 'waiting' THEN $2 ELSE state END, attempts = attempts + 1, error = $3,
                 retry_at = $4, hold_until = $5, finished_at = COALESCE(finished_at, $6) WHERE id = $1",
        )
        .bind(id)
        .bind(state)
        .bind(error.map(|error| text(error)))
        .bind(retry_at)
        .bind(hold_until)
        .bind((state != MessageState::Waiting).then_some(now))
        .execute(&self.writer)
        .await?;
        Ok(())
    }

    /// Also ends its destination's hold. False if it was sent or replaced.
    pub async fn retry_message(&self, id: MessageId) -> Result<bool> {
        let mut tx = self.begin().await?;
        let revive = "UPDATE outbox SET state = 'waiting', retry_at = $2, finished_at = NULL WHERE id = $1 AND state IN ('waiting', 'failed')";
        if query(revive).bind(id).bind(Moment::now()).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        let release = "UPDATE outbox SET hold_until = 0 WHERE hold_until > 0 AND destination = (SELECT destination FROM outbox WHERE id = $1)";
        query(release).bind(id).execute(&mut *tx).await?;
        tx.commit().await?;
        self.enqueued.notify_one();
        Ok(true)
    }

    /// For a message that its lease has outdated before it left.
    pub async fn withdraw_message(&self, id: MessageId) -> Result<()> {
        let withdraw = query("UPDATE outbox SET state = 'replaced', finished_at = $2 WHERE id = $1");
        withdraw.bind(id).bind(Moment::now()).execute(&self.writer).await?;
        Ok(())
    }

    /// Queues the message unless one about this commit of the lab was queued before.
    pub async fn report_broken_change(&self, commit: &str, message: &NewMessage) -> Result<()> {
        let mut tx = self.begin().await?;
        let first = query("INSERT INTO broken_changes (lab_commit, told_at) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        if first.bind(commit).bind(Moment::now()).execute(&mut *tx).await?.rows_affected() == 1 {
            self.enqueue(&mut tx, message).await?;
        }
        Ok(tx.commit().await?)
    }

    pub async fn forget_broken_changes(&self, told_before: Moment) -> Result<()> {
        query("DELETE FROM broken_changes WHERE told_at < $1").bind(told_before).execute(&self.writer).await?;
        Ok(())
    }

    pub async fn message(&self, id: MessageId) -> Result<Option<Message>> {
        Ok(query_as("SELECT * FROM outbox WHERE id = $1").bind(id).fetch_optional(&self.readers).await?)
    }

    /// Newest first.
    pub async fn messages(&self, only_undelivered: bool, limit: u32) -> Result<Vec<Message>> {
        let select = match only_undelivered {
            true => {
                "SELECT * FROM outbox WHERE state = 'waiting' UNION ALL SELECT * FROM outbox WHERE state = 'failed'
                 ORDER BY position DESC LIMIT $1"
            }
            false => "SELECT * FROM outbox ORDER BY position DESC LIMIT $1",
        };
        Ok(query_as(select).bind(i64::from(limit)).fetch_all(&self.readers).await?)
    }

    pub async fn forget_messages(&self, finished_before: Moment) -> Result<()> {
        query("DELETE FROM outbox WHERE finished_at < $1").bind(finished_before).execute(&self.writer).await?;
        Ok(())
    }
}
