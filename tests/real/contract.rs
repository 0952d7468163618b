//! What every provider must do, tried through the trait itself.

use std::sync::Arc;
use std::time::Duration;

use benchyard::guest::Guest;
use benchyard::ids::{BenchId, InstallationId, SnapshotId};
use benchyard::lab::{Catalog, Network, Size};
use benchyard::progress::Progress;
use benchyard::provider::{self, Holds, Images, Machine, Origin, Owner, Provider};
use benchyard::settings::Settings;
use benchyard_agent::protocol::{Access, Spec};
use serde_json::json;

use crate::cluster::Cluster;
use crate::support::run;
use crate::yard::{Flavour, shared_copy, tiny_image};

on!(contract: Podman, Libvirt, Kubernetes; also FromDisk, Remote);

#[test]
#[ignore = "scripts/test --all"]
fn an_ordinary_user_passes_it_too() {
    let tests = shared_copy(&std::env::current_exe().unwrap());
    let ran = run(Flavour::Rootless
        .command(tests)
        .args(["--exact", "contract::contract::Podman", "contract::contract::Libvirt"])
        .current_dir("/tmp"));
    assert!(ran.exits(0).out.contains("2 passed"));
}

fn contract(flavour: Flavour) {
    let dir = tempfile::tempdir().unwrap();
    let given = std::env::var("BENCHYARD_KUBECONFIG").ok().filter(|_| flavour == Flavour::Kubernetes);
    let cluster = (flavour == Flavour::Kubernetes && given.is_none()).then(Cluster::start);
    let mut here = cluster.as_ref().map_or(flavour.settings(), Cluster::settings);
    if let Some(kubeconfig) = given {
        here["kubeconfig"] = kubeconfig.into();
    }
    for (name, content) in [
        ("benchyard.yaml", json!({ "providers": { "here": here } }).to_string()),
        ("images/tiny.yaml", tiny_image()),
        ("roles/tiny.yaml", "image: tiny".into()),
    ] {
        std::fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
        std::fs::write(dir.path().join(name), content).unwrap();
    }
    let settings = Settings::load(&dir.path().join("benchyard.yaml")).unwrap();
    let open = |installation: InstallationId| {
        provider::open_all(&settings, installation, &dir.path().join(installation.to_string()), &Images::new(&settings))
            .remove(0)
            .1
    };
    let (ours, theirs) = (InstallationId::random(), InstallationId::random());
    let role = Catalog::from_dir(dir.path()).unwrap().role("tiny").unwrap().unwrap();

    let check = async {
        let (provider, stranger) = (open(ours), open(theirs));
        let found = provider.inspect().await.unwrap();
        stranger.inspect().await.unwrap();
        let (cpus, holds) =
            (run(std::process::Command::new("getconf").arg("_NPROCESSORS_ONLN")).text(), provider.freezes());
        match flavour {
            Flavour::Kubernetes => assert_eq!(holds, Holds::Image),
            _ => assert_eq!(
                (found.capacity.cpus.to_string(), holds),
                (cpus, if flavour == Flavour::Libvirt { Holds::Memory } else { Holds::Files })
            ),
        }
        provider.probe().await.unwrap();

        let image = provider.prepare(&role.image, &Progress::default()).await.unwrap();
        assert_eq!(provider.prepare(&role.image, &Progress::default()).await.unwrap().parts, image.parts);
        let snapshot = SnapshotId::random();
        let frozen = if holds == Holds::Image { image.clone() } else { freeze(&provider, &image, snapshot).await };

        // Machines start from the snapshot, if there is one, and see nothing of each other.
        let (one, two) = (machine(&frozen), machine(&frozen));
        let (first, second) = tokio::join!(start(&provider, &one), start(&provider, &two));
        let built = if holds == Holds::Image { "" } else { "once" };
        assert_eq!(sh(&first, "touch /etc/built; cat /etc/built; echo changed > /etc/built; sync").await, built);
        assert_eq!(sh(&second, "touch /etc/built; cat /etc/built; echo own > /etc/built; sync").await, built);

        // A stopped one keeps its files, or the provider says why not.
        if provider.cannot_stop().is_none() {
            provider.stop(two.bench).await.unwrap();
            provider.stop(two.bench).await.unwrap();
            assert!(!provider.is_running(two.bench).await.unwrap());
            provider.start(&two).await.unwrap();
            let second = await_boot(&provider, &two).await;
            assert_eq!(sh(&second, "cat /etc/built").await, "own\n");
        } else {
            assert!(provider.stop(two.bench).await.is_err() && provider.is_running(two.bench).await.unwrap());
        }

        // Another server process finds them, and their agents with their processes.
        first.start("kept", Spec { argv: vec!["sleep".into(), "600".into()], ..Spec::default() }).await.unwrap();
        first.close();
        drop(provider);
        let provider = open(ours);
        provider.inspect().await.unwrap();
        let again = Guest::greet(provider.connect(one.bench).await.unwrap(), 2).await.unwrap();
        assert!(again.status("kept").await.unwrap().is_some());
        let mut listed = provider.list().await.unwrap();
        listed.machines.sort();
        assert_eq!(listed.machines, [one.bench.min(two.bench), one.bench.max(two.bench)]);
        assert!(frozen.parts.iter().all(|needed| listed.parts.iter().any(|part| part.name == *needed)), "{listed:?}");
        assert_eq!(listed.parts.iter().any(|part| part.owner() == Owner::Snapshot(snapshot)), holds != Holds::Image);

        // Another installation neither sees nor reaches them.
        assert!(stranger.list().await.unwrap().machines.is_empty());
        stranger.destroy(one.bench).await.unwrap();
        assert_eq!(provider::purge(&*stranger).await.unwrap(), 0);
        assert!(provider.is_running(one.bench).await.unwrap());

        provider.destroy(one.bench).await.unwrap();
        provider.destroy(one.bench).await.unwrap();
        again.closed().await;
        assert!(!provider.is_running(one.bench).await.unwrap());
        assert!(provider.list().await.unwrap().parts.iter().all(|part| part.owner() != Owner::Bench(one.bench)));
        assert_eq!(provider::purge(&*provider).await.unwrap(), 1);
        let left = provider.list().await.unwrap();
        assert!(left.machines.is_empty() && left.parts.is_empty(), "{left:?}");
        provider.close().await.unwrap();
    };
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(async { tokio::time::timeout(Duration::from_secs(600), check).await })
        .unwrap();
}

async fn freeze(provider: &Arc<dyn Provider>, image: &Origin, snapshot: SnapshotId) -> Origin {
    let builder = Machine { becomes: Some(snapshot.into()), ..machine(image) };
    let guest = start(provider, &builder).await;
    guest.put_file("/etc/built", b"once", Access::default()).await.unwrap();
    if provider.kind() == provider::MachineKind::Vm {
        guest.sync().await.unwrap();
    }
    guest.close();
    let frozen = provider.freeze(&builder).await.unwrap();
    provider.destroy(builder.bench).await.unwrap();
    frozen
}

fn machine(origin: &Origin) -> Machine {
    let size = Size { cpus: 1, memory: 128 << 20, disk: 1 << 30 };
    Machine {
        bench: BenchId::random(),
        hostname: "bench".into(),
        size,
        network: Network::Outbound,
        origin: origin.clone(),
        becomes: None,
    }
}

async fn start(provider: &Arc<dyn Provider>, machine: &Machine) -> Guest {
    provider.create(machine).await.unwrap();
    provider.arrive(machine, &Progress::default()).await.unwrap();
    await_boot(provider, machine).await
}

/// A channel may end while a slow guest boots. The server then opens another too.
async fn await_boot(provider: &Arc<dyn Provider>, machine: &Machine) -> Guest {
    let (greet, began) =
        (async || Guest::greet(provider.connect(machine.bench).await.unwrap(), 1).await, std::time::Instant::now());
    for _ in 0..5 {
        match greet().await {
            Ok(guest) => return guest,
            Err(error) => eprintln!("no greeting after {:?}: {error}", began.elapsed()),
        }
    }
    greet().await.unwrap()
}

async fn sh(guest: &Guest, script: &str) -> String {
    let mut output = Vec::new();
    let spec = Spec { argv: ["sh", "-ec", script].map(String::from).into(), ..Spec::default() };
    assert_eq!(guest.execute(spec, |frame| output.extend_from_slice(&frame.payload)).await.unwrap().status, 0);
    String::from_utf8(output).unwrap()
}
