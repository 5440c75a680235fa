//! What must hold of each parser for any input. `make fuzz` searches for an input where it does not.

use std::cell::RefCell;
use std::convert::Infallible;
use std::mem::MaybeUninit;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderName, Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::front::usual::{MAX_HEADERS, recognise};
use crate::inbound::route::{Api, ROUTES};
use crate::inbound::{inspect::inspect, rewrite};
use crate::reply::{events::EventMeter, skim::Skimmer};
use crate::upstream::engine_metrics;

/// The input's length also chooses among the cases, so that any captured file is a good start.
fn api(input: &[u8]) -> Api {
    ROUTES[input.len() % ROUTES.len()].api
}

/// A head that is taken for usual means the same to hyper, which would keep the connection open.
pub fn head(input: &[u8]) {
    let mut room = [MaybeUninit::uninit(); MAX_HEADERS];
    let Some((ours, size)) = recognise(input, &mut room) else { return };
    let mut headers = HeaderMap::new();
    for header in ours.headers {
        headers
            .append(header.name.parse::<HeaderName>().unwrap(), header.value.try_into().unwrap());
    }
    let body = vec![0; ours.length.unwrap().min(100) as usize];
    let sent = [&input[..size], &body, b"GET / HTTP/1.1\r\n\r\n"].concat();
    let seen = RefCell::new(Vec::new());
    let service = service_fn(|request: Request<Incoming>| {
        seen.borrow_mut().push((request.body().size_hint().exact(), request.into_parts().0));
        async { Ok::<_, Infallible>(Response::new(String::new())) }
    });
    let stream = TokioIo::new(tokio::io::join(&sent[..], tokio::io::sink()));
    let mut server = hyper::server::conn::http1::Builder::new();
    server.header_read_timeout(None).half_close(true);
    server.serve_connection(stream, service).now_or_never();

    let seen = seen.into_inner();
    let (length, theirs) = &seen[0];
    assert_eq!((ours.method, ours.path), (&theirs.method, theirs.uri.path()));
    assert_eq!((ours.length, &headers), (*length, &theirs.headers));
    assert!(seen.len() == 2 || ours.length > Some(body.len() as u64));
}

/// What is accepted is JSON, and reaches the backend as it came but for the fields that we edit.
pub fn request(input: &[u8]) {
    let (api, body) = (api(input), Bytes::copy_from_slice(input));
    let Ok(found) = inspect(api, &body) else { return };
    assert!(serde_json::from_slice::<IgnoredAny>(input).is_ok());
    let sent = rewrite::rewrite(&body, &found, None).concat();
    let Ok(mut before) = serde_json::from_slice::<Value>(input) else { return };
    assert_eq!(found.model.as_deref(), before["model"].as_str().filter(|model| !model.is_empty()));
    if let Some(switch) = &found.usage_switch {
        before[switch.object][switch.name] = true.into();
    }
    if let Some(fields) = before.as_object_mut() {
        fields
            .retain(|name, _| name != "cache_salt" && !rewrite::steers_the_engine(name.as_bytes()));
    }
    assert_eq!(serde_json::from_slice::<Value>(&sent).ok(), Some(before));
}

/// However a reply is cut into pieces, the same bytes pass and the same is charged.
pub fn stream(input: &[u8]) {
    let relay = |size: usize, hide_usage: bool| {
        let (mut meter, mut skimmer) =
            (EventMeter::new(api(input), hide_usage), Skimmer::default());
        let mut passed = Vec::new();
        for piece in input.chunks(size) {
            skimmer.feed(piece);
            passed.extend_from_slice(&meter.feed(Bytes::copy_from_slice(piece)));
        }
        passed.extend_from_slice(&meter.flush());
        (
            passed,
            meter.tokens(),
            meter.usage(),
            meter.fault,
            meter.is_complete,
            skimmer.counts.usage(),
        )
    };
    assert_eq!(relay(usize::MAX, false).0, input);
    assert_eq!(relay(1 + input.len() % 7, true), relay(usize::MAX, true));
}

/// Pacing is given only figures that it can compute with.
pub fn metrics(input: &[u8]) {
    let Some(report) = engine_metrics::read(&String::from_utf8_lossy(input)) else { return };
    let figures =
        [report.running, report.waiting, report.kv_usage, report.kv_tokens, Some(report.activity)];
    assert!(
        figures.into_iter().flatten().all(|figure| (0.0..=f64::MAX).contains(&figure)),
        "{report:?}"
    );
}
