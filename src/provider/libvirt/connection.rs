//! A connection to libvirt that is opened again when it has been lost.

use std::sync::Once;

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use virt::connect::Connect;
use virt::error::ErrorNumber;

pub struct Connection {
    pub uri: String,
    open: Mutex<Option<Connect>>,
}

impl Connection {
    pub fn new(uri: &str) -> Connection {
        Connection { uri: uri.into(), open: Mutex::default() }
    }

    pub fn get(&self) -> Result<Connect> {
        let mut open = self.open.lock();
        if let Some(connect) = open.as_ref().filter(|connect| connect.is_alive().unwrap_or(false)) {
            return Ok(connect.clone());
        }
        super::library::load()?;
        start_event_loop();
        let connect = Connect::open(Some(&self.uri)).map_err(plainly).with_context(|| {
            format!(
                "cannot connect to {}; check that libvirtd runs and that this user may use it (the `libvirt` group)",
                self.uri
            )
        })?;
        // A silent host ends calls after two minutes instead of never.
        connect.set_keep_alive(10, 12).map_err(plainly)?;
        Ok(open.insert(connect).clone())
    }
}

/// Streams and keep-alives need it.
fn start_event_loop() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        virt::error::clear_error_callback();
        virt::event::event_register_default_impl().expect("libvirt can make an event loop");
        std::thread::spawn(|| {
            loop {
                if let Err(error) = virt::event::event_run_default_impl() {
                    tracing::error!(%error, "libvirt's event loop failed");
                    std::thread::sleep(std::time::Duration::from_secs(1));
                }
            }
        });
    });
}

/// libvirt's message without its codes.
pub fn plainly(error: virt::error::Error) -> anyhow::Error {
    anyhow!("{}", error.message().trim_end())
}

pub fn absent_is_fine<T>(outcome: Result<T, virt::error::Error>) -> Result<Option<T>> {
    use ErrorNumber::{NoDomain, NoStoragePool, NoStorageVolume};
    match outcome {
        Ok(found) => Ok(Some(found)),
        Err(error) if matches!(error.code().known(), Some(NoDomain | NoStoragePool | NoStorageVolume)) => Ok(None),
        Err(error) => Err(plainly(error)),
    }
}
