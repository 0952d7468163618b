//! Delivers the outbox's messages. A message is marked only after its attempt, so a crash in
//! between sends it twice, and never loses it.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{RequestBuilder, StatusCode};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::Runs;
use crate::moment::Moment;
use crate::store::{Attempt, Message, MessageKind};

const ATTEMPT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const GIVE_UP_AFTER: Duration = Duration::from_secs(24 * 3600);
/// How long a finished message is still listed.
const LISTED: Duration = Duration::from_secs(7 * 86_400);
const SAFETY_NET: Duration = Duration::from_secs(3600);
const MAX_ANSWER: usize = 4096;

/// Why a message did not arrive. The text is stored and shown, so it must hold no secret.
#[derive(Debug)]
pub enum Undelivered {
    /// Worth another try.
    ForNow(anyhow::Error),
    /// Likewise, but the whole destination wants to be left alone for this long.
    Throttled(anyhow::Error, Duration),
    ForGood(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Undelivered {
    fn from(error: E) -> Undelivered {
        Undelivered::ForNow(error.into())
    }
}

impl Undelivered {
    pub fn into_error(self) -> anyhow::Error {
        let (Undelivered::ForNow(error) | Undelivered::Throttled(error, _) | Undelivered::ForGood(error)) = self;
        error
    }
}

/// An HTTP answer, with the start of its body.
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: String,
}

impl Answer {
    /// Errors leave out the URL, which may be a secret.
    pub async fn to(request: RequestBuilder) -> Result<Answer, Undelivered> {
        Ok(Answer::of(request.send().await.map_err(reqwest::Error::without_url)?).await)
    }

    pub async fn of(mut response: reqwest::Response) -> Answer {
        let mut body = Vec::new();
        // The status says it all, so a body that breaks off is no failure.
        while body.len() < MAX_ANSWER
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        let body = String::from_utf8_lossy(&body).into_owned();
        Answer { status: response.status(), headers: std::mem::take(response.headers_mut()), body }
    }

    /// In seconds, or as a date.
    fn retry_after(&self) -> Option<Duration> {
        let text = self.headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
        text.parse().map(Duration::from_secs).ok().or_else(|| {
            let at = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
            Some(Moment::from_micros(at.as_microsecond()).since(Moment::now()))
        })
    }

    /// 2xx has arrived; 408, 429, 5xx and whatever has `Retry-After` are tried again.
    pub fn judge(&self) -> Result<(), Undelivered> {
        if self.status.is_success() {
            return Ok(());
        }
        let words: Vec<_> =
            self.body.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()).collect();
        let said: String = words.join(" ").chars().take(200).collect();
        let error = anyhow!("it answered {}{}{said}", self.status, if said.is_empty() { "" } else { ": " });
        Err(match (self.retry_after(), self.status.as_u16()) {
            (Some(pause), _) => Undelivered::Throttled(error, pause),
            (None, 408 | 429 | 500..) => Undelivered::ForNow(error),
            (None, _) => Undelivered::ForGood(error),
        })
    }
}

fn decide(message: &Message, delivered: Result<(), Undelivered>, now: Moment) -> Attempt {
    // Any failure holds the destination briefly, so that a dead one is not tried once for each topic at full speed.
    let (error, hold) = match delivered {
        Ok(()) => return Attempt::Sent,
        Err(Undelivered::ForGood(error)) => return Attempt::Failed { error: format!("{error:#}") },
        Err(Undelivered::ForNow(error)) => (error, FIRST_PAUSE),
        Err(Undelivered::Throttled(error, pause)) => (error, pause.clamp(FIRST_PAUSE, GIVE_UP_AFTER)),
    };
    if now.since(message.created_at) >= GIVE_UP_AFTER {
        return Attempt::Failed { error: format!("given up after 24 hours: {error:#}") };
    }
    let pause = (FIRST_PAUSE * 2u32.pow(message.attempts.min(16))).min(LONGEST_PAUSE);
    Attempt::Again { error: format!("{error:#}"), at: now + pause.max(hold), hold_until: now + hold }
}

impl Runs {
    async fn deliver(&self, message: &Message) -> Result<(), Undelivered> {
        match message.kind {
            MessageKind::Status => self.deliver_status(message).await,
            MessageKind::Notice => self.deliver_notice(message).await,
            MessageKind::Bug => self.deliver_bug(message).await,
        }
    }

    /// Gives back the destination, which is then free.
    async fn attempt(&self, message: Message) -> String {
        // A panic would leave the destination busy for ever.
        let delivery = AssertUnwindSafe(self.deliver(&message)).catch_unwind();
        let delivery = delivery
            .map(|done| done.unwrap_or_else(|_| Err(Undelivered::ForGood(anyhow!("a bug; see the server's log")))));
        let delivered = timeout(ATTEMPT, delivery).await;
        let delivered = delivered.unwrap_or_else(|_| Err(anyhow!("it did not answer within {ATTEMPT:?}").into()));
        let attempt = decide(&message, delivered, Moment::now());
        let Message { id, destination, about, .. } = message;
        match &attempt {
            Attempt::Sent => info!(%id, destination, about, "sent a message"),
            Attempt::Again { error, at, .. } => warn!(%id, destination, about, "a message waits until {at}: {error}"),
            Attempt::Failed { error } => error!(%id, destination, about, "a message is given up: {error}"),
        }
        while let Err(error) = self.pool.store.record_attempt(id, &attempt).await {
            error!(%id, "cannot store what came of a message: {error:#}");
            sleep(Duration::from_secs(2)).await;
        }
        destination
    }

    pub(super) async fn deliver_for_ever(self: Arc<Self>) {
        let store = &self.pool.store;
        let (mut busy, mut attempts) = (HashSet::new(), FuturesUnordered::new());
        let mut tidying = tokio::time::interval(SAFETY_NET);
        loop {
            let mut nap = SAFETY_NET;
            match store.next_messages().await {
                Ok(next) => {
                    for (message, due) in next {
                        let left = due.since(Moment::now());
                        if !left.is_zero() {
                            nap = nap.min(left);
                        } else if busy.insert(message.destination.clone()) {
                            // A task of its own: it may hold the store's one writer while this loop asks for that.
                            let (runs, (done, destination)) = (self.clone(), tokio::sync::oneshot::channel());
                            self.pool.spawn(async move { _ = done.send(runs.attempt(message).await) });
                            attempts.push(destination);
                        }
                    }
                }
                Err(error) => {
                    error!("cannot read the outbox: {error:#}");
                    nap = Duration::from_secs(2);
                }
            }
            tokio::select! {
                Some(Ok(destination)) = attempts.next() => {
                    busy.remove(&destination);
                }
                () = store.enqueued() => {}
                () = sleep(nap) => {}
                _ = tidying.tick() => {
                    let before = Moment::now() - LISTED;
                    if let Err(error) = store.forget_messages(before).await {
                        error!("cannot tidy the outbox: {error:#}");
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::MessageId;
    use crate::store::{MessageState, NewMessage, Store};

    fn answer(status: u16, retry_after: Option<&str>) -> Result<(), Undelivered> {
        let headers = retry_after.map(|value| (RETRY_AFTER, value.parse().unwrap())).into_iter().collect();
        Answer { status: status.try_into().unwrap(), headers, body: "no\r\nway".into() }.judge()
    }

    async fn post(store: &Store, destination: &str, topic: &str, replaces: bool) -> MessageId {
        let [destination, topic, about, body] = [destination, topic, "", ""].map(String::from);
        store.post(&NewMessage { kind: MessageKind::Notice, destination, topic, replaces, about, body }).await.unwrap()
    }

    #[tokio::test]
    async fn an_answer_decides_when_the_next_attempt_is() {
        let (_dir, store) = Store::for_test().await;
        let message = store.message(post(&store, "d", "t", false).await).await.unwrap().unwrap();
        let pause = |attempts, hours: u64, delivered| {
            let now = message.created_at + Duration::from_secs(hours * 3600);
            match decide(&Message { attempts, ..message.clone() }, delivered, now) {
                Attempt::Again { at, hold_until, .. } => Ok((at.since(now).as_secs(), hold_until.since(now).as_secs())),
                Attempt::Failed { error } => Err(error),
                Attempt::Sent => Err("sent".into()),
            }
        };
        assert_eq!(pause(0, 0, answer(204, None)).unwrap_err(), "sent");
        assert_eq!(pause(0, 0, answer(503, None)), Ok((1, 1)));
        assert_eq!(pause(4, 0, answer(429, Some("soon"))), Ok((16, 1)));
        assert_eq!(pause(400, 23, answer(408, None)), Ok((300, 1)));
        assert_eq!(pause(0, 0, answer(429, Some("900"))), Ok((900, 900)));
        assert_eq!(pause(0, 0, answer(503, Some("Fri, 01 Jan 2100 00:00:00 GMT"))), Ok((86_400, 86_400)));
        assert_eq!(pause(0, 0, answer(404, None)).unwrap_err(), "it answered 404 Not Found: no way");
        assert!(pause(0, 0, answer(302, None)).is_err());
        assert!(pause(400, 24, answer(503, None)).unwrap_err().starts_with("given up after 24 hours"));
    }

    #[tokio::test]
    async fn a_topic_keeps_its_order_and_holds_up_no_other() {
        let (_dir, store) = Store::for_test().await;
        let due = async || {
            let next = store.next_messages().await.unwrap().into_iter().filter(|(_, due)| *due <= Moment::now());
            next.map(|(message, _)| message.id).collect::<Vec<_>>()
        };
        let later = Moment::now() + GIVE_UP_AFTER;
        let again = |hold_until| Attempt::Again { error: String::new(), at: later, hold_until };
        let (first, second) = (post(&store, "d", "a", false).await, post(&store, "d", "a", false).await);
        let other = post(&store, "d", "b", false).await;
        assert_eq!(due().await, [first]);
        store.record_attempt(first, &again(Moment::default())).await.unwrap();
        assert_eq!(due().await, [other]);
        store.record_attempt(other, &again(later)).await.unwrap();
        let (newer, elsewhere) = (post(&store, "d", "b", true).await, post(&store, "e", "a", false).await);
        assert_eq!(store.message(other).await.unwrap().unwrap().state, MessageState::Replaced);
        assert_eq!(due().await, [elsewhere], "a hold outlives the message that it came with");
        store.record_attempt(elsewhere, &Attempt::Sent).await.unwrap();
        assert!(store.retry_message(first).await.unwrap() && !store.retry_message(other).await.unwrap());
        for next in [newer, first, second] {
            assert_eq!(due().await, [next]);
            store.record_attempt(next, &Attempt::Sent).await.unwrap();
        }
        store.forget_messages(later).await.unwrap();
        assert!(store.messages(false, 10).await.unwrap().is_empty());
    }
}
