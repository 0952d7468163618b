//! The agent's other modes, run in a pod through the API server.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use benchyard_agent::frame::{self, CHUNK};
use benchyard_agent::protocol::IN_CONTAINER;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{AttachParams, AttachedProcess};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use super::client::plainly;
use super::objects::CONTAINER;
use crate::guest::Channel;
use crate::progress::Tail;

async fn agent(pods: &Api<Pod>, pod: &str, mode: &str, stderr: bool) -> Result<AttachedProcess> {
    let pipes = AttachParams::default().container(CONTAINER).stdin(true).stdout(!stderr).stderr(stderr);
    let pipes = pipes.max_stdin_buf_size(4 * CHUNK).max_stdout_buf_size(4 * CHUNK).max_stderr_buf_size(CHUNK);
    pods.exec(pod, [IN_CONTAINER, mode], &pipes).await.map_err(plainly).context("cannot run the agent in the pod")
}

pub async fn relay(pods: &Api<Pod>, pod: &str) -> Result<Channel> {
    let mut process = agent(pods, pod, "relay", false).await?;
    let (mut input, mut output) = process.stdin().zip(process.stdout()).context("no pipes")?;
    // Through pipes of our own, because kube's don't end when the connection breaks.
    let ((to, mut sent), (from, mut received)) = (tokio::io::duplex(4 * CHUNK), tokio::io::duplex(4 * CHUNK));
    tokio::spawn(async move {
        tokio::select! {
            _ = tokio::io::copy(&mut sent, &mut input) => {}
            _ = tokio::io::copy(&mut output, &mut received) => {}
            _ = process.join() => {}
        }
    });
    Ok(Channel { from: Box::new(from), to: Box::new(to) })
}

/// Makes the archive the pod's root file system.
pub async fn replace_root(pods: &Api<Pod>, pod: &str, archive: PathBuf) -> Result<()> {
    let mut process = agent(pods, pod, "replace-root", true).await?;
    let (mut input, errors) = process.stdin().zip(process.stderr()).context("no pipes")?;
    let status = process.take_status().context("no status")?;
    let content = frame::produced_by(move |to| {
        let (mut plain, _) = niffler::from_path(&archive).map_err(std::io::Error::other)?;
        std::io::copy(&mut plain, to).map(drop)
    });
    let send = async {
        tokio::io::copy_buf(&mut StreamReader::new(Box::pin(content)), &mut input).await?;
        std::future::pending().await
    };
    let status = tokio::select! {
        status = status => status.context("the connection to the pod was lost")?,
        failed = send => return Result::<()>::context(failed, "cannot read the image; `benchyard rebuild` makes it anew"),
    };
    let mut said = Vec::new();
    errors.take(CHUNK as u64).read_to_end(&mut said).await?;
    ensure!(status.status.as_deref() == Some("Success"), "cannot unpack the image in the pod{}", Tail::of(&said));
    Ok(())
}
