//! Which repository a job means, and for which architecture.

use std::fmt;

use super::listed::Package;
use crate::lab::{PackageRepository, PackageWatch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Apt,
    Rpm,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub url: String,
    pub layout: Layout,
    pub arch: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// `folder` holds `Release`, and is empty or ends in a slash. A flat repository has no component.
    Apt {
        folder: String,
        component: Option<String>,
    },
    Rpm,
}

impl Source {
    pub fn of(watch: &PackageWatch) -> Source {
        let (url, layout) = match &watch.repository {
            PackageRepository::Apt { url, suite, component } => {
                (url, Layout::Apt { folder: format!("dists/{suite}/"), component: Some(component.clone()) })
            }
            PackageRepository::Flat { url, folder } => {
                let folder = folder.trim_start_matches("./").trim_start_matches('/').into();
                (url, Layout::Apt { folder, component: None })
            }
            PackageRepository::Rpm { url } => (url, Layout::Rpm),
        };
        // Benches have the server's architecture, as their agent does.
        let native = match (&layout, std::env::consts::ARCH) {
            (Layout::Apt { .. }, "x86_64") => "amd64",
            (Layout::Apt { .. }, "aarch64") => "arm64",
            (_, same) => same,
        };
        Source { url: url.clone(), arch: watch.arch.clone().unwrap_or(native.into()), layout }
    }

    pub fn format(&self) -> Format {
        match self.layout {
            Layout::Apt { .. } => Format::Apt,
            Layout::Rpm => Format::Rpm,
        }
    }

    /// Its own, and the word for packages that suit any.
    pub fn architectures(&self) -> [&str; 2] {
        [&self.arch, if self.format() == Format::Apt { "all" } else { "noarch" }]
    }

    /// A package's versions for this architecture, the oldest first.
    pub fn versions<'a>(&self, packages: &'a [Package], name: &str) -> Vec<&'a Package> {
        let fits = |package: &&Package| package.name == name && self.architectures().contains(&&*package.arch);
        let mut versions: Vec<_> = packages.iter().filter(fits).collect();
        versions.sort_by(|a, b| self.format().compare(&a.version, &b.version));
        versions.dedup_by_key(|package| &package.version);
        versions
    }

    pub fn version<'a>(&self, packages: &'a [Package], name: &str, version: &str) -> Option<&'a Package> {
        self.versions(packages, name)
            .into_iter()
            .find(|package| self.format().compare(&package.version, version).is_eq())
    }
}

/// A URL that also tells suites and components apart.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.layout {
            Layout::Apt { folder, component } => {
                write!(f, "{}/{folder}{}", self.url, component.as_deref().unwrap_or_default())
            }
            Layout::Rpm => f.write_str(&self.url),
        }
    }
}
