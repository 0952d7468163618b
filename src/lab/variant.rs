//! A role as a lease may ask for it: on another image, or from another commit.

use std::fmt;

const UNMERGED: &str = "+unmerged";

/// Written `ROLE[@IMAGE][~COMMIT[+unmerged]]`, which is the name of its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant<'a> {
    pub role: &'a str,
    pub image: Option<&'a str>,
    pub commit: Option<&'a str>,
    /// Nobody has vouched for the commit, so it gets no secrets.
    pub unmerged: bool,
}

impl<'a> Variant<'a> {
    pub fn of(name: &'a str) -> Variant<'a> {
        let split = |text: &'a str, mark| text.split_once(mark).map_or((text, None), |(head, tail)| (head, Some(tail)));
        let (rest, commit) = split(name.strip_suffix(UNMERGED).unwrap_or(name), '~');
        let (role, image) = split(rest, '@');
        Variant { role, image, commit, unmerged: name.ends_with(UNMERGED) }
    }

    /// Whether it is just the lab's role.
    pub fn is_plain(self) -> bool {
        self.image.is_none() && self.commit.is_none() && !self.unmerged
    }
}

impl fmt::Display for Variant<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.role)?;
        self.image.map_or(Ok(()), |image| write!(f, "@{image}"))?;
        self.commit.map_or(Ok(()), |commit| write!(f, "~{commit:.12}"))?;
        f.write_str(if self.unmerged { UNMERGED } else { "" })
    }
}
