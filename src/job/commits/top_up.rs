//! Fetches a small push with one request, on the connection that listed the refs.
//!
//! libgit2 would connect, sign in and list them again, and then stall for 40 ms, because it leaves
//! Nagle's algorithm on. It still does all that this can't.

use anyhow::{Context, Result, ensure};
use git2::Oid;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;

use super::changes::TAGS;
use super::copy::RepoCopy;
use super::http::{self, Clients};
use crate::lab::Ref;

const MAX_PACK: usize = 16 << 20;
/// There is no second round in which to name older commits.
const OFFERED: usize = 100;

pub async fn top_up(clients: &Clients, copy: &RepoCopy, refs: Vec<Ref>) -> Result<()> {
    ensure!(copy.address.is_http(), "it is not reached over HTTP");
    // A listing has a tag's commit, and the host gives only the tag itself.
    ensure!(refs.iter().all(|(name, _)| !name.starts_with(TAGS)), "a tag is wanted");
    let tips: Vec<_> = refs.iter().map(|(_, id)| *id).collect();
    let (missing, here) = copy.blocking(move |copy| Ok((copy.missing(tips)?, copy.newest(OFFERED)?))).await?;
    ensure!(!here.is_empty(), "this is the first fetch");
    let mut pack = Vec::new();
    if !missing.is_empty() {
        let call = clients.git(copy.remote(), Method::POST, "git-upload-pack")?;
        let call = call.header(CONTENT_TYPE, "application/x-git-upload-pack-request").body(wish(&missing, &here));
        let answer = call.send().await.and_then(|answer| answer.error_for_status());
        pack = crate::bounded::answer(answer.map_err(reqwest::Error::without_url)?, MAX_PACK).await?;
        let mut rest = &pack[..];
        while !rest.starts_with(b"PACK") {
            http::packet(&mut rest).context("the host sent no pack")?;
        }
        pack = rest.to_vec();
    }
    copy.blocking(move |copy| copy.add(&pack, &refs)).await
}

fn wish(missing: &[Oid], here: &[Oid]) -> String {
    let line = |text: String| format!("{:04x}{text}\n", text.len() + 5);
    let abilities = std::iter::once(" ofs-delta thin-pack no-progress").chain(std::iter::repeat(""));
    let wants: String = missing.iter().zip(abilities).map(|(id, more)| line(format!("want {id}{more}"))).collect();
    let haves: String = here.iter().map(|id| line(format!("have {id}"))).collect();
    format!("{wants}0000{haves}{}", line("done".into()))
}
