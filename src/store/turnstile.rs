//! Lets a simulation decide when each query or transaction runs, one at a time.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::AnyPool;
use sqlx::any::AnyPoolOptions;
use tokio::sync::oneshot;

use super::Store;

/// Stands before one connection. Callers queue behind it in the order in which they came.
#[derive(Default)]
pub struct Turnstile {
    first: Arc<Mutex<Option<oneshot::Sender<()>>>>,
    connection: OnceLock<AnyPool>,
}

impl Turnstile {
    pub fn is_awaited(&self) -> bool {
        self.first.lock().as_ref().is_some_and(|first| !first.is_closed())
    }

    /// Whether SQLite's thread is at work, which the runtime can't see.
    pub fn is_busy(&self) -> bool {
        self.connection.get().is_some_and(|pool| pool.size() as usize > pool.num_idle()) && !self.is_awaited()
    }

    pub fn admit(&self) {
        self.first.lock().take().map(|first| first.send(()));
    }

    fn before(&self, like: &AnyPool) -> AnyPool {
        let first = self.first.clone();
        let turn = move || {
            let (admit, admitted) = oneshot::channel();
            *first.lock() = Some(admit);
            async { _ = admitted.await }
        };
        let first_turn = turn.clone();
        let options = AnyPoolOptions::new()
            .max_connections(1)
            .test_before_acquire(false)
            .acquire_timeout(Duration::from_hours(365 * 24))
            .idle_timeout(None)
            .max_lifetime(None)
            .after_connect(move |_, _| {
                let turn = first_turn();
                Box::pin(async {
                    turn.await;
                    Ok(())
                })
            })
            .before_acquire(move |_, _| {
                let turn = turn();
                Box::pin(async {
                    turn.await;
                    Ok(true)
                })
            });
        self.connection.get_or_init(|| options.connect_lazy_with((*like.connect_options()).clone())).clone()
    }
}

impl Store {
    /// The same database, on connections of its own.
    pub fn behind(&self, reads: &Turnstile, writes: &Turnstile) -> Store {
        Store {
            readers: reads.before(&self.readers),
            writer: writes.before(&self.writer),
            counter: Arc::default(),
            ..self.clone()
        }
    }
}
