//! Seeded mutation of valid samples, for the unit tests of both crates.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[rustfmt::skip]
const PIECES: &[&[u8]] = &[
    b"\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\xc3", b"\xc3\xa9", b"\xc2\xa0", b"\xf0\x9f\x98\x80", b"\xef\xbb\xbf",
    b"\n", b"\r", b"\t", b" ", b"\x1b[", b"0", b"-1", b"65535", b"4294967296", b"9223372036854775807", b"18446744073709551615",
    b"99999999999999999999999999999999999999999", b"1e999", b".", b"../", b"/", b"\\", b"\"", b"'", b":", b"%", b"#", b"@",
    b"*", b"&", b"~", b"-", b"<", b">", b"[", b"]", b"{{", b"}}", b"{%", b"null",
];

struct Input(Vec<u8>);

impl std::fmt::Debug for Input {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

fn mutate(bytes: &mut Vec<u8>, samples: &[Vec<u8>], (kind, at, other, byte): (u8, Index, Index, u8)) {
    let start = at.index(bytes.len() + 1);
    let stretch = |length: usize| start..bytes.len().min(start + length);
    let (gone, new) = match kind {
        0 => (stretch(1), vec![byte]),
        1 => (stretch(1), bytes[stretch(1)].iter().map(|old| old ^ (1 << (byte % 8))).collect()),
        2 => (stretch(usize::from(byte) % 32), Vec::new()),
        3 | 4 => (stretch(usize::from(byte) % 5), other.get(PIECES).to_vec()),
        5 => (stretch(0), bytes[stretch(1 + other.index(32))].repeat(1 + usize::from(byte) % 40)),
        6 => {
            let sample = &samples[usize::from(byte) % samples.len()];
            (stretch(0), sample[other.index(sample.len())..].iter().copied().take(byte.into()).collect())
        }
        _ => (start..bytes.len(), Vec::new()),
    };
    bytes.splice(gone, new);
}

fn setting<T: std::str::FromStr<Err: std::fmt::Debug>>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Fails if `read` panics. It returns whether it accepts the input, as it must each sample.
pub fn check(samples: &[impl AsRef<[u8]>], read: impl Fn(&[u8]) -> bool) {
    let samples: Vec<_> = samples.iter().map(|sample| sample.as_ref().to_vec()).collect();
    for sample in &samples {
        assert!(read(sample), "the sample {:?} is refused", Input(sample.clone()));
    }
    let (cases, seed) = (setting("BENCHYARD_FUZZ_CASES", 500), setting("BENCHYARD_FUZZ_SEED", 1));
    let config = Config { cases, rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() };
    let changes = prop::collection::vec((0..8_u8, any::<Index>(), any::<Index>(), any::<u8>()), 1..5);
    let inputs = (any::<Index>(), changes).prop_map(|(sample, changes)| {
        let mut bytes = sample.get(&samples).clone();
        changes.into_iter().for_each(|change| mutate(&mut bytes, &samples, change));
        Input(bytes)
    });
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(config).run(&inputs, |Input(bytes)| {
        accepted.set(accepted.get() + u32::from(read(&bytes)));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("with seed {seed}: {failure}"));
    println!("{cases} cases, {} accepted", accepted.get());
}
