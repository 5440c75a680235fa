//! The path of one request, from its headers to the start of its reply.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_admission::{Arrival, Payment, PoolId, Prefix, Quota};
use anteroom_config::Mode;
use bytes::Bytes;
use foldhash::fast::FixedState;
use http::{Method, StatusCode};
use httparse::Header;
use serde_json::json;

use crate::desk::Turn;
use crate::exchange::{Exchange, Outcome};
use crate::forward::{Outbound, forward};
use crate::inbound::body::{self, Lease, Upload};
use crate::inbound::headers::{Headers, Wishes};
use crate::inbound::inspect::inspect;
use crate::inbound::rewrite::{rewrite, scoped_salt};
use crate::inbound::route::{Dialect, MODELS, Route};
use crate::lines::Lines;
use crate::plan::{Caller, Plan};
use crate::process::{Phase, Watch};
use crate::rejection::Rejection;
use crate::reply::{Relay, Reply};
use crate::sharing::Hold;
use crate::state::Gateway;

/// A body up to this size costs less to read than to think about.
const SMALL_BODY: u64 = 16 << 10;

/// What comes ahead of a request's body.
pub struct Head<'a> {
    pub method: &'a Method,
    pub path: &'a str,
    pub headers: &'a [Header<'a>],
    /// Of the body, if it is declared.
    pub length: Option<u64>,
}

/// What the headers of a request have settled.
struct Terms {
    route: Route,
    plan: Arc<Plan>,
    caller: Arc<Caller>,
    wishes: Wishes,
}

impl Terms {
    fn class(&self) -> &Arc<str> {
        &self.plan.classes[self.wishes.class]
    }

    fn reachable_pools(&self) -> Vec<PoolId> {
        self.plan.reachable(&self.caller).map(|pool| pool.id).collect()
    }
}

/// A request whose headers are in order. Its body is to be [`read`](Self::read), and the outcome
/// of that given to [`answer`](Self::answer).
pub struct Visit {
    exchange: Box<Exchange>,
    terms: Terms,
    passed_headers: Lines,
}

/// Where the headers are enough to answer, that reply is the error.
pub fn receive(gateway: Arc<Gateway>, watch: Arc<Watch>, head: &Head) -> Result<Visit, Reply> {
    let mut passed_headers = Lines::default();
    let headers = Headers::read(head.headers, &mut passed_headers);
    let mut exchange = Exchange::begin(gateway, watch, headers.request_id());
    let route = Route::find(head.path);
    exchange.dialect = match route {
        Some(route) => route.api.dialect(),
        None if headers.anthropic_version.is_some() => Dialect::Anthropic,
        None => Dialect::OpenAi,
    };
    let Some(route) = route.filter(|_| head.method == Method::POST) else {
        return Err(match list_models(&mut exchange, head, &headers) {
            Ok(body) => exchange.answer(Reply::json(StatusCode::OK, &body), Outcome::OK),
            Err(rejection) => exchange.reject(&rejection),
        });
    };
    exchange.record.route = route.path;
    match screen(&mut exchange, route, &headers, head.length) {
        Ok(terms) => Ok(Visit { exchange, terms, passed_headers }),
        Err(rejection) => Err(exchange.reject(&rejection)),
    }
}

impl Visit {
    pub async fn read(&mut self, upload: &mut impl Upload) -> Result<(Bytes, Lease), Rejection> {
        let (terms @ Terms { plan, caller, .. }, exchange) = (&self.terms, &mut *self.exchange);
        let (gateway, limits) = (&exchange.gateway, &plan.config.http);
        let mut lease = Lease::new(limits, &gateway.buffered, &caller.buffered, plan.tenants > 1);
        let (alarm, began) = (&mut exchange.alarm, exchange.record.began);
        match body::read(upload, limits, alarm, began, &mut lease).await {
            Ok(body) => Ok((body, lease)),
            Err(Rejection::OutOfBuffer { .. }) => {
                let (pools, class) = (terms.reachable_pools(), terms.class());
                let wait = gateway.desk.decide(|admission, now| {
                    admission.retry_after_unread(now, caller.id, class, &pools)
                });
                Err(Rejection::OutOfBuffer { retry_after: Some(wait) })
            }
            Err(other) => Err(other),
        }
    }

    /// Dropping this is what a disconnect does.
    pub async fn answer(self, read: Result<(Bytes, Lease), Rejection>) -> Reply {
        let Self { mut exchange, terms, passed_headers: headers } = self;
        let Route { api, path } = terms.route;
        let answered = async {
            let (body, _lease) = read?;
            let (turn, body, hide_usage) = admit(&mut exchange, terms, body).await?;
            let outbound = Outbound { turn, path, headers, body, _lease };
            Ok((forward(&mut exchange, outbound).await?, hide_usage))
        };
        match answered.await {
            Ok(((status, headers, link), hide_usage)) => {
                Relay::start(api, hide_usage, exchange, status, headers, link)
            }
            Err(rejection) => exchange.reject(&rejection),
        }
    }
}

fn identify(
    exchange: &mut Exchange,
    plan: &Plan,
    headers: &Headers,
) -> Result<Arc<Caller>, Rejection> {
    if exchange.gateway.lifecycle.phase() == Phase::Draining {
        return Err(Rejection::Draining);
    }
    let caller = plan.authenticate(headers).ok_or(Rejection::InvalidKey)?;
    exchange.record.caller = Some(caller.clone());
    Ok(caller.clone())
}

/// Refuses what can be refused with the body unread.
fn screen(
    exchange: &mut Exchange,
    route: Route,
    headers: &Headers,
    length: Option<u64>,
) -> Result<Terms, Rejection> {
    let plan = exchange.gateway.plan.load_full();
    let caller = identify(exchange, &plan, headers)?;
    let wishes = Wishes::read(headers, &plan.config, caller.class)?;
    let terms = Terms { route, plan, caller, wishes };
    exchange.record.class = Some(terms.class().clone());

    let limit = terms.plan.config.http.max_body_bytes;
    if length.is_some_and(|length| length > limit.0) {
        return Err(Rejection::BodyTooLarge(limit));
    }
    if length.is_none_or(|length| length > SMALL_BODY) {
        let (pools, bytes) = (terms.reachable_pools(), length.unwrap_or(0));
        let refusal = exchange.gateway.desk.decide(|admission, now| {
            admission.precheck(now, terms.caller.id, terms.class(), &pools, bytes)
        });
        refusal.map_or(Ok(()), Err)?;
    }
    Ok(terms)
}

/// Hands the request to admission. Also returns the body to send, and whether the reply will carry
/// usage that the client did not ask for.
async fn admit(
    exchange: &mut Exchange,
    terms: Terms,
    body: Bytes,
) -> Result<(Turn, Vec<Bytes>, bool), Rejection> {
    let (Terms { route, plan, caller, wishes }, class) = (&terms, terms.class());
    let gateway = &exchange.gateway;
    let inspection = inspect(route.api, &body)?;
    let (pool, model) = plan.route(caller, inspection.model.as_deref())?;
    exchange.record.pool = Some(pool.name.clone());
    exchange.record.model = model.clone();
    let isolate = pool.config.isolate_prefix_cache
        && route.api.generates()
        && route.api.dialect() != Dialect::Tgi;
    let salt = inspection.cache_salt.as_deref().or(isolate.then_some(""));
    let salt = salt.map(|salt| scoped_salt(&caller.tenant, salt));
    let prefix = match route.api.generates() {
        true => Prefix::of_text(FixedState::default().hash_one((&model, salt)), &inspection.prompt),
        false => Prefix::default(),
    };
    let mut arrival = Arrival {
        key: caller.id,
        pool: pool.id,
        class,
        model: model.as_deref().unwrap_or_default(),
        shape: inspection.shape,
        prefix,
        bytes: body.len() as u64,
        streamed: inspection.streamed,
        max_wait: wishes.max_wait,
        is_retry: wishes.is_retry,
        payment: Payment::Local,
    };
    let shared_quota = match gateway.store.as_ref().zip(caller.accounts.as_deref()) {
        Some((store, accounts)) => {
            let hold = Hold::new(
                store.clone(),
                caller.id,
                accounts.clone(),
                plan.config.mode == Mode::Enforce,
            );
            Box::pin(pay(exchange.hold.insert(Box::new(hold)), gateway, &mut arrival)).await?
        }
        None => None,
    };
    let (turn, quota) = gateway.desk.arrive(arrival);
    exchange.record.quota = shared_quota.unwrap_or(quota);
    exchange.ticket = turn.ticket();
    let hide_usage = inspection.usage_switch.as_ref().is_some_and(|switch| !switch.is_on);
    Ok((turn, rewrite(&body, &inspection, salt), hide_usage))
}

/// Reserves from the buckets that gateways share. Returns what is left in them.
async fn pay(
    hold: &mut Hold,
    gateway: &Gateway,
    arrival: &mut Arrival<'_>,
) -> Result<Option<Quota>, Rejection> {
    let price = hold
        .has_buckets()
        .then(|| gateway.desk.decide(|admission, _| admission.token_estimate(arrival)));
    let Some((prompt, reserve)) = price.flatten() else { return Ok(None) };
    let (payment, quota) = hold.reserve(prompt, reserve).await?;
    arrival.payment = payment;
    Ok(quota)
}

/// `GET /v1/models` and `/v1/models/{id}`, answered from what the key may use.
#[cold]
fn list_models(
    exchange: &mut Exchange,
    head: &Head,
    headers: &Headers,
) -> Result<serde_json::Value, Rejection> {
    let rest = head.path.strip_prefix(MODELS).filter(|_| head.method == Method::GET);
    let wanted = match rest.ok_or(Rejection::UnknownRoute)? {
        "" => None,
        rest => Some(rest.strip_prefix('/').ok_or(Rejection::UnknownRoute)?),
    };
    let plan = exchange.gateway.plan.load_full();
    let mut models = plan.models(identify(exchange, &plan, headers)?.as_ref());
    exchange.record.route = MODELS;
    let Some(wanted) = wanted else { return Ok(json!({"object": "list", "data": models})) };
    let wanted = percent_encoding::percent_decode_str(wanted).decode_utf8_lossy();
    let at = models.iter().position(|model| model["id"] == *wanted);
    // Engines keep control routes under this path, and those are not models.
    at.map(|at| models.swap_remove(at)).ok_or(Rejection::ModelNotFound)
}
