//! Promise 7: what the server acknowledged survives `kill -9`.

use crate::support::until;
use crate::yard::{Flavour, Yard, tiny};

on!(promise_7_a_kill_during_a_boot_loses_and_leaks_nothing: Podman; also Libvirt);
fn promise_7_a_kill_during_a_boot_loses_and_leaks_nothing(flavour: Flavour) {
    let recipe = "steps: [run: GATE, { run: GATE, each_bench: true }]";
    let mut yard =
        Yard::start(flavour, &[("roles/r.yaml", &tiny("recipes: slow")), ("recipes/slow/recipe.yaml", recipe)]);
    let client = yard.background("run r --secret-env WORD=open-sesame -- sh -c 'echo $WORD | wc -c'");

    // As the machine is created, while the recipes run, and while a clone starts.
    until("a machine", || yard.machines(), |machines| !machines.is_empty());
    let first = yard.machines();
    yard.kill();
    yard.serve();
    until("the half-made machine gone", || yard.machines(), |machines| machines.is_disjoint(&first));
    for passes in [0, 1] {
        (0..passes).for_each(|_| yard.gate.hold().pass());
        let _held = yard.gate.hold();
        yard.kill();
        yard.serve();
    }
    yard.gate.hold().pass();
    assert_eq!(client.finish().text(), "12");
    yard.assert_no_leak(0);
}

on!(promise_7_leases_and_commands_outlive_a_kill: Podman, Libvirt; also Rootless, Session);
fn promise_7_leases_and_commands_outlive_a_kill(flavour: Flavour) {
    let mut yard = Yard::start(flavour, &[("roles/r.yaml", &tiny("pool: { warm: 1, max: 3 }"))]);
    let lease = yard.by("lease r --name mine --json").exits(0).json();
    yard.sh("mine", "echo kept > /note").exits(0);
    let mut exec = yard.background("exec mine -- sh -ec 'echo before; GATE; echo after; exit 4'");
    let (first, exec_gate) = (exec.line(), yard.gate.hold());
    let mut run = yard.background("run r --results r.tap -- sh -ec 'mkdir /once; seq 100000; GATE; seq 100001 200000; printf \"1..1\\nok\\n\" > r.tap'");
    let (line, run_gate) = (run.line(), yard.gate.hold());
    yard.warm("r", 1);
    let benches = yard.benches();

    yard.kill();
    exec_gate.pass();
    run_gate.pass();
    yard.serve();
    assert_eq!(yard.get("leases/mine"), lease);
    assert_eq!((first, exec.finish().exits(4).out), ("before".into(), "after\n".into()));
    let expected: String = (1..=200_000).map(|number| format!("{number}\n")).collect();
    let ran = run.finish().exits(0).says("1 passed");
    assert!(format!("{line}\n{}", ran.out) == expected, "the output has gaps or repeats");
    assert!(yard.by(&format!("logs {}", yard.get("runs")[0]["id"].as_str().unwrap())).exits(0).out == expected);
    assert_eq!(yard.sh("mine", "cat /note").text(), "kept");

    // The warm bench was taken over, not replaced.
    yard.warm("r", 1);
    yard.assert_no_leak(2);
    assert!(yard.benches().is_subset(&benches));
}

on!(kills_in_the_middle_of_much_output_lose_no_byte: Podman; also Libvirt);
fn kills_in_the_middle_of_much_output_lose_no_byte(flavour: Flavour) {
    let mut yard = Yard::start(flavour, &[("roles/r.yaml", &tiny(""))]);
    // It can't end before the gate, so every kill hits a running command.
    let script = &format!("seq 150000 > /piece; for i in $(seq 80); do cat /piece; done; {}", yard.gate.command());
    let mut client = yard.client(&["run", "r", "--", "sh", "-c", script]);
    let mut client = client
        .stdout(std::fs::File::create(yard.path("out")).unwrap())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    for megabytes in [1, 20, 45] {
        until("more output", || yard.path("out").metadata().unwrap().len(), |&size| size > megabytes << 20);
        yard.kill();
        yard.serve();
    }
    yard.gate.hold().pass();
    assert!(client.wait().unwrap().success());
    let piece: String = (1..=150_000).map(|number| format!("{number}\n")).collect();
    assert!(std::fs::read_to_string(yard.path("out")).unwrap() == piece.repeat(80));
}
