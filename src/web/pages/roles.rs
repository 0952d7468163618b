//! The roles, and one role's versions.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use serde::Deserialize;

use super::show::{Brief, Text, Word};
use super::{App, Page, Reply, render};
use crate::lab::{Explanation, Problem};
use crate::pool::{Build, BuildStep, Census, FileDifference, PoolStatus, RoleVersion};
use crate::store::SnapshotState;

#[derive(Template)]
#[template(path = "roles.html")]
struct List {
    page: Page,
    census: Arc<Census>,
    commit: String,
    problems: Vec<Problem>,
    lab_error: Option<String>,
}

pub async fn list(State(app): State<App>, page: Page) -> Reply<Response> {
    let (lab, problems) = (app.pool.lab_status(), app.pool.roles().catalog.problems().to_vec());
    render(List { page, census: app.pool.census(), commit: lab.commit, problems, lab_error: lab.error })
}

#[derive(Deserialize)]
pub struct Chosen {
    version: Option<String>,
}

#[derive(Template)]
#[template(path = "role.html")]
struct Role {
    page: Page,
    pool: PoolStatus,
    problems: Vec<Problem>,
    versions: Vec<RoleVersion>,
    chosen: String,
    difference: Vec<FileDifference>,
    builds: Vec<(Build, Vec<BuildStep>)>,
    explanation: Option<Explanation>,
}

impl Role {
    /// On each provider, the builds that still matter, or else the last.
    fn rollout_of<'a>(&self, version: &'a RoleVersion) -> Vec<&'a Build> {
        let mut shown = Vec::<&Build>::new();
        let (retired, others): (Vec<_>, Vec<_>) =
            version.builds.iter().partition(|build| build.state == SnapshotState::Retired);
        for build in others.into_iter().chain(retired) {
            let says_it = |other: &&Build| {
                other.provider == build.provider && [other.state, SnapshotState::Retired].contains(&build.state)
            };
            if !shown.iter().any(says_it) {
                shown.push(build);
            }
        }
        shown
    }

    /// Without git's heading, unless that is all there is to say.
    fn hunks<'a>(&self, patch: &'a str) -> std::str::Lines<'a> {
        patch[patch.find("\n@@").map_or(0, |at| at + 1)..].lines()
    }

    fn kind_of(&self, line: &str) -> &'static str {
        match line.as_bytes().first() {
            Some(b'+') => "added",
            Some(b'-') => "removed",
            Some(b'@') => "hunk",
            _ => "same",
        }
    }
}

pub async fn role(
    State(app): State<App>,
    page: Page,
    Path(name): Path<String>,
    Query(wish): Query<Chosen>,
) -> Reply<Response> {
    let (census, roles) = (app.pool.census(), app.pool.roles());
    let pool = census.pools.iter().find(|pool| pool.role == name).ok_or_else(|| roles.unknown(&name))?.clone();
    let versions = app.pool.role_versions(&name).await?;
    let chosen = versions.iter().find(|version| wish.version.as_ref().is_none_or(|wanted| *wanted == version.version));
    let (mut difference, mut builds) = (Vec::new(), Vec::new());
    if let Some(chosen) = chosen {
        difference = app.pool.role_difference(&name, &chosen.version).await?;
        for build in chosen.builds.iter().take(5) {
            builds.push((build.clone(), app.pool.build_steps(build.snapshot).await?));
        }
    }
    render(Role {
        page,
        pool,
        problems: roles.catalog.role(&name).and_then(Result::err).unwrap_or_default(),
        chosen: chosen.map(|chosen| chosen.version.clone()).unwrap_or_default(),
        versions,
        difference,
        builds,
        explanation: roles.catalog.explain(&name).and_then(Result::ok),
    })
}
