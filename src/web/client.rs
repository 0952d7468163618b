//! The client-only program, for runners that have none yet.

use anyhow::ensure;
use axum::response::Response;
use utoipa_axum::routes;

use super::Need::Viewer;
use super::{BYTES, Reply, Routes, download_file};
use crate::pool::Refusal;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(client))
}

/// The command line, in a build that needs no libvirt
#[utoipa::path(get, path = "/client", responses((status = OK, content_type = BYTES)))]
async fn client() -> Reply<Response> {
    download_file(BYTES, &beside_the_server()?).await
}

fn beside_the_server() -> anyhow::Result<std::path::PathBuf> {
    let path = std::env::current_exe()?.with_file_name("benchyard-client");
    let missing = "this server offers no client; put `benchyard-client`, which is built with it, beside its program";
    ensure!(path.is_file(), Refusal::NotFound(missing.into()));
    Ok(path)
}
