//! One of a yard's several servers.

use rustix::process::Signal;
use serde_json::json;

use crate::http::Client;
use crate::support::{Running, until};
use crate::yard::Yard;

pub struct Server {
    config: String,
    pub url: String,
    process: Option<Running>,
}

impl Server {
    /// The first has the yard's own settings and data folder. The clients go to the one that started last.
    pub fn start(yard: &mut Yard, name: &str) -> Server {
        if name != "benchyard" {
            yard.configure(&format!("{name}.yaml"), json!({ "listen": "127.0.0.1:0", "data": format!("data-{name}") }));
        }
        let mut server = Server { config: format!("{name}.yaml"), url: String::new(), process: None };
        server.restart(yard);
        server.url = yard.url.clone();
        server
    }

    pub fn restart(&mut self, yard: &mut Yard) {
        self.process = Some(yard.launch(&self.config));
    }

    pub fn process(&self) -> &Running {
        self.process.as_ref().unwrap()
    }

    pub fn kill(&mut self) {
        self.process.take().inspect(|killed| assert!(!killed.said().contains("panicked"), "{}", killed.said()));
    }

    pub fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        self.process.take().unwrap().finish().exits(0);
    }

    pub fn leads(&self) -> bool {
        let said = self.process().said();
        said.rfind("this server leads") > said.rfind("starting anew")
    }

    pub fn await_lead(&self) {
        until("a takeover", || self.leads(), |leads| *leads);
    }

    pub fn readiness(&self) -> u16 {
        Client::new(&self.url).send("GET", "/readyz", None).status
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        if std::thread::panicking() {
            eprintln!("the log of {}:\n{}", self.config, process.said());
        }
        // In good order, or the purge would find it in the database.
        if process.child.try_wait().unwrap().is_none() {
            [Signal::CONT, Signal::TERM].into_iter().for_each(|signal| process.signal(signal));
        }
        let said = process.finish().err;
        assert!(std::thread::panicking() || !said.contains("panicked"), "{said}");
    }
}
