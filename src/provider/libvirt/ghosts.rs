//! Domains that libvirt can never destroy. If libvirtd is killed while it starts a VM, it may keep
//! the domain as "starting up" for good, with no process. Such a one holds nothing but its name.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use virt::domain::Domain;
use virt::error::{Error, ErrorNumber};
use virt::sys;

#[derive(Default)]
pub struct Ghosts(Mutex<BTreeSet<String>>);

fn is_starting_up(domain: &Domain) -> bool {
    let (mut state, mut reason) = (0, 0);
    // SAFETY: the domain is live, and both pointers are valid for the call.
    let status = unsafe { sys::virDomainGetState(domain.as_ptr(), &mut state, &mut reason, 0) };
    status == 0 && (state as u32, reason as u32) == (sys::VIR_DOMAIN_PAUSED, sys::VIR_DOMAIN_PAUSED_STARTING_UP)
}

impl Ghosts {
    /// A start that is really going on gives way to a destroy, which kills the process before it waits for any lock.
    pub fn destroy(&self, domain: &Domain) -> Result<(), Error> {
        match domain.destroy() {
            Err(error) if error.code().known() == Some(ErrorNumber::OperationTimeout) && is_starting_up(domain) => {
                let name = domain.name()?;
                tracing::warn!("{}", notice(&name));
                self.0.lock().insert(name);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Asks again, because the name may be a real VM's once the ghost has been removed.
    pub fn has(&self, domain: &Domain) -> bool {
        let known = domain.name().is_ok_and(|name| self.0.lock().contains(&name));
        known && is_starting_up(domain)
    }

    /// Leaves the ghosts out of all the host's domains, and forgets those that have gone.
    pub fn sift(&self, domains: Vec<Domain>) -> Vec<Domain> {
        let (ghosts, real): (Vec<_>, _) = domains.into_iter().partition(|domain| self.has(domain));
        self.0.lock().retain(|name| ghosts.iter().any(|ghost| ghost.name().is_ok_and(|its| its == *name)));
        real
    }

    pub fn notices(&self) -> Vec<String> {
        self.0.lock().iter().map(|name| notice(name)).collect()
    }
}

fn notice(name: &str) -> String {
    format!(
        "libvirt cannot destroy the domain {name}, whose start was cut off. It has no process and takes no room. \
         To be rid of it, stop libvirtd, remove {name}.xml from /run/libvirt/qemu, and start libvirtd again"
    )
}
