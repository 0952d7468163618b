//! Wakes those who wait on one thing, and nobody else.

use std::collections::HashMap;
use std::hash::Hash;

use parking_lot::Mutex;
use tokio::sync::watch;

pub struct Signals<K>(Mutex<HashMap<K, watch::Sender<()>>>);

impl<K> Default for Signals<K> {
    fn default() -> Self {
        Signals(Mutex::default())
    }
}

impl<K: Eq + Hash> Signals<K> {
    /// Subscribe first, then read the state: no change is missed in between.
    pub fn subscribe(&self, key: K) -> Signal {
        let mut senders = self.0.lock();
        // Tidying when the table is full costs each call a constant time on average.
        if senders.len() == senders.capacity() {
            senders.retain(|_, sender| sender.receiver_count() > 0);
        }
        Signal(senders.entry(key).or_default().subscribe())
    }

    pub fn fire(&self, key: &K) {
        if let Some(sender) = self.0.lock().get(key) {
            sender.send_replace(());
        }
    }
}

pub struct Signal(watch::Receiver<()>);

impl Signal {
    pub async fn fired(&mut self) {
        // The sender stays for as long as any receiver does.
        _ = self.0.changed().await;
    }
}
