//! Roles as the lab defines them, and their versions.

use axum::extract::{Path, State};
use utoipa_axum::routes;

use super::Need::Viewer;
use super::{App, Json, Reply, Routes};
use crate::ids::SnapshotId;
use crate::lab::Explanation;
use crate::pool::{BuildStep, FileDifference, Refusal, RoleVersion};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(explain_role))
        .api(Viewer, routes!(role_versions))
        .api(Viewer, routes!(role_difference))
        .api(Viewer, routes!(build_steps))
}

/// A role's recipes in the order in which they run, and its attributes with where each was set
#[utoipa::path(get, path = "/roles/{role}", params(("role" = String, Path)), responses((status = OK, body = Explanation)))]
async fn explain_role(State(app): State<App>, Path(role): Path<String>) -> Reply<Json<Explanation>> {
    Ok(Json(app.pool.explain(&role).await?))
}

/// A role's last 30 versions, newest first, with their commits and builds
#[utoipa::path(get, path = "/roles/{role}/versions", params(("role" = String, Path)), responses((status = OK, body = Vec<RoleVersion>)))]
async fn role_versions(State(app): State<App>, Path(role): Path<String>) -> Reply<Json<Vec<RoleVersion>>> {
    Ok(Json(app.pool.role_versions(&role).await?))
}

/// What changed in the role's files since the version before
#[utoipa::path(get, path = "/roles/{role}/versions/{version}/difference", params(("role" = String, Path), ("version" = String, Path)), responses((status = OK, body = Vec<FileDifference>)))]
async fn role_difference(
    State(app): State<App>,
    Path((role, version)): Path<(String, String)>,
) -> Reply<Json<Vec<FileDifference>>> {
    Ok(Json(app.pool.role_difference(&role, &version).await?))
}

/// A build's steps so far, each with its time and the end of its output
#[utoipa::path(get, path = "/roles/{role}/versions/{version}/builds/{snapshot}", params(("role" = String, Path), ("version" = String, Path), ("snapshot" = String, Path)), responses((status = OK, body = Vec<BuildStep>)))]
async fn build_steps(
    State(app): State<App>,
    Path((role, version, snapshot)): Path<(String, String, SnapshotId)>,
) -> Reply<Json<Vec<BuildStep>>> {
    let builds = app.pool.store.builds_of(&role).await?;
    if !builds.iter().any(|build| build.id == snapshot && build.version == version) {
        Err(Refusal::NotFound(format!(
            "version {version} of role {role} has no build {snapshot}; the role's versions list them"
        )))?;
    }
    Ok(Json(app.pool.build_steps(snapshot).await?))
}
