//! What a simulation replaces on its own thread, so that a seed decides everything: chance, the
//! wall clock, and other threads.

use std::cell::{Cell, RefCell};

use crate::moment::Moment;

thread_local! {
    pub static IDS: RefCell<Option<Dice>> = const { RefCell::new(None) };
    pub static CLOCK: Cell<Option<Moment>> = const { Cell::new(None) };
}

/// SplitMix64, spelt out so that no upgrade changes what a seed means.
pub struct Dice(pub u64);

impl Dice {
    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.roll() % limit as u64) as usize
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())].clone()
    }
}

pub fn is_on() -> bool {
    CLOCK.get().is_some()
}

pub fn random<const N: usize>() -> Option<[u8; N]> {
    IDS.with_borrow_mut(|dice| dice.as_mut().map(|dice| std::array::from_fn(|_| dice.roll() as u8)))
}

pub async fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, tokio::task::JoinError> {
    if is_on() { Ok(work()) } else { tokio::task::spawn_blocking(work).await }
}
