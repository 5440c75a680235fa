//! Turns a client's request into what admission is told and what a backend is sent.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_admission::{Arrival, Payment, PoolId, Prefix, Reach, Seconds, Shape};
use anteroom_config::Digest;
use anteroom_protocol::{
    Api, Continuation, Dialect, Edits, EmbeddingParts, Form, RequestSize, Route, inspect,
    with_adapter,
};
use bytes::Bytes;
use foldhash::fast::FixedState;
use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::body::Allocation;
use super::options::Options;
use super::outgoing::Outgoing;
use super::routing::{Ask, Choice};
use super::{Call, Caller, Rejection, stored};
use crate::telemetry::Record;
use crate::upstream::{Backend, BackendSet, RequestKind, Sender};

/// How much of a model name that a client wrote is logged.
const MAX_LOGGED_NAME: usize = 128;

/// A request as it came. It is kept for as long as it may have to be sent again.
pub struct Source {
    pub body: Bytes,
    /// Those that a backend gets.
    pub headers: HeaderMap,
    pub allocation: Allocation,
}

/// A pool, and the model that it is asked for.
pub type Destination = (PoolId, Option<Arc<str>>);

pub struct Prepared {
    /// Its route is the one sent to the backend; `/generate` may become `/generate_stream`.
    pub kind: RequestKind,
    pub backends: Arc<BackendSet>,
    pub sender: Sender,
    pub source: Option<Box<Source>>,
    /// In pieces, to be sent one after another.
    pub body: Vec<Bytes>,
    /// What the backend is sent as `model`.
    pub model_name: Option<Arc<str>>,
    /// The reply will carry usage that the client did not ask for.
    pub hides_usage: bool,
    /// It is of a preemptible class, and can be cut and continued with no trace.
    pub is_resumable: bool,
    /// The client asked for no stream, but the backend is asked for one, so that a cut keeps the progress.
    pub is_assembled: bool,
    /// It goes on elsewhere if its backend fails.
    pub survives_failures: bool,
    /// Another destination is left to try if this one refuses it.
    pub has_fallback: bool,
    /// Present if it is a list of embeddings that is sent in parts.
    pub parts: Option<Box<EmbeddingParts>>,
    pub shape: Shape,
    /// The sequences that each prompt gets.
    pub copies: u64,
    /// Its `id_suffix` lacks the backend's mark, and `hides_cache` is set if tenants are isolated at all.
    edits: Box<Edits>,
    reach: Reach,
    /// False if its pool has no backend, and one is not worth waiting for.
    may_wait: bool,
    is_preemptible: bool,
    pool: PoolId,
    prefix: Prefix,
}

impl Prepared {
    /// For the first destination that has not been `tried`, if there is one. Notes that in `record`.
    pub fn new(
        call: &Call,
        options: &Options,
        source: &Source,
        tried: &[Destination],
        record: &mut Record,
    ) -> Result<Option<Self>, Rejection> {
        let Call { caller, routing, route, .. } = call;
        let content_type = source.headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let form = (route.api == Api::Audio)
            .then(|| Form::parse(content_type.unwrap_or_default(), source.body.clone()));
        let form = form.transpose()?;
        let body = match (&form, route.api) {
            (Some(form), _) => form.as_json(),
            (None, Api::Info) => Bytes::from_static(b"{}"),
            (None, _) => source.body.clone(),
        };
        let inspection = inspect(route.api, &body)?;
        (record.is_streamed, record.max_tokens) =
            (inspection.streamed, inspection.size.output_limit);
        record.choices = inspection.copies;
        let asked = inspection.adapter.as_deref().or(inspection.model.as_deref());
        record.requested_model = asked.filter(|name| is_fit_to_log(name)).map(Arc::from);

        let tenant_mark = (inspection.api == Api::Responses).then(|| stored::tenant_mark(caller));
        let previous = inspection.previous_response_id.as_deref().zip(tenant_mark.as_deref());
        let previous =
            previous.map(|(id, mark)| stored::read(id, mark, routing.tenants == 1)).transpose()?;
        let backend_mark = previous.as_ref().and_then(|previous| previous.backend_mark);
        let conversation = || {
            let id = options.conversation.clone().unwrap_or_else(|| inspection.conversation());
            Digest::of(caller.scope(&id).as_bytes())
        };
        let ask = Ask {
            model: inspection.model.as_deref(),
            is_native: route.api.dialect() == Dialect::Tgi && route.api != Api::Tei,
            adapter: inspection.adapter.as_deref(),
            backend_mark,
            conversation: &conversation,
        };
        let mut choices = routing.choices(caller, &ask)?;
        if record.watcher.is_some() {
            // A batch row has hours to wait for its own model, so it takes no fallback.
            choices.truncate(1);
        }
        let mut untried =
            choices.into_iter().filter(|it| !tried.contains(&(it.pool.id, it.model.clone())));
        let Some(choice) = untried.next() else { return Ok(None) };
        let Choice { pool, model, .. } = &choice;
        (record.pool, record.model) = (Some(pool.name.clone()), model.clone());
        (record.billed_as, record.price) = (choice.billed_as.clone(), choice.price);
        record.requested_model.take_if(|asked| Some(&*asked) == model.as_ref());

        let isolates = pool.config.isolate_prefix_cache.unwrap_or(routing.tenants > 1);
        let salt = inspection
            .cache_salt
            .as_deref()
            .or((isolates && inspection.api.takes_salt()).then_some(""));
        let salt = salt.map(|salt| caller.scope(salt.as_bytes()));
        let is_renamed = !ask.is_native
            && model.as_deref().is_some_and(|model| ask.model.is_some_and(|it| it != model));
        let stored_mark = tenant_mark.filter(|_| inspection.is_stored());
        let set = [
            ("model", model.as_deref().filter(|_| is_renamed).map(str::to_owned)),
            ("cache_salt", salt.clone()),
            ("request_id", stored_mark.as_deref().map(stored::new_engine_id)),
            ("previous_response_id", previous.as_ref().map(|it| it.engine_id.to_owned())),
        ];
        let set: Vec<_> =
            set.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let outgoing = match form {
            Some(form) => Outgoing::of_form(
                form,
                &inspection,
                *route,
                model.as_deref().filter(|_| is_renamed),
            ),
            None => match choice.adapter_id(&ask).filter(|_| route.api.generates()) {
                Some(adapter) => {
                    let body = with_adapter(&body, adapter).into();
                    Outgoing::of_json(
                        &body,
                        &inspect(route.api, &body)?,
                        *route,
                        &set,
                        caller,
                        options,
                    )?
                }
                None => Outgoing::of_json(&body, &inspection, *route, &set, caller, options)?,
            },
        };

        let prompt = if inspection.api.generates() { inspection.prompt_text() } else { Vec::new() };
        let RequestSize { text_bytes, token_ids, media, output_limit, sequences } = outgoing.size;
        let has_fallback = untried.next().is_some();
        let is_light = route.api.is_light();
        Ok(Some(Self {
            kind: RequestKind {
                route: outgoing.route,
                model: model.clone(),
                has_tools: inspection.has_tools(),
            },
            backends: pool.backends.clone(),
            sender: Sender {
                client: caller.client,
                is_streamed: inspection.streamed || outgoing.is_assembled,
                is_light,
            },
            source: None,
            body: outgoing.body,
            model_name: model.clone().or_else(|| ask.model.map(Arc::from)),
            hides_usage: outgoing.hides_usage,
            is_resumable: outgoing.is_resumable,
            is_assembled: outgoing.is_assembled,
            survives_failures: pool.config.continue_streams && !is_light,
            has_fallback,
            parts: outgoing.parts.map(Box::new),
            shape: Shape { text_bytes, token_ids, media, output_limit, sequences },
            copies: inspection.copies,
            edits: Box::new(Edits {
                model: ask
                    .model
                    .filter(|_| is_renamed && choice.public.is_some())
                    .map(str::to_owned),
                id_suffix: stored_mark,
                previous_response_id: inspection.previous_response_id.as_deref().map(str::to_owned),
                hides_cache: isolates && inspection.api.generates(),
            }),
            reach: Reach {
                only: backend_mark.and_then(|mark| pool.backends.find(|it| it.mark == mark)?.id()),
                avoided: pool.backends.avoided_by(caller.client),
            },
            may_wait: (pool.config.is_discovered() && !has_fallback) || !pool.backends.is_empty(),
            is_preemptible: options.is_preemptible,
            pool: pool.id,
            prefix: Prefix::of_text(FixedState::default().hash_one((model, &salt)), &prompt),
        }))
    }

    pub fn destination(&self) -> Destination {
        (self.pool, self.kind.model.clone())
    }

    /// Call once: the prompt's hashes move into it. `waited` is its time in other pools' queues.
    pub fn arrival<'a>(
        &'a mut self,
        caller: &Caller,
        options: &'a Options,
        waited: Seconds,
    ) -> Arrival<'a> {
        let may_continue = || self.is_resumable && self.backends.may_continue(&self.kind);
        let max_wait = if self.may_wait { options.max_wait } else { Some(0.0) };
        Arrival {
            resumable: !self.sender.is_streamed || self.is_assembled || may_continue(),
            parts: self.parts.as_ref().map_or(1, |parts| parts.count() as u32),
            key: caller.key.id(),
            pool: self.pool,
            class: &options.class,
            model: self.kind.model.as_deref().unwrap_or_default(),
            reach: std::mem::take(&mut self.reach),
            is_light: self.sender.is_light,
            shape: self.shape,
            prefix: std::mem::take(&mut self.prefix),
            bytes: self.source.as_ref().map_or(0, |source| source.body.len() as u64),
            streamed: self.sender.is_streamed,
            max_wait: max_wait.map(|most| (most - waited).max(0.0)),
            is_retry: options.is_retry,
            payment: Payment::Local,
        }
    }

    pub fn has_previous_response(&self) -> bool {
        self.edits.previous_response_id.is_some()
    }

    /// What is changed in a reply that comes from this backend.
    pub fn edits(&self, backend: &Backend) -> Edits {
        Edits {
            id_suffix: self
                .edits
                .id_suffix
                .as_ref()
                .map(|tenant| stored::suffix(&backend.mark, tenant)),
            hides_cache: self.edits.hides_cache && !backend.honours_salt(self.kind.route.api),
            ..(*self.edits).clone()
        }
    }

    /// The API by which its body is read. That of TGI's `/` is not the one that its reply has.
    pub fn request_api(&self) -> Api {
        Route::find(self.kind.route.path).map_or(self.kind.route.api, |route| route.api)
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
        inspect(self.request_api(), &body).is_ok_and(|request| Continuation::of(&request).is_some())
    }

    /// Whether the body is still in memory, to be sent again.
    pub fn is_kept(&self) -> bool {
        self.source.is_some()
    }

    /// Counts `bytes` more against the memory for bodies. Returns false, and counts nothing, if memory is short.
    pub fn hold(&mut self, bytes: usize) -> bool {
        let allocation =
            self.source.as_mut().map(|it| &mut it.allocation).filter(|it| it.is_half_free());
        allocation.is_some_and(|allocation| allocation.grow(bytes as u64))
    }

    /// A stream has begun. Frees the body, unless it may be needed again and memory is plentiful.
    pub fn trim(&mut self) {
        let is_needed = self.survives_failures || self.is_preemptible;
        let is_plentiful = self.source.as_ref().is_some_and(|it| it.allocation.is_half_free());
        if !(self.is_assembled || (is_needed && is_plentiful)) {
            self.release();
        }
    }

    /// Frees the headers and the body, which can then not be sent again.
    pub fn release(&mut self) {
        (self.source, self.body, self.parts) = Default::default();
    }
}

/// People paste keys into the wrong field, and keys are never logged.
fn is_fit_to_log(model: &str) -> bool {
    model.len() <= MAX_LOGGED_NAME
        && !model.starts_with("sk-")
        && !model.contains(char::is_whitespace)
}
