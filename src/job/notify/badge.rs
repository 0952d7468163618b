//! A job's state as a small picture.

use std::collections::HashMap;

use anyhow::Result;
use quick_xml::escape::escape;

use crate::job::Runs;
use crate::lab::cell_label;
use crate::store::RunState;

fn svg(label: &str, word: &str, colour: &str) -> String {
    // `textLength` fits the words to this guess at their width, in whatever font there is.
    let [label_width, word_width] = [label, word].map(|text| text.chars().count() * 13 / 2);
    let (left, right, label) = (label_width + 12, word_width + 12, escape(label));
    let (width, word_at) = (left + right, left + 6);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="20" role="img" aria-label="{label}: {word}">
<title>{label}: {word}</title>
<clipPath id="round"><rect width="{width}" height="20" rx="3"/></clipPath>
<g clip-path="url(#round)"><rect width="{left}" height="20" fill="#555"/><rect x="{left}" width="{right}" height="20" fill="{colour}"/></g>
<g fill="#fff" font-family="Verdana,DejaVu Sans,sans-serif" font-size="11">
<text x="6" y="14" textLength="{label_width}">{label}</text><text x="{word_at}" y="14" textLength="{word_width}">{word}</text>
</g>
</svg>
"##
    )
}

impl Runs {
    /// The worst of the latest verdicts of the job's present cells.
    pub async fn badge(&self, name: &str, branch: Option<&str>) -> Result<String> {
        let (job, store) = (self.job(name)?, &self.pool.store);
        let refs = store.judged_refs(name).await?;
        let judged = |branch: &str| refs.iter().find(|known| known.strip_prefix("refs/heads/") == Some(branch));
        let git_ref = match branch {
            Some(branch) => judged(branch),
            None => ["main", "master"].into_iter().find_map(judged).or(refs.first()),
        };
        let latest: HashMap<_, _> = match git_ref {
            Some(git_ref) => store.standings(name, git_ref).await?.into_iter().collect(),
            None => HashMap::new(),
        };
        let states: Vec<_> = job.cells().iter().map(|cell| latest.get(&cell_label(cell)).copied()).collect();
        let (word, colour) = match () {
            () if states.contains(&Some(RunState::Failed)) => ("failing", "#c62828"),
            () if states.contains(&Some(RunState::Errored)) => ("errored", "#b45309"),
            () if states.contains(&None) => ("unknown", "#757575"),
            () => ("passing", "#2e7d32"),
        };
        Ok(svg(name, word, colour))
    }
}
