//! The path of one request, from its headers to the start of its reply.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_admission::{Arrival, Payment, PoolId, Prefix, Quota};
use anteroom_config::Mode;
use bytes::Bytes;
use foldhash::fast::FixedState;
use http::request::Parts;
use http::{Method, Request};
use hyper::body::Incoming;
use serde_json::json;

use crate::desk::Turn;
use crate::exchange::{Exchange, Outcome};
use crate::forward::{Outbound, forward};
use crate::inbound::body::{Lease, Upload};
use crate::inbound::headers::{Headers, Wishes};
use crate::inbound::inspect::inspect;
use crate::inbound::rewrite::{rewrite, scoped_salt};
use crate::inbound::route::{Dialect, MODELS, Route};
use crate::plan::{Caller, Plan};
use crate::process::{Phase, Watch};
use crate::rejection::{Rejection, json_response};
use crate::reply::{Relay, Reply};
use crate::sharing::Hold;
use crate::state::Gateway;

/// A body up to this size costs less to read than to think about.
const SMALL_BODY: u64 = 16 << 10;

/// A request whose headers are in order.
struct Visit {
    route: Route,
    plan: Arc<Plan>,
    caller: Arc<Caller>,
    wishes: Wishes,
    passed_headers: Vec<u8>,
}

impl Visit {
    fn class(&self) -> &Arc<str> {
        &self.plan.classes[self.wishes.class]
    }

    fn reachable_pools(&self) -> Vec<PoolId> {
        self.plan.reachable(&self.caller).map(|pool| pool.id).collect()
    }
}

pub async fn handle(gateway: Arc<Gateway>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    let headers = Headers::read(&head.headers);
    let mut upload = Upload::new(body, headers.expect.is_some());
    let mut exchange = Exchange::begin(gateway, Watch::current(), headers.request_id);
    let route = Route::find(head.uri.path());
    exchange.dialect = match route {
        Some(route) => route.api.dialect(),
        None if headers.anthropic_version.is_some() => Dialect::Anthropic,
        None => Dialect::OpenAi,
    };
    let Some(route) = route.filter(|_| head.method == Method::POST) else {
        return match list_models(&mut exchange, &head, &headers) {
            Ok(body) => exchange.answer(json_response(&body), Outcome::OK),
            Err(rejection) => exchange.reject(&rejection),
        };
    };
    exchange.record.route = route.path;
    let visit = screen(&mut exchange, route, headers, upload.declared_length());
    // Emptied, the map lets go of the connection's buffer, and is used again for the reply.
    let mut reply_headers = head.headers;
    reply_headers.clear();
    drop(head.uri);
    let answered = async {
        let (outbound, hide_usage) = admit(&mut exchange, visit?, &mut upload).await?;
        Ok((forward(&mut exchange, outbound, &mut reply_headers).await?, hide_usage))
    };
    match answered.await {
        Ok(((status, link), hide_usage)) => {
            Relay::start(route.api, hide_usage, exchange, status, reply_headers, link)
        }
        Err(rejection) => exchange.reject(&rejection),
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
    headers: Headers,
    length: Option<u64>,
) -> Result<Visit, Rejection> {
    let plan = exchange.gateway.plan.load_full();
    let caller = identify(exchange, &plan, &headers)?;
    let wishes = Wishes::read(&headers, &plan.config, caller.class)?;
    let visit = Visit { route, plan, caller, wishes, passed_headers: headers.passed };
    exchange.record.class = Some(visit.class().clone());

    let limit = visit.plan.config.http.max_body_bytes;
    if length.is_some_and(|length| length > limit.0) {
        return Err(Rejection::BodyTooLarge(limit));
    }
    if length.is_none_or(|length| length > SMALL_BODY) {
        let (pools, bytes) = (visit.reachable_pools(), length.unwrap_or(0));
        let refusal = exchange.gateway.desk.decide(|admission, now| {
            admission.screen(now, visit.caller.id, visit.class(), &pools, bytes)
        });
        refusal.map_or(Ok(()), Err)?;
    }
    Ok(visit)
}

/// Reads the request and hands it to admission. Also says whether the reply will carry usage
/// that the client did not ask for.
async fn admit(
    exchange: &mut Exchange,
    visit: Visit,
    upload: &mut Upload,
) -> Result<(Outbound, bool), Rejection> {
    let (Visit { route, plan, caller, wishes, .. }, class) = (&visit, visit.class());
    let (gateway, limits) = (&exchange.gateway, &plan.config.http);
    let lease = Lease::new(limits, &gateway.buffered, &caller.buffered, plan.tenants > 1);
    let read = upload.read(limits, &mut exchange.alarm, exchange.record.began, lease).await;
    let (body, lease) = read.map_err(|rejection| match rejection {
        Rejection::OutOfBuffer { .. } => {
            let pools = visit.reachable_pools();
            let wait = gateway
                .desk
                .decide(|admission, now| admission.come_back(now, caller.id, class, &pools));
            Rejection::OutOfBuffer { retry_after: Some(wait) }
        }
        other => other,
    })?;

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
    // A small body is a view of its connection's buffer, all of which it would hold while it waits.
    let is_view = matches!(turn, Turn::Wait(..)) && body.len() as u64 <= SMALL_BODY;
    let own = is_view.then(|| Bytes::copy_from_slice(&body));
    let body = rewrite(own.as_ref().unwrap_or(&body), &inspection, salt);
    Ok((
        Outbound { turn, path: route.path, headers: visit.passed_headers, body, _lease: lease },
        hide_usage,
    ))
}

/// Reserves from the buckets that gateways share. Returns what is left in them.
async fn pay(
    hold: &mut Hold,
    gateway: &Gateway,
    arrival: &mut Arrival<'_>,
) -> Result<Option<Quota>, Rejection> {
    let price =
        hold.has_buckets().then(|| gateway.desk.decide(|admission, _| admission.price(arrival)));
    let Some((prompt, reserve)) = price.flatten() else { return Ok(None) };
    let (payment, quota) = hold.reserve(prompt, reserve).await?;
    arrival.payment = payment;
    Ok(quota)
}

/// `GET /v1/models` and `/v1/models/{id}`, answered from what the key may use.
#[cold]
fn list_models(
    exchange: &mut Exchange,
    head: &Parts,
    headers: &Headers,
) -> Result<serde_json::Value, Rejection> {
    let rest = head.uri.path().strip_prefix(MODELS).filter(|_| head.method == Method::GET);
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
