//! The client-only program, for runners that have none yet.

use axum::response::Response;
use utoipa_axum::routes;

use super::Need::Viewer;
use super::{BYTES, Reply, Routes, download_file};

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Viewer, routes!(client))
}

/// The command line, in a build that needs no libvirt
#[utoipa::path(get, path = "/client", responses((status = OK, content_type = BYTES)))]
async fn client() -> Reply<Response> {
    download_file(BYTES, &crate::job::client_program()?).await
}
