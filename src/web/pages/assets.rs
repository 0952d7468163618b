//! The pages' styles and scripts, from inside the program.

use std::sync::LazyLock;

use axum::extract::Path;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use include_dir::{Dir, include_dir};
use sha2::{Digest, Sha256};

use super::Reply;
use crate::pool::Refusal;

static ASSETS: Dir = include_dir!("$CARGO_MANIFEST_DIR/static");

/// Is part of their addresses, so browsers may keep them for good.
pub static VERSION: LazyLock<String> = LazyLock::new(|| {
    let files = ASSETS.files().chain(ASSETS.dirs().flat_map(Dir::files));
    hex::encode(&files.fold(Sha256::new(), |hash, file| hash.chain_update(file.contents())).finalize()[..6])
});

pub async fn asset(Path((_, path)): Path<(String, String)>) -> Reply<Response> {
    let file = ASSETS.get_file(&path).ok_or_else(|| Refusal::NotFound(format!("the pages have no file {path}")))?;
    let kind = match path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => crate::web::TEXT,
    };
    let headers = [(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "public, max-age=31536000, immutable")];
    Ok((headers, file.contents()).into_response())
}
