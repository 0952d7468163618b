//! Which providers may run a role.

use std::collections::BTreeMap;

use super::MachineKind;
use crate::lab::Role;

/// Providers by name, each with the place in `runs_on` that admits it: the lower, the better.
pub type Ranks = BTreeMap<String, usize>;

/// Those that `runs_on` names; without it, VMs if image and server offer them. The
/// error says why there are none.
pub fn placement(role: &Role, providers: &[(&str, MachineKind)]) -> Result<Ranks, String> {
    let able = || providers.iter().filter(|(_, kind)| kind.can_run(&role.image));
    let has_vms = able().any(|(_, kind)| *kind == MachineKind::Vm);
    let default = [if has_vms { "vm" } else { "container" }.to_owned()];
    let mut names = Ranks::new();
    for (rank, wish) in if role.runs_on.is_empty() { &default[..] } else { &role.runs_on }.iter().enumerate() {
        for (name, _) in able().filter(|(name, kind)| name == wish || kind.word() == wish) {
            names.entry(name.to_string()).or_insert(rank);
        }
    }
    if !names.is_empty() {
        return Ok(names);
    }
    let kinds = [MachineKind::Vm, MachineKind::Container].into_iter().filter(|kind| kind.can_run(&role.image));
    let kinds = kinds.map(MachineKind::word).collect::<Vec<_>>().join(" or ");
    let has = providers.iter().map(|(name, kind)| format!("{name} ({})", kind.word())).collect::<Vec<_>>().join(", ");
    let wishes = if role.runs_on.is_empty() {
        String::new()
    } else {
        format!("its `runs_on` is {}, ", role.runs_on.join(" or "))
    };
    Err(format!(
        "no provider can run role {}: {wishes}image {} is for {kinds}, and the server has {has}",
        role.name, role.image.name
    ))
}
