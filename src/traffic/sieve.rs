//! Keeps the cases that differ, and counts the others as repeats of the nearest.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, ensure};

use super::case::{Case, tree};
use super::distance::{distance, places, shape};
use super::endpoint::Templates;

const MAX_ENDPOINTS: usize = 2000;
const MAX_SHAPES: usize = 200;
/// Of the cases that an endpoint keeps for a place deeper down that it had not seen.
const MAX_NOVEL: usize = 50;
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Endpoint {
    by_shape: HashMap<String, Vec<Case>>,
    cases: usize,
    places: HashSet<String>,
    novel: usize,
}

/// How far a case must be from all of its shape. From the tenth on, none is far enough.
fn threshold(cases: usize) -> f64 {
    0.1 * (cases + 1) as f64
}

#[derive(Default)]
pub struct Sieve {
    /// By method and template.
    endpoints: BTreeMap<String, Endpoint>,
    pub templates: Templates,
    bytes: usize,
}

impl Sieve {
    pub fn add(&mut self, case: Case) -> Result<()> {
        self.put(case, false)
    }

    /// One that was kept before stays, whatever has come since.
    pub fn restore(&mut self, case: Case) -> Result<()> {
        self.put(case, true)
    }

    fn put(&mut self, case: Case, stays: bool) -> Result<()> {
        let Some(template) = self.templates.of(&case.request.path) else {
            let former = std::mem::take(&mut self.endpoints);
            self.bytes = 0;
            // Those of an endpoint that is now part of another are sieved again.
            for (name, endpoint) in former {
                for kept in endpoint.into_sorted() {
                    let template = self.templates.of(&kept.request.path);
                    let stays = template.is_some_and(|template| name == format!("{} {template}", kept.request.method));
                    self.put(kept, stays)?;
                }
            }
            return self.put(case, stays);
        };
        let name = format!("{} {template}", case.request.method);
        let has_room = self.endpoints.len() < MAX_ENDPOINTS || self.endpoints.contains_key(&name);
        ensure!(has_room, "there are {MAX_ENDPOINTS} endpoints already; narrow the traffic with `--host`");
        let (endpoint, shape, mut new_places) = (self.endpoints.entry(name).or_default(), shape(&case), HashSet::new());
        places(&tree(&case.response.body), &mut case.response.status.to_string(), &mut |place| {
            if endpoint.novel < MAX_NOVEL && !endpoint.places.contains(place) {
                new_places.insert(place.to_owned());
            }
        });
        let alike = endpoint.by_shape.get_mut(&shape).map_or(&mut [][..], Vec::as_mut_slice);
        let is_new_shape = alike.is_empty();
        if let Some((apart, kept)) = nearest(alike, &case).filter(|_| !stays && new_places.is_empty())
            && apart <= threshold(endpoint.cases)
        {
            kept.count = kept.count.saturating_add(case.count);
            return Ok(());
        }
        ensure!(!is_new_shape || endpoint.by_shape.len() < MAX_SHAPES, "its endpoint has {MAX_SHAPES} shapes already");
        let size = serde_json::to_vec(&case)?.len();
        ensure!(stays || self.bytes + size <= MAX_BYTES, "the cases take 64MiB already");
        self.bytes += size;
        endpoint.novel += usize::from(!is_new_shape && !new_places.is_empty());
        endpoint.places.extend(new_places);
        endpoint.cases += 1;
        endpoint.by_shape.entry(shape).or_default().push(case);
        Ok(())
    }

    /// Each endpoint's cases, the most repeated first.
    pub fn cases(&self) -> impl Iterator<Item = (&String, Vec<Case>)> {
        self.endpoints
            .iter()
            .map(|(name, endpoint)| (name, sorted(endpoint.by_shape.values().flatten().cloned().collect())))
    }
}

fn nearest<'a>(alike: &'a mut [Case], case: &Case) -> Option<(f64, &'a mut Case)> {
    alike.iter_mut().map(|kept| (distance(kept, case), kept)).min_by(|one, other| one.0.total_cmp(&other.0))
}

/// The same cases always give the same file.
fn sorted(mut cases: Vec<Case>) -> Vec<Case> {
    cases.sort_by_cached_key(|case| (std::cmp::Reverse(case.count), case.first_seen, shape(case)));
    cases
}

impl Endpoint {
    fn into_sorted(self) -> Vec<Case> {
        sorted(self.by_shape.into_values().flatten().collect())
    }
}
