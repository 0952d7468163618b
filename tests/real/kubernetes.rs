//! What is particular to pods.

use serde_json::json;

use crate::commits::Work;
use crate::git_host::GitHost;
use crate::support::{fixture, run, source, until};
use crate::yard::{Flavour, Yard, tiny};

#[test]
#[ignore = "scripts/test --all"]
fn the_starter_lab_does_the_main_job_on_pods() {
    let web = std::fs::read_to_string(source("roles/web.yaml")).unwrap();
    let yard = Yard::start(Flavour::Kubernetes, &[("roles/web.yaml", &web)]);
    let tests = source("examples/shop-tests");
    yard.by(&format!("run web --upload {} --results 'reports/*.xml' -- python3 -m pytest", tests.display()))
        .exits(0)
        .says("passed (3 tests: 3 passed)");
    let old = yard.warm("web", 1)["version"].clone();
    yard.push(&[("roles/web.yaml", &web.replace("Welcome to the shop", "Sale"))]);
    let never_empty = || Some(yard.pool("web")).filter(|pool| pool["warm"] != 0).expect("a gap in the pool");
    until("the new version", never_empty, |pool| pool["version"] != old);
    yard.assert_no_leak(1);
    assert_eq!(yard.by("run web -- curl -s localhost").text(), r#"{"greeting": "Sale"}"#);
}

#[test]
fn a_pod_is_unprivileged_and_as_the_settings_say_and_outlives_the_api_server() {
    let here = json!({ "here": {
        "pull_secrets": ["registry"],
        "node_selector": { "pool": "benches" },
        "tolerations": [{ "key": "benches", "operator": "Exists" }],
        "runtime_class": "plain",
    } });
    let lab = [
        ("images/own.yaml", "container: k8s-lab.invalid/own:1"),
        ("roles/r.yaml", "image: own\nsize: { cpus: 2, memory: 128MiB, disk: 1000MiB }\npool: { warm: 1 }"),
    ];
    let mut yard = Yard::stopped(Flavour::Kubernetes, here, &lab);
    let cluster = yard.cluster.as_ref().unwrap();
    run(cluster.lab("import").args(["k8s-lab.invalid/own:1", &fixture("tiny/rootfs.tar")])).exits(0);
    let class = json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": { "name": "plain" }, "handler": "runc" });
    let set_up = "kubectl label node lab pool=benches; kubectl taint node lab benches=only:NoSchedule";
    cluster.sh(&format!("{set_up}; echo '{class}' | kubectl create --validate=false --filename -")).exits(0);

    // With the credentials that a pod would be given.
    let mount = "/var/run/secrets/kubernetes.io/serviceaccount";
    let give = format!(
        "mkdir -p {mount}; kubectl create token benchyard | tr -d '\\n' > {mount}/token; cp lab/state/pki/ca.crt {mount}; printf benches > {mount}/namespace
        kubectl get node lab --output 'jsonpath={{.status.addresses[0].address}}'"
    );
    let inside = [
        ("KUBERNETES_SERVICE_HOST", &*cluster.sh(&give).text()),
        ("KUBERNETES_SERVICE_PORT", "6443"),
        ("KUBECONFIG", "/none"),
    ];
    let mut settings: serde_json::Value =
        serde_json::from_slice(&std::fs::read(yard.path("benchyard.yaml")).unwrap()).unwrap();
    settings["providers"]["here"].as_object_mut().unwrap().retain(|key, _| key != "kubeconfig" && key != "namespace");
    std::fs::write(yard.path("inside.yaml"), settings.to_string()).unwrap();
    let doctor = run(yard.local().args(["doctor", "--config", "inside.yaml"]).envs(inside)).text();
    assert!(
        doctor.contains("namespace benches") && doctor.contains("a container starts, and its agent answers"),
        "{doctor}"
    );
    yard.serve();

    let cluster = yard.cluster.as_ref().unwrap();
    yard.by("lease r --name b").exits(0);
    let objects = cluster
        .sh(&format!("kubectl get pod,networkpolicy {} --output json", yard.machine_name(&yard.bench_of("b"))))
        .json();
    let (pod, policy) = (&objects["items"][0]["spec"], &objects["items"][1]["spec"]);
    assert_eq!(
        (&pod["imagePullSecrets"], &pod["runtimeClassName"]),
        (&json!([{ "name": "registry" }]), &json!("plain"))
    );
    assert_eq!(
        pod["containers"][0]["resources"],
        json!({
            "limits": { "cpu": "2", "memory": "134217728", "ephemeral-storage": "1048576k" },
            "requests": { "cpu": "250m", "memory": "134217728", "ephemeral-storage": "104857600" },
        })
    );
    let closed = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"];
    assert_eq!(policy["egress"][1], json!({ "to": [{ "ipBlock": { "cidr": "0.0.0.0/0", "except": closed } }] }));
    assert_eq!((&policy["policyTypes"], &policy["ingress"][1]), (&json!(["Ingress", "Egress"]), &json!(null)));
    yard.sh(
        "b",
        "! grep serviceaccount /proc/mounts && ! mount -t tmpfs none /tmp && grep 'NoNewPrivs:.1' /proc/self/status",
    )
    .exits(0);
    yard.by("reboot b").exits(1).says("a pod loses its files when it stops");

    let running = yard.background("run r -- sh -ec 'echo before; GATE; echo after'");
    let held = yard.gate.hold();
    yard.warm("r", 1);
    let benches = yard.benches();
    run(cluster.lab("api").arg("stop")).exits(0);
    until("it set aside", || yard.get("providers"), |all| all[0]["error"].is_string());
    let queued = yard.background("run r -- true");
    until("it told why", || queued.said(), |said| said.contains("provider here is not ready"));
    held.pass();
    run(cluster.lab("api").arg("start")).exits(0);
    assert_eq!(running.finish().text(), "before\nafter");
    let used = queued.finish().exits(0);
    yard.sh("b", "true").exits(0);
    assert!(
        benches.contains(yard.get("runs")[0]["bench"]["id"].as_str().unwrap()),
        "the warm pod was replaced: {used:?}"
    );
}

fn a_job_runs_on_a_checkout(yard: &Yard) {
    let host = GitHost::start();
    Work::on(&host, "shop");
    let steps = r#"[run: 'printf "1..1\nok\n" > r.tap', run: cat word]"#;
    let job = format!("role: r\ncheckout: {{ repo: '{}/shop' }}\nsteps: {steps}\nresults: [r.tap]", host.url);
    yard.push(&[("jobs/j.yaml", &job)]);
    assert_eq!(yard.by("start j --follow").says("1 passed").text(), "shop");
}

#[test]
fn the_clusters_refusals_reach_the_waiting_user_in_plain_words() {
    let lab = [
        ("roles/r.yaml", &*tiny("")),
        ("roles/idle.yaml", &*tiny("pool: { warm: 1 }")),
        ("roles/huge.yaml", "image: tiny\nsize: { memory: 1TiB }"),
        ("roles/absent.yaml", "image: absent"),
        ("images/absent.yaml", "container: k8s-lab.invalid/absent:1"),
    ];
    let yard = Yard::with(Flavour::Kubernetes, json!({ "here": { "capacity": { "memory": "2TiB" } } }), &lab);
    let cluster = yard.cluster.as_ref().unwrap();
    yard.by("run absent -- true").exits(125).says("the cluster cannot pull the image k8s-lab.invalid/absent:1");
    let huge = yard.background("lease huge");
    until(
        "the reason",
        || huge.said(),
        |said| said.contains("no node of the cluster can take its pod (0/1 nodes are available: 1 Insufficient memory"),
    );
    a_job_runs_on_a_checkout(&yard);
    huge.signal(rustix::process::Signal::INT);
    huge.finish().exits(130);
    yard.warm("idle", 1);
    yard.assert_no_leak(1);

    // An idle pod gives way to the quota; a leased one doesn't.
    cluster
        .sh("kubectl create quota few --hard pods=1; kubectl wait quota/few --for jsonpath={.status.used.pods}=1")
        .exits(0);
    yard.by("lease r --name b").exits(0);
    let mut second = yard.background("run r -- sh -c 'echo started; sleep 600'");
    until(
        "the reason",
        || second.said(),
        |said| said.contains("the namespace's quota has no room for its pod (few, requested: pods=1"),
    );

    let evict = |bench: &str| {
        let name = yard.machine_name(bench);
        let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name } });
        cluster
            .sh(&format!(
                "echo '{eviction}' | kubectl create --raw /api/v1/namespaces/benches/pods/{name}/eviction --filename -"
            ))
            .exits(0);
    };
    evict(&yard.bench_of("b"));
    until("the lease's end", || yard.get("leases/b"), |lease| lease["state"] == "lost");
    yard.sh("b", "true").exits(125).says("the cluster evicted its pod");

    second.line();
    evict(yard.get("runs")[0]["bench"]["id"].as_str().unwrap());
    second.finish().exits(125).says("the cluster evicted its pod");
}
