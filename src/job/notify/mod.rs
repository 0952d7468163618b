//! Tells people and other programs what happened.

use super::Runs;
use super::outbox::Undelivered;
use crate::store::Message;

impl Runs {
    pub(super) async fn deliver_notice(&self, message: &Message) -> Result<(), Undelivered> {
        Err(Undelivered::ForGood(anyhow::anyhow!("the server's settings have no destination {}", message.destination)))
    }
}
