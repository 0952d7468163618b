//! A role's version. Whatever changes these hashes rebuilds every snapshot of every installation.

use std::collections::BTreeSet;

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::attributes::{self, Attributes};
use super::recipe::RecipeFile;
use super::role::RoleFile;
use super::{Action, ContainerImage, Download, Image, ImageSource, Step};

pub type Hash = [u8; 32];

pub fn hash(value: &impl Serialize) -> Hash {
    let mut hasher = digest_io::IoWrapper(Sha256::new());
    serde_json::to_writer(&mut hasher, value).expect("the model has only strings as keys");
    hasher.0.finalize().into()
}

/// One hash after another, so that moving steps between recipes changes nothing. A recipe's end
/// counts only if restarts wait for it.
pub fn of_steps(steps: &[Step]) -> Vec<u8> {
    let restarts = steps.iter().any(|step| !step.restart.is_empty());
    let end = restarts.then(|| hash(&"end of recipe"));
    steps.iter().map(hash).chain(end).flatten().collect()
}

/// The values that templates find at these paths.
pub fn of_attributes<'a>(attributes: &Attributes, paths: impl IntoIterator<Item = &'a str>) -> Hash {
    let found = paths.into_iter().filter_map(|path| {
        let (depth, value) = attributes::follow(attributes, path);
        // Of a map that lacks the key, the other keys can't be seen.
        let whole = depth == path.split('.').count();
        Some((path, depth, Some(value?).filter(|value| whole || !value.is_object())))
    });
    hash(&found.collect::<Vec<_>>())
}

/// The values that steps can see, whose templates read these paths. A playbook is given every
/// attribute, and there is no telling which it reads.
pub fn of_seen<'a>(attributes: &Attributes, steps: impl IntoIterator<Item = &'a Step>, paths: BTreeSet<&str>) -> Hash {
    match steps.into_iter().any(|step| matches!(step.action, Action::Ansible(_))) {
        true => hash(attributes),
        false => of_attributes(attributes, paths),
    }
}

/// A file with a checksum is the same file wherever it comes from.
fn identity(download: &Download) -> &str {
    download.sha256.as_ref().unwrap_or(&download.location)
}

fn of_image(image: &Image) -> Hash {
    match &image.source {
        ImageSource::Bootstrap(bootstrap) => hash(bootstrap),
        ImageSource::ReadyMade { vm, container } => {
            let vm = vm.as_ref().map(|vm| {
                let boot = [&vm.kernel, &vm.initrd].map(|file| file.as_ref().map(identity));
                (identity(&vm.disk), boot, &vm.cmdline)
            });
            let container = container.as_ref().map(|container| match container {
                ContainerImage::Reference(name) => ("reference", name.as_str()),
                ContainerImage::Rootfs(archive) => ("rootfs", identity(archive)),
            });
            hash(&(vm, container))
        }
    }
}

pub fn of_role(role: &RoleFile, image: &Image, recipes: &[&RecipeFile], values: &Hash) -> String {
    let mut hasher = Sha256::new();
    hasher.update(of_image(image));
    hasher.update(hash(&(role.size, role.network, &role.ready, role.snapshot)));
    hasher.update(values);
    for recipe in recipes {
        hasher.update(&recipe.digest);
    }
    hex::encode(&hasher.finalize()[..6])
}
