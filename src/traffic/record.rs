//! A proxy that passes everything on as it comes, and keeps a copy.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::body::Body;
use axum::http::{HeaderMap, Request, Response, StatusCode, header};
use axum::response::IntoResponse;
use bytes::Bytes;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper_util::rt::{TokioExecutor, TokioIo};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::decode::{MAX_BODY, Message, Raw, TOO_LARGE, is_grpc, url_of};
use super::{Recording, Target, Totals};

const SAVING: Duration = Duration::from_secs(5);

enum Event {
    /// With its method and path.
    Passed(String, Result<Box<Raw>>),
    Save,
    Stop,
}

/// What has passed of one exchange. It is handed over when both bodies are done with.
struct Copy {
    raw: Option<Raw>,
    failure: Option<anyhow::Error>,
    to: Option<mpsc::OwnedPermit<Event>>,
}

impl Drop for Copy {
    fn drop(&mut self) {
        let Some((raw, to)) = self.raw.take().zip(self.to.take()) else { return };
        let place = format!("{} {:.100}", raw.method, raw.url.path());
        to.send(Event::Passed(place, self.failure.take().map_or(Ok(raw.into()), Err)));
    }
}

/// Passes a body on as it comes.
struct Tee<B> {
    inner: B,
    copy: Arc<Mutex<Copy>>,
    side: fn(&mut Raw) -> &mut Message,
    has_ended: bool,
}

impl<B: hyper::body::Body<Data = Bytes> + Unpin> hyper::body::Body for Tee<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let polled = ready!(Pin::new(&mut self.inner).poll_frame(cx));
        self.has_ended |= polled.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers));
        if let (Some(Ok(frame)), Some(message)) = (&polled, self.copy.lock().raw.as_mut().map(self.side)) {
            message.body.extend_from_slice(
                frame.data_ref().filter(|_| message.body.len() <= MAX_BODY).map_or(&[][..], |data| data),
            );
            message.headers.extend(frame.trailers_ref().cloned().unwrap_or_default());
        }
        self.has_ended |= self.inner.is_end_stream();
        Poll::Ready(polled)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl<B> Drop for Tee<B> {
    fn drop(&mut self) {
        let mut copy = self.copy.lock();
        if copy.raw.as_mut().is_some_and(|raw| (self.side)(raw).body.len() > MAX_BODY) {
            copy.failure = Some(anyhow!(TOO_LARGE));
        } else if !self.has_ended && copy.failure.is_none() {
            copy.failure = Some(anyhow!("it broke off"));
        }
    }
}

fn tee<B: hyper::body::Body>(inner: B, copy: &Arc<Mutex<Copy>>, side: fn(&mut Raw) -> &mut Message) -> Tee<B> {
    Tee { has_ended: inner.is_end_stream(), inner, copy: copy.clone(), side }
}

/// Without those that are about one connection.
fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    let connection = (!headers.contains_key(header::UPGRADE)).then_some("connection");
    ["host", "keep-alive", "te", "transfer-encoding"]
        .into_iter()
        .chain(connection)
        .for_each(|name| _ = headers.remove(name));
    headers
}

async fn pass_on(target: &Target, to: mpsc::Sender<Event>, mut request: Request<Incoming>) -> Result<Response<Body>> {
    let outside = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let place = head.uri.path_and_query().map_or("/", |place| place.as_str());
    let (request, response) = (Message { headers: head.headers.clone(), body: Vec::new() }, Message::default());
    let call = target.request(head.method.clone(), place, request.header("content-type").is_some_and(is_grpc));
    let raw = Raw {
        at: Timestamp::now(),
        method: head.method.to_string(),
        url: url_of(None, place)?,
        request,
        status: 0,
        response,
    };
    // Waits while the sieve is behind, which bounds the memory.
    let copy = Arc::new(Mutex::new(Copy { raw: Some(raw), failure: None, to: to.reserve_owned().await.ok() }));
    let call =
        call.headers(end_to_end(head.headers)).body(reqwest::Body::wrap(tee(body, &copy, |raw| &mut raw.request)));
    let answer = call.send().await.map_err(|error| anyhow!(error.without_url()).context("the target did not answer"));
    let answer = answer.inspect_err(|error| copy.lock().failure = Some(anyhow!("{error:#}")))?;
    if let Some(raw) = &mut copy.lock().raw {
        (raw.status, raw.response.headers) = (answer.status().as_u16(), answer.headers().clone());
    }
    let mut response = Response::builder().status(answer.status()).body(Body::empty())?;
    *response.headers_mut() = end_to_end(answer.headers().clone());
    if let Some(place) = answer.headers().get(header::LOCATION).and_then(|url| target.place_of(url.to_str().ok()?)) {
        response.headers_mut().insert(header::LOCATION, place.parse()?);
    }
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(async move {
            if let (Ok(outside), Ok(mut inside)) = tokio::join!(outside, answer.upgrade()) {
                // Either side may leave at any time.
                _ = tokio::io::copy_bidirectional(&mut TokioIo::new(outside), &mut inside).await;
            }
        });
        return Ok(response);
    }
    Ok(response.map(|_| Body::new(tee(reqwest::Body::from(answer), &copy, |raw| &mut raw.response))))
}

async fn serve(listener: TcpListener, target: Arc<Target>, to: mpsc::Sender<Event>) -> anyhow::Error {
    loop {
        let ((stream, _), target, to) = match listener.accept().await {
            Ok(accepted) => (accepted, target.clone(), to.clone()),
            Err(error) => return anyhow!(error).context("cannot accept a connection"),
        };
        _ = stream.set_nodelay(true);
        let answer = hyper::service::service_fn(move |request| {
            let (target, to) = (target.clone(), to.clone());
            async move {
                let failed = |error| (StatusCode::BAD_GATEWAY, format!("{error:#}\n")).into_response();
                Ok::<_, Infallible>(pass_on(&target, to, request).await.unwrap_or_else(failed))
            }
        });
        tokio::spawn(async move {
            let http = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
            // A client may leave at any time.
            _ = http.serve_connection_with_upgrades(TokioIo::new(stream), answer).await;
        });
    }
}

/// Until `stop`. It saves every few seconds, so that little is lost if it is killed.
pub async fn record(
    listener: TcpListener,
    target: Target,
    mut recording: Recording,
    stop: impl Future,
) -> Result<Totals> {
    let (to, mut events) = mpsc::channel::<Event>(1024);
    let mut sifting = tokio::task::spawn_blocking(move || {
        let mut is_saved = true;
        while let Some(event) = events.blocking_recv() {
            match event {
                Event::Passed(place, raw) => {
                    recording.add(&place, raw.map(|raw| *raw));
                    is_saved = false;
                }
                Event::Save if std::mem::replace(&mut is_saved, true) => {}
                Event::Save => _ = recording.save()?,
                Event::Stop => break,
            }
        }
        recording.save()
    });
    let ticking = async {
        while to.send(Event::Save).await.is_ok() {
            tokio::time::sleep(SAVING).await;
        }
        std::future::pending().await
    };
    let failure = tokio::select! {
        _ = stop => None,
        failure = serve(listener, target.into(), to.clone()) => Some(failure),
        never = ticking => never,
        failed = &mut sifting => return failed?,
    };
    _ = to.send(Event::Stop).await;
    let totals = sifting.await??;
    failure.map_or(Ok(totals), Err)
}
