//! What a backend is asked before an answer is continued on it.

use std::sync::Arc;
use std::time::Duration;

use anteroom_protocol::{PrefillProbe, Route};
use bytes::Bytes;
use foldhash::HashMap;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::Backend;

const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
const TOKENIZE_TIMEOUT: Duration = Duration::from_secs(2);
/// Room for the token ids of the longest text that is continued.
const MAX_REPLY: usize = 8 << 20;

/// What a backend does with a prompt that ends in the start of an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefill {
    Continues,
    Ignores,
    /// It was too busy to be probed, or could not be reached.
    Unknown,
}

impl Prefill {
    /// How long this finding stands. A failed probe may have been chance.
    fn lasts(self) -> Duration {
        match self {
            Self::Continues => Duration::from_secs(3600),
            Self::Ignores => Duration::from_secs(60),
            Self::Unknown => Duration::from_millis(200),
        }
    }
}

/// The requests that one probe speaks for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RequestKind {
    pub route: Route,
    /// Set only if the pool is known to serve it, which bounds the number of kinds.
    pub model: Option<Arc<str>>,
    pub has_tools: bool,
}

/// A finding and when it expires. It is locked while the probe runs.
type Finding = Arc<tokio::sync::Mutex<Option<(Prefill, Instant)>>>;

#[derive(Default)]
pub struct PrefillFindings(Mutex<HashMap<RequestKind, Finding>>);

impl PrefillFindings {
    /// A backend that has been away may have come back as another program.
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn get(&self, kind: &RequestKind) -> Option<Prefill> {
        let finding = *self.0.lock().get(kind)?.try_lock().ok()?;
        finding.filter(|(_, expiry)| Instant::now() < *expiry).map(|(prefill, _)| prefill)
    }
}

impl Backend {
    /// If that is not known, the backend is probed with a few tokens, so the caller should hold a slot.
    /// `model` is what the client sent.
    pub async fn prefill(self: &Arc<Self>, kind: &RequestKind, model: Option<&str>) -> Prefill {
        if let Some(known) = self.findings.get(kind) {
            return known;
        }
        let finding = self.findings.0.lock().entry(kind.clone()).or_default().clone();
        let mut finding = finding.lock_owned().await;
        if let Some((found, _)) = finding.filter(|(_, expiry)| Instant::now() < *expiry) {
            return found;
        }
        let (backend, kind) = (self.clone(), kind.clone());
        let probe = PrefillProbe::new(kind.route.api, model, kind.has_tools);
        // In a task, so that it is not lost if the request that needed it is preempted.
        let probing = tokio::spawn(async move {
            let found = timeout(PROBE_TIMEOUT, backend.probe(kind.route.path, &probe)).await;
            let found = found.ok().flatten().unwrap_or(Prefill::Unknown);
            if found == Prefill::Ignores {
                backend.warn_of_ignoring(&kind);
            }
            *finding = Some((found, Instant::now() + found.lasts()));
            found
        });
        probing.await.unwrap_or(Prefill::Unknown)
    }

    /// A real answer has shown what the probe missed.
    pub fn note_ignores_prefix(&self, kind: &RequestKind) {
        self.warn_of_ignoring(kind);
        let finding = Some((Prefill::Ignores, Instant::now() + Prefill::Ignores.lasts()));
        self.findings.0.lock().insert(kind.clone(), Arc::new(finding.into()));
    }

    fn warn_of_ignoring(&self, kind: &RequestKind) {
        let (backend, route, model) = (&*self.name, kind.route.path, kind.model.as_deref());
        tracing::warn!(
            backend,
            route,
            model,
            "backend does not continue a prefix; started answers are not cut or continued on it"
        );
    }

    async fn probe(&self, path: &str, probe: &PrefillProbe) -> Option<Prefill> {
        'seeds: for seed in PrefillProbe::SEEDS {
            let first = self.fetch(path, probe.request(seed)?).await?;
            let Some(challenges) = probe.challenges(seed, first) else { continue };
            for (request, expected) in challenges {
                if !probe.is_met(&expected, self.fetch(path, request).await?) {
                    continue 'seeds;
                }
            }
            return Some(Prefill::Continues);
        }
        Some(Prefill::Ignores)
    }

    /// The tokens in `text` by the model's own tokenizer, if the backend will say. llama.cpp also takes a list.
    pub async fn count_tokens(&self, model: Option<&str>, text: Value) -> Option<u64> {
        // vLLM and SGLang read `prompt`; llama.cpp reads `content`.
        let body =
            json!({"model": model, "prompt": text, "content": text, "add_special_tokens": false});
        let reply = timeout(TOKENIZE_TIMEOUT, self.fetch("/tokenize", body.to_string().into()))
            .await
            .ok()??;
        Some(serde_json::from_slice::<Value>(&reply).ok()?["tokens"].as_array()?.len() as u64)
    }

    /// The body of the reply to a POST, unless the backend is overloaded or the connection fails.
    async fn fetch(&self, path: &str, body: Bytes) -> Option<Bytes> {
        let headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let request = self.request(Method::POST, path, headers, &[body]).ok()?;
        let mut connection = self.connect().await.ok()?;
        let (head, body) = connection.sender.send_request(request).await.ok()?.into_parts();
        let body = Limited::new(body, MAX_REPLY).collect().await.ok()?.to_bytes();
        let is_busy =
            matches!(head.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        (!is_busy).then_some(body)
    }
}
