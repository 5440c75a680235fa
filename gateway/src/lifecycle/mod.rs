//! One authenticated request, from its headers to its outcome. It works on `http` types and knows
//! no socket, so any caller can run one.
//!
//! A request is one future. Dropping it, at any point, is how a request is cancelled: the
//! [`Permit`](crate::scheduler::Permit) settles the charge and the [`Record`] logs the outcome.

mod answer;
mod attempt;
mod body;
mod budget;
mod caller;
mod headers;
mod listing;
mod names;
mod options;
mod outgoing;
mod prepare;
mod rejection;
mod reply;
mod routing;
mod stored;
mod stream;
#[cfg(test)]
mod tests;
mod whole;

use std::sync::Arc;

use anteroom_admission::{Payment, Reason, Refusal};
use anteroom_protocol::Route;
use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Body;
use tower_http::BoxError;

use self::answer::Answer;
use self::attempt::{Attempt, attempt};
pub use self::body::{BodyMemory, read_small};
pub use self::caller::{Caller, Origin, Tenancy};
pub use self::headers::exposed as exposed_headers;
use self::options::Options;
pub use self::options::{CLASS, RETRY_COUNT};
use self::prepare::{Prepared, Source};
pub use self::rejection::Rejection;
use self::reply::Reply;
pub use self::reply::{BrokeOff, ReplyBody, file_response, json_response, whole_body};
pub use self::routing::{Pool, RoutingTable};
use crate::scheduler::Scheduler;
use crate::telemetry::{Outcome, Record};

/// An authenticated request to an inference route, less its body.
pub struct Call {
    pub caller: Arc<Caller>,
    pub route: Route,
    pub routing: Arc<RoutingTable>,
    pub headers: HeaderMap,
}

/// What all requests share.
pub struct Lifecycle {
    pub scheduler: Arc<Scheduler>,
    pub body_memory: Arc<BodyMemory>,
    /// A request holds one from when it first gets a backend, so that no later leg lacks a descriptor.
    pub backend_connections: tokio::sync::Semaphore,
    /// The latest table, for a request that its own has failed. A reload holds the lock from start to end.
    pub routing: tokio::sync::RwLock<Arc<RoutingTable>>,
}

impl Lifecycle {
    /// Returns when the reply begins. The request runs on as the reply's body is read.
    pub async fn respond<B>(
        self: Arc<Self>,
        call: Call,
        body: B,
        mut record: Box<Record>,
    ) -> Response<ReplyBody>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (api, key) = (call.route.api, call.caller.key.id());
        Reply::produce(api, move |mut reply| async move {
            if let Err(rejection) = self.serve(call, body, &mut record, &mut reply).await {
                record.quota = self.scheduler.local_quota(key).unwrap_or(record.quota);
                reply.fail(&rejection, &mut record);
            }
            // The request's slot is free and its outcome counted before the client has the last byte.
            drop(record);
            reply.finish().await;
        })
        .await
    }

    /// Tries the request's destinations in turn, until one does not refuse it for lack of capacity.
    async fn serve(
        &self,
        mut call: Call,
        body: impl Body<Data = Bytes, Error: Into<BoxError>>,
        record: &mut Record,
        reply: &mut Reply,
    ) -> Result<(), Rejection> {
        let options = Options::read(&call)?;
        record.class = Some(options.class.clone());
        let (body, allocation) = Box::pin(body::read(self, &call, &options.class, body)).await?;
        let headers =
            headers::for_backend(&std::mem::take(&mut call.headers), call.route.api, record);
        let mut source = Box::new(Source { body, headers, allocation });

        let (mut tried, mut first_refusal, mut has_looked_again) = (Vec::new(), None, false);
        loop {
            let mut request = match Prepared::new(&call, &options, &source, &tried, record) {
                Ok(Some(request)) => request,
                // A backend that has only just been added may turn out to have the model.
                Err(unknown)
                    if unknown.is_unserved() && !std::mem::replace(&mut has_looked_again, true) =>
                {
                    self.refresh(&mut call).await;
                    Box::pin(call.routing.probed()).await;
                    continue;
                }
                Ok(None) => return Err(first_refusal.unwrap_or(Rejection::Unserved)),
                Err(rejection) => return Err(first_refusal.unwrap_or(rejection)),
            };
            request.source = Some(source);
            let Err(rejection) =
                self.run(&call.caller, &options, &mut request, record, reply).await
            else {
                return Ok(());
            };
            let may_move = rejection.is_unserved() && !reply.has_begun();
            source = match request.source.take().filter(|_| may_move) {
                Some(source) if self.refresh(&mut call).await || request.has_fallback => source,
                _ => return Err(first_refusal.filter(|_| may_move).unwrap_or(rejection)),
            };
            tried.push(request.destination());
            first_refusal.get_or_insert(rejection);
            (record.backend, record.settlement) = Default::default();
            Box::pin(self.scheduler.settled()).await;
        }
    }

    /// Gives the call the latest routing table. Returns whether that is another.
    async fn refresh(&self, call: &mut Call) -> bool {
        let latest = self.routing.read().await.clone();
        !Arc::ptr_eq(&std::mem::replace(&mut call.routing, latest), &call.routing)
    }

    /// Runs the request in one pool, over as many legs as that takes.
    async fn run(
        &self,
        caller: &Caller,
        options: &Options,
        request: &mut Prepared,
        record: &mut Record,
        reply: &mut Reply,
    ) -> Result<(), Rejection> {
        budget::check(caller, options.mode, record)?;
        let mut arrival = request.arrival(caller, options, record.waited.as_secs_f64());
        if record.dry_run == Some(Outcome::BUDGET_EXHAUSTED) {
            arrival.payment = Payment::Refused(Refusal::forever(Reason::Budget));
        }
        let mut permit = self.scheduler.admit(&caller.key, arrival, record).await?;
        let _connection =
            self.backend_connections.try_acquire().map_err(|_| Rejection::briefly_full())?;
        let record = &mut *permit.record();
        if !record.waited.is_zero() {
            // Others may have used up a budget while it waited.
            budget::check(caller, options.mode, record)?;
        }
        record.watcher.iter().for_each(|watcher| watcher.started(record));

        let mut answer = Answer::default();
        let rejection = loop {
            permit
                .record()
                .begin_attempt(request.source.as_mut().map(|source| &mut source.headers));
            let attempted = attempt(request, &mut answer, &mut permit, reply).await;
            let result = attempted.result(permit.record().outcome);
            permit.record().end_step(result);
            let granted = match attempted {
                Attempt::Done => return Ok(()),
                Attempt::Failed(rejection) => break rejection,
                Attempt::Declined(reason) if !answer.may_requeue(reason) => {
                    Err(permit.give_up(reason))
                }
                Attempt::Declined(reason) => {
                    Box::pin(reply.keep_alive(permit.requeue(reason))).await
                }
                Attempt::Interrupted(cut) => match answer.after(cut, request) {
                    Ok(resumption) => Box::pin(reply.keep_alive(permit.resume(resumption))).await,
                    Err(rejection) => break rejection,
                },
            };
            if let Err(denial) = granted {
                break answer.denied(denial);
            }
        };
        if !answer.is_chargeable(&rejection, request, reply) {
            permit.waive_tokens();
        }
        Err(rejection)
    }
}
