//! The limit on guessing passwords.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::pool::Refusal;
use crate::units::Span;

const WINDOW: Duration = Duration::from_secs(15 * 60);

#[derive(PartialEq, Eq, Hash)]
enum Guesser {
    Both(IpAddr, String),
    Address(IpAddr),
    Name(String),
}

/// The limit on a name alone is the highest, so that a stranger can't easily lock its owner out.
fn limits(address: IpAddr, name: &str) -> [(Guesser, u32); 3] {
    let address = match address {
        // One host commonly has a whole /64.
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    };
    [(Guesser::Both(address, name.into()), 10), (Guesser::Address(address), 50), (Guesser::Name(name.into()), 100)]
}

/// When each guesser's window began, and the attempts in it.
#[derive(Default)]
pub struct Attempts(Mutex<HashMap<Guesser, (Instant, u32)>>);

impl Attempts {
    /// Counts before the password is checked, or guesses sent at once would all get through.
    pub fn admit(&self, address: IpAddr, name: &str, now: Instant) -> Result<(), Refusal> {
        let (mut counts, limits) = (self.0.lock(), limits(address, name));
        counts.retain(|_, (since, _)| now < *since + WINDOW);
        let spent =
            limits.iter().filter_map(|(guesser, limit)| counts.get(guesser).filter(|(_, count)| count >= limit));
        if let Some(since) = spent.map(|(since, _)| *since).max() {
            let minutes = (since + WINDOW - now).as_secs().div_ceil(60);
            let wait = Span(Duration::from_secs(60 * minutes));
            return Err(Refusal::TooOften(format!(
                "too many wrong passwords; try again in {wait}, or ask an admin for a sign-in link"
            )));
        }
        limits.into_iter().for_each(|(guesser, _)| counts.entry(guesser).or_insert((now, 0)).1 += 1);
        Ok(())
    }

    pub fn forgive(&self, address: IpAddr, name: &str) {
        for (guesser, _) in limits(address, name) {
            self.0.lock().entry(guesser).and_modify(|(_, count)| *count = count.saturating_sub(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guessing_is_limited_by_address_and_by_name_for_a_while() {
        let (attempts, now) = (Attempts::default(), Instant::now());
        let admitted = |tries: &mut dyn Iterator<Item = (u8, String)>| {
            tries.filter(|(host, name)| attempts.admit([10, 0, 0, *host].into(), name, now).is_ok()).count()
        };
        assert_eq!(admitted(&mut (0..200).map(|_| (1, "qa".into()))), 10);
        assert_eq!(admitted(&mut (0..200).map(|number| (2, format!("user{number}")))), 50);
        assert_eq!(admitted(&mut (3..200).map(|host| (host, "ops".into()))), 100);
        assert_eq!(admitted(&mut [(3, "qa".into())].into_iter()), 1, "its owner is not locked out");
        assert!(attempts.admit([10, 0, 0, 1].into(), "qa", now + WINDOW).is_ok());
    }
}
