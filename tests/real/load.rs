//! Clients that ask for one run after another, each of which fails on a bench that has been used.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::support::{run, until};
use crate::yard::benchyard;

const CLIENTS: usize = 4;

#[derive(Default)]
pub struct Outcomes {
    /// By host name: how many runs it has served.
    pub hosts: BTreeMap<String, usize>,
    pub failures: Vec<String>,
}

#[derive(Default)]
struct Shared {
    asked: AtomicUsize,
    done: AtomicUsize,
    enough: AtomicBool,
    outcomes: Mutex<Outcomes>,
}

pub struct Load {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<()>>,
}

impl Load {
    /// `role` gives the role of each run by its number.
    pub fn start(urls: [String; 2], token: String, role: fn(usize) -> &'static str) -> Load {
        let shared = Arc::<Shared>::default();
        let client = |_| {
            let (shared, urls, token) = (shared.clone(), urls.clone(), token.clone());
            std::thread::spawn(move || {
                while !shared.enough.load(Relaxed) {
                    let number = shared.asked.fetch_add(1, Relaxed);
                    let mut urls = urls.iter().cycle().skip(number % 2);
                    let ask = || {
                        let mut client = Command::new(benchyard());
                        client.args(["run", role(number), "--", "sh", "-ec", "mkdir /used; hostname"]);
                        run(client.env("BENCHYARD_URL", urls.next().unwrap()).env("BENCHYARD_TOKEN", &token))
                    };
                    // As a load balancer would, it passes over a server that is not there.
                    let ran =
                        until("a server", ask, |ran| !ran.err.starts_with("benchyard: error: cannot reach the server"));
                    match ran.status {
                        0 => *shared.outcomes.lock().hosts.entry(ran.out).or_default() += 1,
                        _ => shared.outcomes.lock().failures.push(ran.err),
                    }
                    shared.done.fetch_add(1, Relaxed);
                }
            })
        };
        Load { clients: (0..CLIENTS).map(client).collect(), shared }
    }

    pub fn done(&self) -> usize {
        self.shared.done.load(Relaxed)
    }

    pub fn reach(&self, runs: usize) {
        for next in self.done()..runs {
            until("another run", || self.done(), |done| *done > next);
        }
    }

    pub fn finish(mut self) -> Outcomes {
        self.shared.enough.store(true, Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        std::mem::take(&mut self.shared.outcomes.lock())
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.enough.store(true, Relaxed);
    }
}
