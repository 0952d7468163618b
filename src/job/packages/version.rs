//! The order of versions, as dpkg and rpm have it.

use std::cmp::Ordering;

use super::Format;

impl Format {
    pub fn compare(self, a: &str, b: &str) -> Ordering {
        match self {
            Format::Apt => {
                parts(a).into_iter().zip(parts(b)).fold(Ordering::Equal, |order, (a, b)| order.then(compare(a, b)))
            }
            Format::Rpm => rpm_version::rpm_evr_compare(a, b),
        }
    }
}

/// The epoch, the upstream version and the revision.
fn parts(version: &str) -> [&str; 3] {
    let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
    let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, upstream, revision]
}

/// Takes the leading digits, or the leading other characters.
fn take<'a>(text: &mut &'a str, digits: bool) -> &'a str {
    let (run, rest) = text.split_at(text.find(|c: char| c.is_ascii_digit() != digits).unwrap_or(text.len()));
    *text = rest;
    run
}

/// Not the debversion crate's, which takes a missing number for less than 0 where dpkg takes it for 0.
fn compare(mut a: &str, mut b: &str) -> Ordering {
    let weights = |run: &str| -> Vec<i32> {
        let weight = |byte: u8| match byte {
            b'~' => -1,
            _ if byte.is_ascii_alphabetic() => byte.into(),
            _ => i32::from(byte) + 256,
        };
        run.bytes().map(weight).chain([0]).collect()
    };
    let mut order = Ordering::Equal;
    while order.is_eq() && !(a.is_empty() && b.is_empty()) {
        order = weights(take(&mut a, false)).cmp(&weights(take(&mut b, false)));
        let [a, b] = [take(&mut a, true), take(&mut b, true)].map(|number| number.trim_start_matches('0'));
        order = order.then((a.len(), a).cmp(&(b.len(), b)));
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Versions in rising order; equal ones are joined by `=`.
    fn assert_rising(format: Format, text: &str) {
        let ranked = text.split(' ').enumerate().flat_map(|(rank, equal)| equal.split('=').map(move |one| (rank, one)));
        for (rank_a, a) in ranked.clone() {
            for (rank_b, b) in ranked.clone() {
                assert_eq!(format.compare(a, b), rank_a.cmp(&rank_b), "{a} and {b}");
            }
        }
    }

    #[test]
    fn versions_rise_as_for_dpkg() {
        let versions = "1.0~~ 1.0~rc1 1.0-0~1 1.0=1.00=0:1.0=1.0-0 1.0-1~bpo1 1.0-1 1.0-1+b1 1.0-2 1.0-10 1.0a0~ 1.0a=1.0a0 \
            1.0+git1 1.0-1-1 1.0.1 1.9 1.10 1.99999999999999999999999 2:0.1 10:0.1";
        assert_rising(Format::Apt, versions);
    }

    #[test]
    fn versions_rise_as_for_rpm() {
        let versions = "xyz.4-1 1.0~rc1-1 1.0-1=0:1.0-1 1.0-2.el9 1.0-10.el9 1.0^git1~pre-1 1.0^git1-1 1.0.rc1-1 1.0.1-1 \
            2_0-1=2.0-1 10.0001-1=10.1-1 2:0.1-1 10:0.1-1";
        assert_rising(Format::Rpm, versions);
    }
}
