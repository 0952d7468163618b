//! `traffic`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result};
use axum::http::{HeaderName, HeaderValue};
use reqwest::Url;
use tokio::net::TcpListener;

use super::client::Client;
use super::screen::{print, print_json, say};
use super::{forward, interruption, variable};
use crate::job::{ERRORED, junit_document};
use crate::results::Counts;
use crate::traffic::{MessageTypes, Protos, Recording, Redactor, Replay, Target, Totals, record};
use crate::units::Span;
use crate::web::leases::LeaseView;

#[derive(clap::Subcommand)]
pub enum Traffic {
    /// Proxy a service, and keep the exchanges that differ as cases; Ctrl-C ends it
    Record {
        #[command(flatten)]
        service: Service,
        /// Where clients reach the proxy; port 0 takes any that is free
        #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8080")]
        listen: SocketAddr,
        #[command(flatten)]
        output: Output,
    },
    /// Make cases from HTTP archives and GoReplay's files
    Import {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Take only the requests to this host
        #[arg(long, value_name = "NAME")]
        host: Vec<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Send the cases to a service, and compare its answers
    #[command(after_help = "A case whose answer differs is sent again, to learn what varies by itself.\n\
        Exits with 0 if all cases pass, 1 if any differs, and otherwise with 125.")]
    Replay {
        dir: PathBuf,
        #[command(flatten)]
        service: Service,
        /// Write the results to this file
        #[arg(long, value_name = "FILE")]
        junit: Option<PathBuf>,
        /// Add this to every request
        #[arg(long, value_name = "NAME: VALUE", value_parser = header)]
        header: Vec<(HeaderName, HeaderValue)>,
        /// The value of the removed parameters and fields of this name; NAME alone takes this variable's
        #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
        secret: Vec<(String, String)>,
        /// For each answer
        #[arg(long, value_name = "TIME", default_value = "30s")]
        timeout: Span,
        #[command(flatten)]
        reading: Reading,
    },
}

#[derive(clap::Args)]
pub struct Service {
    /// The service, such as http://localhost:8000
    #[arg(long, value_name = "URL", value_parser = target)]
    target: Url,
    /// Reach the target's port on this leased bench
    #[arg(long)]
    bench: Option<String>,
    /// Also trust the certificates in this file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Output {
    /// The folder of cases, to which these are added
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Also replace the files that were edited by hand
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    reading: Reading,
}

#[derive(clap::Args)]
pub struct Reading {
    /// Read protobuf and gRPC by this .proto file
    #[arg(long, value_name = "FILE")]
    proto: Vec<PathBuf>,
    /// Look for its imports here too
    #[arg(long, value_name = "DIR", requires = "proto")]
    proto_path: Vec<PathBuf>,
    /// The protobuf types at a path that is not gRPC's
    #[arg(long, value_name = "PATH=REQUEST,RESPONSE", requires = "proto")]
    message: Vec<MessageTypes>,
    #[command(flatten)]
    redactor: Redactor,
}

fn target(text: &str) -> Result<Url, &'static str> {
    text.parse().map_err(|_| "write it like http://localhost:8000")
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let read = |(name, value): (&str, &str)| name.trim().parse().ok().zip(value.trim().parse().ok());
    text.split_once(':').and_then(read).ok_or("write it like `Accept: text/plain`")
}

impl Service {
    async fn reach(self) -> Result<Target> {
        let Some(bench) = self.bench else { return Target::new(self.target, self.ca.as_deref(), None) };
        let (client, listener) = (Client::new()?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?);
        client.get::<LeaseView>(&["leases", &bench]).await?;
        let (tunnel, port) = (listener.local_addr()?, self.target.port_or_known_default().unwrap_or_default());
        tokio::spawn(forward::accept(client, bench, listener, port));
        Target::new(self.target, self.ca.as_deref(), Some(tunnel))
    }
}

impl Reading {
    fn protos(&self) -> Result<Protos> {
        Protos::compile(&self.proto, &self.proto_path, self.message.clone())
    }
}

impl Output {
    fn open(self, hosts: Vec<String>) -> Result<Recording> {
        Recording::open(&self.out, self.overwrite, hosts, self.reading.protos()?, self.reading.redactor, say)
    }
}

fn conclude(totals: &Totals, json: bool) -> Result<u8> {
    let Totals { exchanges, skipped, of_other_hosts, hosts, endpoints, cases, edited } = totals;
    skipped.iter().for_each(|(why, count)| say(format_args!("{count} skipped in all: {why}")));
    if hosts.len() > 1 && *of_other_hosts == 0 || *of_other_hosts > 0 && *cases == 0 {
        say(format_args!(
            "`--host` picks among the hosts that the requests went to: {}",
            Vec::from_iter(hosts.clone()).join(", ")
        ));
    }
    for file in edited.iter().map(|file| file.display()) {
        say(format_args!("{file} was edited, and stays; see {file}.new, or add `--overwrite`"));
    }
    let skipped: u64 = skipped.values().sum();
    let elsewhere = if *of_other_hosts > 0 { format!(", {of_other_hosts} of other hosts") } else { String::new() };
    match json {
        true => print_json(totals),
        false => print(format_args!(
            "{exchanges} exchanges, {skipped} skipped{elsewhere}: {cases} cases of {endpoints} endpoints"
        )),
    }?;
    Ok((*exchanges == skipped + of_other_hosts).into())
}

impl Traffic {
    pub async fn execute(self, json: bool) -> Result<u8> {
        match self {
            Traffic::Record { service, listen, output } => {
                let (stop, target, recording) = (interruption()?, service.reach().await?, output.open(Vec::new())?);
                let listener = TcpListener::bind(listen).await;
                let listener =
                    listener.with_context(|| format!("cannot listen on {listen}; name another with `--listen`"))?;
                say(format_args!("recording at http://{}", listener.local_addr()?));
                conclude(&record(listener, target, recording, stop).await?, json)
            }
            Traffic::Import { files, host, output } => {
                let mut recording = output.open(host)?;
                recording.import(&files)?;
                conclude(&recording.save()?, json)
            }
            Traffic::Replay { dir, service, junit, header, secret, timeout, reading } => {
                let (target, protos, headers) =
                    (service.reach().await?, reading.protos()?, header.into_iter().collect());
                let replay =
                    Replay { target, protos, redactor: reading.redactor, headers, secrets: secret, timeout: timeout.0 };
                let (tests, varied) = replay.run(&dir).await?;
                varied.iter().for_each(|place| say(format_args!("varies by itself: {place}")));
                let (counts, failures) = (Counts::of(&tests), tests.iter().filter(|test| test.is_failure()));
                let told = failures
                    .map(|test| format!("{}: {}\n  {}\n", test.suite, test.name, test.details.replace('\n', "\n  ")));
                let told = format!("{}{counts}", told.collect::<String>());
                if let Some(file) = junit {
                    let xml = junit_document("traffic", &tests.into_iter().map(Into::into).collect::<Vec<_>>(), None)?;
                    let written =
                        file.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&file, xml));
                    written.with_context(|| format!("cannot write {}", file.display()))?;
                }
                if json { print_json(&counts) } else { print(told) }?;
                Ok(if counts.failed > 0 { 1 } else { ERRORED * u8::from(counts.errored > 0) })
            }
        }
    }
}
