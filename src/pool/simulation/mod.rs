//! The real planner, reconciler and store on simulated providers, with a seed in place of chance,
//! time and the scheduler. See `docs/architecture.md`.

mod calls;
mod ending;
mod lab;
mod promises;
mod reported;
mod story;
mod trace;
mod yard;

use std::ops::Range;

use yard::simulate;

/// Returns the hash of all that happened.
fn run(seed: u64, steps: u64) -> anyhow::Result<u64> {
    simulate(seed, async |yard| {
        story::tell(yard, steps).await?;
        yard.end().await
    })
}

fn run_all(seeds: Range<u64>, steps: u64) {
    let fails = |&seed: &u64| match run(seed, steps) {
        Ok(_) => false,
        Err(error) => {
            println!("{error:#}\nreplay it with `scripts/simulate {seed} 1 {steps}`\n");
            true
        }
    };
    let failed: Vec<_> = seeds.filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn the_promises_hold_at_every_step() {
    let setting = |name: &str, default| {
        std::env::var(format!("BENCHYARD_{name}")).map_or(default, |value| value.parse().expect("a number"))
    };
    let first = setting("SEED", 0);
    run_all(first..first + setting("SEEDS", 4), setting("STEPS", 2000));
}

#[test]
fn a_seed_replays() {
    let [first, again, other] = [7, 7, 8].map(|seed| run(seed, 1000).unwrap());
    assert_eq!(first, again);
    assert_ne!(first, other);
}
