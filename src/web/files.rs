//! Files to and from a leased bench.

use axum::body::Body;
use axum::extract::Query;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Need::Tester;
use super::benches::OnBench;
use super::{BYTES, Error, Noted, Reply, Routes, download, reader, save_as};
use crate::job::WORK;
use crate::moment::Moment;
use crate::pool::Refusal;

const TAR: &str = "application/x-tar";
const BLOCK: u64 = 512;

pub(super) fn routes(all: Routes) -> Routes {
    all.api(Tester, routes!(copy_out))
        .api(Tester, routes!(copy_in))
        .api(Tester, routes!(get_file))
        .api(Tester, routes!(put_file))
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Place {
    /// Absolute, or relative to `/work`.
    pub path: String,
    /// For an upload of one file or tree of this name, which goes where `cp -r` would put it.
    pub single: Option<String>,
}

pub(super) fn absolute(path: &str) -> String {
    if path.starts_with('/') { path.into() } else { format!("{WORK}/{path}") }
}

/// A file or a tree, as a tar archive
#[utoipa::path(get, path = "/benches/{bench}/files", params(("bench" = String, Path), Place), responses((status = OK, content_type = TAR)))]
async fn copy_out(OnBench(guest): OnBench, note: Noted, Query(place): Query<Place>) -> Reply<Response> {
    let path = absolute(&place.path);
    note.add(&path);
    let archive = download(TAR, Body::from_stream(guest.pack(&path).await?));
    Ok(save_as(&format!("{}.tar", path.trim_end_matches(['/', '.'])), archive))
}

/// Unpack a tar archive
#[utoipa::path(put, path = "/benches/{bench}/files", params(("bench" = String, Path), Place), request_body(content_type = TAR), responses((status = NO_CONTENT)))]
async fn copy_in(OnBench(guest): OnBench, note: Noted, Query(place): Query<Place>, archive: Body) -> Reply<StatusCode> {
    note.add(&place.path);
    // A new bench has none yet, and it would be taken for the name of the copy.
    if absolute(&place.path).split('/').nth(1) == WORK.strip_prefix('/') {
        guest.put_directory(WORK, Default::default()).await?;
    }
    guest.unpack(&absolute(&place.path), place.single, reader(archive)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OneFile {
    /// Absolute, or relative to `/work`.
    path: String,
}

/// One file, as it is
#[utoipa::path(get, path = "/benches/{bench}/file", params(("bench" = String, Path), OneFile), responses((status = OK, content_type = BYTES)))]
async fn get_file(OnBench(guest): OnBench, note: Noted, Query(file): Query<OneFile>) -> Reply<Response> {
    let path = absolute(&file.path);
    note.add(&path);
    if guest.exists(&format!("{path}/.")).await? {
        Err(Refusal::Field("path", format!("{path} is a folder; download it as an archive")))?;
    }
    let pieces = guest.read(&path).await?;
    Ok(save_as(&path, download(BYTES, Body::from_stream(pieces))))
}

/// Write one file; it appears only once all of it has arrived
#[utoipa::path(put, path = "/benches/{bench}/file", params(("bench" = String, Path), OneFile), request_body(content_type = BYTES), responses((status = NO_CONTENT)))]
async fn put_file(
    OnBench(guest): OnBench,
    note: Noted,
    Query(file): Query<OneFile>,
    headers: HeaderMap,
    content: Body,
) -> Reply<StatusCode> {
    let path = absolute(&file.path);
    note.add(&path);
    let size = headers.get(header::CONTENT_LENGTH).and_then(|size| size.to_str().ok()?.parse::<u64>().ok());
    let size =
        size.ok_or_else(|| Error::new(StatusCode::LENGTH_REQUIRED, "send the file's size as `Content-Length`"))?;
    let name = path.rsplit('/').next().filter(|name| !["", ".", ".."].contains(name));
    let name = name.ok_or_else(|| Refusal::Field("path", format!("{path} names no file")))?;

    // As an archive of one entry, which the agent streams and puts in place whole.
    let (mut entry, mut head) = (tar::Header::new_gnu(), tar::Builder::new(Vec::new()));
    entry.set_size(size);
    entry.set_mode(0o644);
    entry.set_mtime(Moment::now().since(Moment::default()).as_secs());
    head.append_data(&mut entry, name, std::io::empty()).map_err(|error| Refusal::Field("path", error.to_string()))?;
    let (head, end) = (head.get_ref().clone(), tokio::io::repeat(0).take(size.wrapping_neg() % BLOCK + 2 * BLOCK));
    guest.unpack(&path, Some(name.into()), AsyncReadExt::chain(&head[..], reader(content)).chain(end)).await?;
    Ok(StatusCode::NO_CONTENT)
}
