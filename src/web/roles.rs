//! Roles as the lab defines them.

use axum::Json;
use axum::extract::{Path, State};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{App, Reply};
use crate::lab::Explanation;

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new().routes(routes!(explain_role))
}

/// A role's recipes in the order in which they run, and its attributes with where each was set
#[utoipa::path(get, path = "/roles/{role}", params(("role" = String, Path)), responses((status = OK, body = Explanation)))]
async fn explain_role(State(app): State<App>, Path(role): Path<String>) -> Reply<Json<Explanation>> {
    Ok(Json(app.pool.explain(&role).await?))
}
