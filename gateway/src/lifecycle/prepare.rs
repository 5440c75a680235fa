//! Turns a client's request into what admission is told and what a backend is sent.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_admission::{Arrival, Payment, PoolId, Prefix, Shape};
use anteroom_config::Digest;
use anteroom_protocol::{
    Api, Continuation, Dialect, EmbeddingParts, RequestSize, as_stream, inspect, rewrite,
};
use bytes::Bytes;
use foldhash::fast::FixedState;
use http::HeaderMap;

use super::body::Allocation;
use super::options::Options;
use super::{Call, Caller, Rejection, headers};
use crate::telemetry::Record;
use crate::upstream::{BackendSet, RequestKind};

/// Answers this short are not preempted once they have begun: they finish almost as soon anyway.
const SHORT_ANSWER: u64 = 32;

pub struct Prepared {
    /// Its route is the one sent to the backend; `/generate` may become `/generate_stream`.
    pub kind: RequestKind,
    pub backends: Arc<BackendSet>,
    pub headers: HeaderMap,
    /// In pieces, to be sent one after another.
    pub body: Vec<Bytes>,
    /// What the client sent as `model`.
    pub model_name: Option<Arc<str>>,
    /// The reply will carry usage that the client did not ask for.
    pub hides_usage: bool,
    /// It is of a preemptible class, and can be cut and continued with no trace.
    pub is_resumable: bool,
    /// The client asked for no stream, but the backend is asked for one, so that a cut keeps the progress.
    pub is_assembled: bool,
    /// It goes on elsewhere if its backend fails.
    pub survives_failures: bool,
    /// Present if it is a list of embeddings that is sent in parts.
    pub parts: Option<Box<EmbeddingParts>>,
    is_preemptible: bool,
    allocation: Option<Allocation>,
    pool: PoolId,
    shape: Shape,
    prefix: Prefix,
    bytes: u64,
    streamed: bool,
}

impl Prepared {
    /// Also notes the pool and the model in `record`.
    pub fn new(
        Call { caller, mut route, routing, headers }: Call,
        options: &Options,
        (body, allocation): (Bytes, Allocation),
        record: &mut Record,
    ) -> Result<Self, Rejection> {
        let streaming;
        let mut inspection = inspect(route.api, &body)?;
        let (pool, model) = routing.route(&caller, inspection.model.as_deref())?;
        (record.pool, record.model) = (Some(pool.name.clone()), model.clone());

        let is_long = inspection.size.output_limit.is_none_or(|limit| limit > SHORT_ANSWER);
        let continuation =
            (options.is_preemptible && is_long).then(|| Continuation::of(&inspection));
        let continuation = continuation.flatten().filter(|continuation| continuation.is_exact);
        let is_assembled =
            !inspection.streamed && continuation.as_ref().is_some_and(|it| it.can_be_assembled);
        streaming = is_assembled.then(|| as_stream(&inspection));
        if let Some(streaming) = &streaming {
            route = route.streaming();
            inspection = inspect(route.api, streaming)?;
        }

        let generates = route.api.generates();
        let isolates =
            pool.config.isolate_prefix_cache && generates && route.api.dialect() != Dialect::Tgi;
        let salt = inspection.cache_salt.as_deref().or(isolates.then_some(""));
        let salt = salt.map(|salt| scoped_salt(&caller.identity.tenant, salt));
        let cache_scope = FixedState::default().hash_one((&model, &salt));
        let prompt = if generates { &inspection.prompt[..] } else { &[] };
        let mut pieces = rewrite(streaming.as_ref().unwrap_or(&body), &inspection, salt.as_deref());

        let may_divide = options.is_preemptible && route.api == Api::Embeddings;
        if may_divide && pieces.len() > 1 {
            pieces = vec![pieces.concat().into()];
        }
        let parts = pieces.first().filter(|_| may_divide).and_then(EmbeddingParts::of);
        let RequestSize { text_bytes, token_ids, media, output_limit, sequences } = inspection.size;
        Ok(Self {
            kind: RequestKind { route, model: model.clone(), has_tools: inspection.has_tools() },
            backends: pool.backends.clone(),
            headers: headers::for_backend(&headers, record),
            body: pieces,
            model_name: model.or_else(|| inspection.model.as_deref().map(Arc::from)),
            hides_usage: inspection.adds_usage() && !is_assembled,
            is_resumable: continuation.is_some() && inspection.streamed,
            is_assembled,
            survives_failures: pool.config.continue_streams,
            parts: parts.map(Box::new),
            is_preemptible: options.is_preemptible,
            allocation: Some(allocation),
            pool: pool.id,
            shape: Shape { text_bytes, token_ids, media, output_limit, sequences },
            prefix: Prefix::of_text(cache_scope, prompt),
            bytes: body.len() as u64,
            streamed: inspection.streamed,
        })
    }

    /// Call once: the prompt's hashes move into it.
    pub fn arrival<'a>(&'a mut self, caller: &Caller, options: &'a Options) -> Arrival<'a> {
        let may_continue = || self.is_resumable && self.backends.may_continue(&self.kind);
        Arrival {
            resumable: !self.streamed || self.is_assembled || may_continue(),
            parts: self.parts.as_ref().map_or(1, |parts| parts.count() as u32),
            key: caller.key.id(),
            pool: self.pool,
            class: &options.class,
            model: self.kind.model.as_deref().unwrap_or_default(),
            shape: self.shape,
            prefix: std::mem::take(&mut self.prefix),
            bytes: self.bytes,
            streamed: self.streamed,
            max_wait: options.max_wait,
            is_retry: options.is_retry,
            payment: Payment::Local,
        }
    }

    /// The body of a leg that starts from the beginning, or of the next part.
    pub fn next_body(&self) -> Vec<Bytes> {
        self.parts
            .as_ref()
            .and_then(|parts| parts.next_request())
            .unwrap_or_else(|| self.body.clone())
    }

    /// Whether its answer, while that is plain text, can be continued at all.
    pub fn can_be_continued(&self) -> bool {
        let body = self.body.concat();
        inspect(self.kind.route.api, &body)
            .is_ok_and(|request| Continuation::of(&request).is_some())
    }

    /// Whether the body is still in memory, to be sent again.
    pub fn is_kept(&self) -> bool {
        self.allocation.is_some()
    }

    /// Counts `bytes` more against the memory for bodies. Returns false, and counts nothing, if memory is short.
    pub fn hold(&mut self, bytes: usize) -> bool {
        let allocation = self.allocation.as_mut().filter(|allocation| allocation.is_half_free());
        allocation.is_some_and(|allocation| allocation.grow(bytes as u64))
    }

    /// A stream has begun. Frees the body, unless it may be needed again and memory is plentiful.
    pub fn trim(&mut self) {
        let is_needed = self.survives_failures || self.is_preemptible;
        let is_plentiful = self.allocation.as_ref().is_some_and(Allocation::is_half_free);
        if !(self.is_assembled || (is_needed && is_plentiful)) {
            self.release();
        }
    }

    /// Frees the headers and the body, which can then not be sent again.
    pub fn release(&mut self) {
        if self.allocation.take().is_some() {
            (self.headers, self.body, self.parts) = Default::default();
        }
    }
}

/// A salt that no other tenant can produce, in the characters that vLLM accepts.
fn scoped_salt(tenant: &str, salt: &str) -> String {
    Digest::of(format!("{tenant}\n{salt}").as_bytes()).to_string()
}
