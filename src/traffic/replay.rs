//! Sends each case to the target, and compares the answers with the recorded ones.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;

use super::case::{Body, Case, Request, Response, write_form};
use super::decode::{MAX_BODY, Message, is_grpc};
use super::difference::{Difference, differences, generated, varying};
use super::folder::{CaseFile, files_in};
use super::redact::REMOVED;
use super::{Protos, Redactor, Target};
use crate::results::{Outcome, Test};

/// Long enough for a clock that shows whole seconds to have moved.
const APART: Duration = Duration::from_millis(1100);
const MAX_SHOWN: usize = 30;

pub struct Replay {
    pub target: Target,
    pub protos: Protos,
    pub redactor: Redactor,
    /// For every request.
    pub headers: HeaderMap,
    /// What removed parameters and fields get, by their names.
    pub secrets: Vec<(String, String)>,
    pub timeout: Duration,
}

/// A case, and what has come of it.
struct Trial<'a> {
    file: &'a CaseFile,
    number: usize,
    case: &'a Case,
    took: Duration,
    answer: Result<Response>,
    /// The places that have turned out to vary.
    learnt: BTreeSet<String>,
}

impl Trial<'_> {
    fn differences(&self) -> Vec<Difference> {
        let mut all = self.answer.iter().flat_map(|found| differences(&self.case.response, found)).collect::<Vec<_>>();
        all.retain(|one| {
            !one.is_ignored(&self.file.ignore) && !one.varies(&self.case.varies) && !one.varies(&self.learnt)
        });
        all
    }

    fn into_test(self) -> Test {
        let lines: Vec<_> = match &self.answer {
            Ok(_) => self.differences().iter().map(ToString::to_string).collect(),
            Err(error) => vec![format!("{error:#}")],
        };
        let outcome = match (&self.answer, lines.len()) {
            (Err(_), _) => Outcome::Errored,
            (_, 0) => Outcome::Passed,
            _ => Outcome::Failed,
        };
        // Not its place in the file, which changes with the counts.
        let again = if self.number > 1 { format!(" #{}", self.number) } else { String::new() };
        let name = format!("{:.200}{again}", self.case.request.place());
        let more = lines.len().checked_sub(MAX_SHOWN + 1).map(|more| format!("and {} more", more + 1));
        Test {
            message: lines.first().cloned().unwrap_or_default(),
            details: lines.into_iter().take(MAX_SHOWN).chain(more).collect::<Vec<_>>().join("\n"),
            ..Test::new(self.file.endpoint.clone(), name, outcome, self.took)
        }
    }
}

impl Replay {
    /// A removed value that is not given gets `otherwise`.
    fn fill(&self, name: &str, value: &mut Value, otherwise: &Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.fill(name, item, otherwise)),
            Value::Object(fields) => fields.iter_mut().for_each(|(name, value)| self.fill(name, value, otherwise)),
            _ if *value == REMOVED => {
                let given = self.secrets.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
                *value = given.map_or(otherwise.clone(), |(_, secret)| secret.as_str().into());
            }
            _ => {}
        }
    }

    fn encode(&self, mut request: Request, is_refused: bool) -> Result<reqwest::RequestBuilder> {
        let (grpc, removed) =
            (request.headers.get("content-type").is_some_and(|kind| is_grpc(kind)), Value::from(REMOVED));
        request.query.iter_mut().for_each(|(name, value)| self.fill(name, value, &removed));
        let call = self.target.request(request.method.parse()?, &request.place(), grpc);
        let named =
            |(name, value): (&String, &String)| Ok((HeaderName::try_from(name)?, HeaderValue::try_from(value)?));
        let mut sent = Message { headers: request.headers.iter().map(named).collect::<Result<_>>()?, body: Vec::new() };
        // With credentials, a case of their lack could not pass.
        let given =
            self.headers.iter().filter(|(name, _)| !is_refused || !self.redactor.is_secret_header(name.as_str()));
        given.for_each(|(name, value)| _ = sent.headers.insert(name, value.clone()));
        let (charset, call) = (sent.charset(), call.headers(sent.headers));
        let bytes = match request.body {
            None if matches!(&*request.method, "POST" | "PUT" | "PATCH") => return Ok(call.header("content-length", 0)),
            None => return Ok(call),
            Some(Body::Json(mut fields)) => {
                self.fill("", &mut fields, &removed);
                charset.encode(&fields.to_string()).0.into_owned()
            }
            Some(Body::Form(mut form)) => {
                form.iter_mut().for_each(|(name, value)| self.fill(name, value, &removed));
                write_form(&form).into()
            }
            Some(Body::Text(text)) => charset.encode(&text).0.into_owned(),
            Some(Body::Protobuf { message, mut fields }) => {
                // The placeholder would not fit a field of numbers or bytes.
                self.fill("", &mut fields, &Value::Null);
                self.protos.encode(&message, &fields)?
            }
            Some(Body::Sha256(_)) => bail!("a request can't be sent from its `sha256`"),
        };
        Ok(call.body(if grpc { [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat() } else { bytes }))
    }

    async fn ask(&self, case: &Case) -> Result<Response> {
        let call = self
            .encode(case.request.clone(), case.response.status == 401)
            .context("cannot make the request")?
            .timeout(self.timeout);
        let answer = call.send().await.map_err(reqwest::Error::without_url).context("the target did not answer")?;
        let (status, mut headers) = (answer.status().as_u16(), answer.headers().clone());
        let body = Limited::new(reqwest::Body::from(answer), MAX_BODY).collect().await;
        let body = body.map_err(|error| anyhow!("cannot read its response: {error}"))?;
        headers.extend(body.trailers().cloned().unwrap_or_default());
        let mut known = [&self.headers, &headers].map(|headers| self.redactor.in_headers(headers)).concat();
        known.extend(
            self.secrets.iter().map(|(_, secret)| secret.clone()).filter(|secret| secret.len() >= super::redact::ECHO),
        );
        let message = match &case.response.body {
            Some(Body::Protobuf { message, .. }) => Some(message.clone()),
            _ => self.protos.messages_at(&case.request.path)?.map(|(_, output)| output),
        };
        let mut response = Message { headers, body: body.to_bytes().into() }.into_response(
            status,
            &self.protos,
            message.as_deref(),
        )?;
        // As the recorded one was, and so that no report shows a credential.
        self.redactor.body(&mut response.body, &mut known);
        Ok(response)
    }

    /// Asks again where a body differs; only after all cases, so that it changes no first answer.
    async fn learn(&self, trials: &mut [Trial<'_>]) {
        let differs = |trial: &&mut Trial<'_>| {
            trial.answer.as_ref().is_ok_and(|first| first.status == trial.case.response.status)
                && !trial.differences().is_empty()
        };
        let only_reads = |trial: &&mut Trial<'_>| matches!(&*trial.case.request.method, "GET" | "HEAD");
        let (reading, writing): (Vec<_>, Vec<_>) = trials.iter_mut().filter(differs).partition(only_reads);
        // Two fresh answers with no write between them, or what later cases have changed would seem to vary.
        let mut earlier = Vec::new();
        for trial in &reading {
            earlier.push(self.ask(trial.case).await);
        }
        if !reading.is_empty() || !writing.is_empty() {
            tokio::time::sleep(APART).await;
        }
        for (trial, earlier) in reading.into_iter().zip(earlier) {
            if let (Ok(earlier), Ok(later)) = (earlier, self.ask(trial.case).await) {
                trial.learnt = varying(&earlier, &later);
            }
        }
        for trial in writing {
            trial.learnt = match (&trial.answer, self.ask(trial.case).await) {
                (Ok(first), Ok(second)) if first.status == second.status && first.grpc_status == second.grpc_status => {
                    varying(first, &second)
                }
                // It refuses to do the same twice.
                (Ok(first), _) => generated(&trial.case.response, first),
                (Err(_), _) => BTreeSet::new(),
            };
        }
    }

    /// One test for each case, and each endpoint's places that turned out to vary.
    pub async fn run(&self, folder: &Path) -> Result<(Vec<Test>, BTreeSet<String>)> {
        let files = files_in(folder)?.iter().map(|path| CaseFile::read(path)).collect::<Result<Vec<_>>>()?;
        let mut cases: Vec<_> = files.iter().flat_map(|file| file.cases.iter().map(move |case| (file, case))).collect();
        ensure!(
            !cases.is_empty(),
            "{} has no cases; `benchyard traffic record` or `import` makes them",
            folder.display()
        );
        cases.sort_by_key(|(_, case)| case.first_seen);
        let (mut trials, mut numbers) = (Vec::new(), std::collections::HashMap::<_, usize>::new());
        for (file, case) in cases {
            let (asked_at, number) =
                (Instant::now(), numbers.entry((&file.endpoint, case.request.place())).or_default());
            let answer = self.ask(case).await;
            *number += 1;
            trials.push(Trial {
                file,
                number: *number,
                case,
                took: asked_at.elapsed(),
                answer,
                learnt: BTreeSet::new(),
            });
        }
        self.learn(&mut trials).await;
        let named = |trial: &Trial<'_>| {
            Vec::from_iter(trial.learnt.iter().map(|place| format!("{} {place}", trial.file.endpoint)))
        };
        let varied = trials.iter().flat_map(named).collect();
        let mut tests: Vec<_> = trials.into_iter().map(Trial::into_test).collect();
        tests.sort_by(|one, other| one.suite.cmp(&other.suite));
        Ok((tests, varied))
    }
}
