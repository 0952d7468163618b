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
use super::difference::{Difference, differences, varying};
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
    asked_at: Instant,
    took: Duration,
    answer: Result<Response>,
}

impl Trial<'_> {
    fn differences(&self, learnt: &BTreeSet<String>) -> Vec<Difference> {
        let mut all = self.answer.iter().flat_map(|found| differences(&self.case.response, found)).collect::<Vec<_>>();
        all.retain(|one| !one.is_ignored(&self.file.ignore) && !one.varies(&self.case.varies) && !one.varies(learnt));
        all
    }

    fn into_test(self, learnt: &BTreeSet<String>) -> Test {
        let lines: Vec<_> = match &self.answer {
            Ok(_) => self.differences(learnt).iter().map(ToString::to_string).collect(),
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

    fn encode(&self, mut request: Request) -> Result<reqwest::RequestBuilder> {
        let (grpc, removed) =
            (request.headers.get("content-type").is_some_and(|kind| is_grpc(kind)), Value::from(REMOVED));
        request.query.iter_mut().for_each(|(name, value)| self.fill(name, value, &removed));
        let mut call = self.target.request(request.method.parse()?, &request.place(), grpc);
        let named =
            |(name, value): (&String, &String)| Ok((HeaderName::try_from(name)?, HeaderValue::try_from(value)?));
        call = call.headers(request.headers.iter().map(named).collect::<Result<_>>()?).headers(self.headers.clone());
        let bytes = match request.body {
            None => return Ok(call),
            Some(Body::Json(mut fields)) => {
                self.fill("", &mut fields, &removed);
                fields.to_string().into()
            }
            Some(Body::Form(mut form)) => {
                form.iter_mut().for_each(|(name, value)| self.fill(name, value, &removed));
                write_form(&form).into()
            }
            Some(Body::Text(text)) => text.into(),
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
        let call = self.encode(case.request.clone()).context("cannot make the request")?.timeout(self.timeout);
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
            trials.push(Trial { file, number: *number, case, asked_at, took: asked_at.elapsed(), answer });
        }
        // Only now, so that no second request changes what a first one gets.
        let (mut tests, mut varied) = (Vec::new(), BTreeSet::new());
        for trial in trials {
            let (mut learnt, status) = (BTreeSet::new(), trial.case.response.status);
            if let Some(first) = trial
                .answer
                .as_ref()
                .ok()
                .filter(|first| first.status == status && !trial.differences(&learnt).is_empty())
            {
                tokio::time::sleep(APART.saturating_sub((trial.asked_at + trial.took).elapsed())).await;
                learnt = self.ask(trial.case).await.map(|second| varying(first, &second)).unwrap_or_default();
                varied.extend(learnt.iter().map(|place| format!("{} {place}", trial.file.endpoint)));
            }
            tests.push(trial.into_test(&learnt));
        }
        tests.sort_by(|one, other| one.suite.cmp(&other.suite));
        Ok((tests, varied))
    }
}
