//! The path of one request, from its headers to the start of its reply.

use std::hash::BuildHasher;
use std::sync::Arc;

use anteroom_admission::{Arrival, Payment, Prefix, Quota};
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
use crate::inbound::headers::Wishes;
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

pub async fn handle(gateway: Arc<Gateway>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    let upload = Upload::new(body, &head.headers);
    let mut exchange = Exchange::begin(gateway, Watch::current(), &head.headers);
    let route = Route::find(head.uri.path());
    exchange.dialect = match route {
        Some(route) => route.api.dialect(),
        None if head.headers.contains_key("anthropic-version") => Dialect::Anthropic,
        None => Dialect::OpenAi,
    };
    let Some(route) = route.filter(|_| head.method == Method::POST) else {
        return match list_models(&mut exchange, &head) {
            Ok(body) => exchange.answer(json_response(&body), Outcome::OK),
            Err(rejection) => exchange.reject(&rejection),
        };
    };
    exchange.record.route = route.path;
    let answered = async {
        let (outbound, hide_usage) = admit(&mut exchange, route, head, upload).await?;
        forward(&mut exchange, outbound).await.map(|(reply, link)| (reply, link, hide_usage))
    };
    match answered.await {
        Ok((reply, link, hide_usage)) => Relay::start(route.api, hide_usage, exchange, reply, link),
        Err(rejection) => exchange.reject(&rejection),
    }
}

fn identify(exchange: &mut Exchange, plan: &Plan, head: &Parts) -> Result<Arc<Caller>, Rejection> {
    if exchange.gateway.lifecycle.phase() == Phase::Draining {
        return Err(Rejection::Draining);
    }
    let caller = plan.authenticate(&head.headers).ok_or(Rejection::InvalidKey)?;
    exchange.record.caller = Some(caller.clone());
    Ok(caller.clone())
}

/// Checks and reads the request and hands it to admission. Also says whether the reply will
/// carry usage that the client did not ask for.
async fn admit(
    exchange: &mut Exchange,
    route: Route,
    head: Parts,
    mut upload: Upload,
) -> Result<(Outbound, bool), Rejection> {
    let gateway = exchange.gateway.clone();
    let plan = gateway.plan.load_full();
    let caller = identify(exchange, &plan, &head)?;
    let wishes = Wishes::read(&head.headers, &plan.config, caller.class)?;
    let class = &plan.classes[wishes.class];
    exchange.record.class = Some(class.clone());

    let (limits, length) = (&plan.config.http, upload.declared_length());
    if length.is_some_and(|length| length > limits.max_body_bytes.0) {
        return Err(Rejection::BodyTooLarge(limits.max_body_bytes));
    }
    let reachable = || plan.reachable(&caller).map(|pool| pool.id).collect::<Vec<_>>();
    if length.is_none_or(|length| length > SMALL_BODY) {
        let (pools, bytes) = (reachable(), length.unwrap_or(0));
        let refusal = gateway
            .desk
            .decide(|admission, now| admission.screen(now, caller.id, class, &pools, bytes));
        refusal.map_or(Ok(()), Err)?;
    }
    let lease = Lease::new(limits, &gateway.buffered, &caller.buffered, plan.tenants > 1);
    let (body, lease) = upload.read(limits, lease).await.map_err(|rejection| match rejection {
        Rejection::OutOfBuffer { .. } => {
            let pools = reachable();
            let wait = gateway
                .desk
                .decide(|admission, now| admission.come_back(now, caller.id, class, &pools));
            Rejection::OutOfBuffer { retry_after: Some(wait) }
        }
        other => other,
    })?;

    let inspection = inspect(route.api, &body)?;
    let (pool, model) = plan.route(&caller, inspection.model.as_deref())?;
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
            Box::pin(pay(exchange.hold.insert(Box::new(hold)), &gateway, &mut arrival)).await?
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
        Outbound { turn, path: route.path, headers: head.headers, body, _lease: lease },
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
fn list_models(exchange: &mut Exchange, head: &Parts) -> Result<serde_json::Value, Rejection> {
    let rest = head.uri.path().strip_prefix(MODELS).filter(|_| head.method == Method::GET);
    let wanted = match rest.ok_or(Rejection::UnknownRoute)? {
        "" => None,
        rest => Some(rest.strip_prefix('/').ok_or(Rejection::UnknownRoute)?),
    };
    let plan = exchange.gateway.plan.load_full();
    let mut models = plan.models(identify(exchange, &plan, head)?.as_ref());
    exchange.record.route = MODELS;
    let Some(wanted) = wanted else { return Ok(json!({"object": "list", "data": models})) };
    let wanted = percent_encoding::percent_decode_str(wanted).decode_utf8_lossy();
    let at = models.iter().position(|model| model["id"] == *wanted);
    // Engines keep control routes under this path, and those are not models.
    at.map(|at| models.swap_remove(at)).ok_or(Rejection::ModelNotFound)
}
