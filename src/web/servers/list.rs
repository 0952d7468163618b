//! What people and load balancers see of the servers.

use axum::extract::State;
use axum::routing::get;
use serde::{Deserialize, Serialize};
use utoipa_axum::routes;

use crate::store::Server;
use crate::web::{App, Json, Need, Reply, Routes};

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct ServerView {
    pub host: String,
    /// Where the other servers reach it.
    pub url: String,
    pub leads: bool,
    /// The local providers that it reaches.
    pub providers: Vec<String>,
    pub version: String,
}

pub(in crate::web) fn routes(all: Routes) -> Routes {
    all.api(Need::Viewer, routes!(list_servers)).open("/readyz", get(ready))
}

/// The servers that share the database; none with SQLite
#[utoipa::path(get, path = "/servers", responses((status = OK, body = Vec<ServerView>)))]
async fn list_servers(State(app): State<App>) -> Json<Vec<ServerView>> {
    let Some(roll) = app.peers.map(|peers| peers.roll()) else { return Json(Vec::new()) };
    let view = |Server { id, host, url, providers, version, .. }| ServerView {
        host,
        url,
        leads: Some(id) == roll.lead.server,
        providers,
        version,
    };
    Json(roll.servers.iter().cloned().map(view).collect())
}

/// For SQLite. Several servers each answer for themselves, before these routes.
async fn ready(State(app): State<App>) -> Reply<&'static str> {
    app.pool.store.draining().await?;
    Ok("ok\n")
}
