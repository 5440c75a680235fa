//! One authenticated request, from its headers to its outcome. It works on `http` types and knows
//! no socket, so any caller can run one.
//!
//! A request is one future. Dropping it, at any point, is how a request is cancelled: the
//! [`Permit`](crate::scheduler::Permit) settles the charge and the [`Record`] logs the outcome.

mod answer;
mod attempt;
mod body;
mod headers;
mod options;
mod prepare;
mod rejection;
mod reply;
mod routing;
mod stream;
#[cfg(test)]
mod tests;
mod whole;

use std::sync::Arc;

use anteroom_protocol::Route;
use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Body;
use tower_http::BoxError;

use self::answer::Answer;
use self::attempt::{Attempt, attempt};
pub use self::body::BodyMemory;
use self::options::Options;
use self::prepare::Prepared;
pub use self::rejection::Rejection;
use self::reply::Reply;
pub use self::reply::{ReplyBody, json_response, whole_body};
pub use self::routing::{Caller, Pool, RoutingTable};
use crate::scheduler::Scheduler;
use crate::telemetry::Record;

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
            reply.flush().await;
        })
        .await
    }

    async fn serve(
        &self,
        call: Call,
        body: impl Body<Data = Bytes, Error: Into<BoxError>>,
        record: &mut Record,
        reply: &mut Reply,
    ) -> Result<(), Rejection> {
        let options = Options::read(&call)?;
        record.class = Some(options.class.clone());
        let body = Box::pin(body::read(self, &call, &options.class, body)).await?;

        let caller = call.caller.clone();
        let mut request = Prepared::new(call, &options, body, record)?;
        let arrival = request.arrival(&caller, &options);
        let mut permit = self.scheduler.admit(&caller.key, arrival, record).await?;

        let mut answer = Answer::default();
        let rejection = loop {
            let granted = match attempt(&mut request, &mut answer, &mut permit, reply).await {
                Attempt::Done => return Ok(()),
                Attempt::Failed(rejection) => break rejection,
                Attempt::Declined(reason) if !answer.may_requeue(reason) => {
                    Err(permit.give_up(reason))
                }
                Attempt::Declined(reason) => {
                    Box::pin(reply.keep_alive(permit.requeue(reason))).await
                }
                Attempt::Interrupted(cut) => match answer.after(cut, &request) {
                    Ok(resumption) => Box::pin(reply.keep_alive(permit.resume(resumption))).await,
                    Err(rejection) => break rejection,
                },
            };
            if let Err(denial) = granted {
                break answer.denied(denial);
            }
        };
        if !answer.is_chargeable(&rejection, &request, reply) {
            permit.waive_tokens();
        }
        Err(rejection)
    }
}
