//! Turns a client's request into what admission is told and what a backend is sent.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_admission::{Arrival, Payment, PoolId, Prefix, Shape};
use anteroom_config::Digest;
use anteroom_protocol::{Dialect, RequestSize, Route, inspect, rewrite};
use bytes::Bytes;
use foldhash::fast::FixedState;
use http::HeaderMap;

use super::body::Allocation;
use super::options::Options;
use super::{Call, Caller, Rejection, headers};
use crate::telemetry::Record;
use crate::upstream::BackendSet;

pub struct Prepared {
    pub route: Route,
    pub backends: Arc<BackendSet>,
    pub headers: HeaderMap,
    /// In pieces, to be sent one after another.
    pub body: Vec<Bytes>,
    /// The reply will carry usage that the client did not ask for.
    pub hides_usage: bool,
    allocation: Option<Allocation>,
    pool: PoolId,
    model: Option<Arc<str>>,
    shape: Shape,
    prefix: Prefix,
    bytes: u64,
    streamed: bool,
}

impl Prepared {
    /// Also notes the pool and the model in `record`.
    pub fn new(
        Call { caller, route, routing, headers }: Call,
        (body, allocation): (Bytes, Allocation),
        record: &mut Record,
    ) -> Result<Self, Rejection> {
        let inspection = inspect(route.api, &body)?;
        let (pool, model) = routing.route(&caller, inspection.model.as_deref())?;
        (record.pool, record.model) = (Some(pool.name.clone()), model.clone());

        let generates = route.api.generates();
        let isolates =
            pool.config.isolate_prefix_cache && generates && route.api.dialect() != Dialect::Tgi;
        let salt = inspection.cache_salt.as_deref().or(isolates.then_some(""));
        let salt = salt.map(|salt| scoped_salt(&caller.identity.tenant, salt));
        let cache_scope = FixedState::default().hash_one((&model, &salt));
        let prompt = if generates { &inspection.prompt[..] } else { &[] };
        let RequestSize { text_bytes, token_ids, media, output_limit, sequences } = inspection.size;
        Ok(Self {
            route,
            backends: pool.backends.clone(),
            headers: headers::for_backend(&headers, record),
            body: rewrite(&body, &inspection, salt.as_deref()),
            hides_usage: inspection.adds_usage(),
            allocation: Some(allocation),
            pool: pool.id,
            model,
            shape: Shape { text_bytes, token_ids, media, output_limit, sequences },
            prefix: Prefix::of_text(cache_scope, prompt),
            bytes: body.len() as u64,
            streamed: inspection.streamed,
        })
    }

    /// Call once: the prompt's hashes move into it.
    pub fn arrival<'a>(&'a mut self, caller: &Caller, options: &'a Options) -> Arrival<'a> {
        Arrival {
            key: caller.key.id(),
            pool: self.pool,
            class: &options.class,
            model: self.model.as_deref().unwrap_or_default(),
            shape: self.shape,
            prefix: std::mem::take(&mut self.prefix),
            bytes: self.bytes,
            streamed: self.streamed,
            resumable: true,
            parts: 1,
            max_wait: options.max_wait,
            is_retry: options.is_retry,
            payment: Payment::Local,
        }
    }

    /// Frees the headers and the body, once they will not be sent again.
    pub fn release(&mut self) {
        (self.headers, self.body, self.allocation) = Default::default();
    }
}

/// A salt that no other tenant can produce, in the characters that vLLM accepts.
fn scoped_salt(tenant: &str, salt: &str) -> String {
    Digest::of(format!("{tenant}\n{salt}").as_bytes()).to_string()
}
