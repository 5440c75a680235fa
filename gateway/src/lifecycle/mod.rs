//! One authenticated request, from its headers to its outcome. It works on `http` types and knows
//! no socket, so any caller can run one.
//!
//! A request is one future. Dropping it, at any point, is how a request is cancelled: the
//! [`Permit`](crate::scheduler::Permit) settles the charge and the [`Record`] logs the outcome.

mod attempt;
mod body;
mod headers;
mod options;
mod prepare;
mod rejection;
mod relay;
mod reply;
mod routing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anteroom_protocol::Route;
use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Body;
use tower_http::BoxError;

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

/// Backends that may decline one request before it is refused.
const MAX_DECLINES: usize = 4;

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
        let mut request = Prepared::new(call, body, record)?;
        let arrival = request.arrival(&caller, &options);
        let mut permit = self.scheduler.admit(&caller.key, arrival, record).await?;

        let mut declines = 0;
        loop {
            match attempt(&mut request, &mut permit, reply).await {
                Attempt::Done => return Ok(()),
                Attempt::Failed(rejection) => return Err(rejection),
                Attempt::Declined(reason) => {
                    declines += 1;
                    if declines == MAX_DECLINES {
                        return Err(permit.give_up(reason).into());
                    }
                    permit.requeue().await?;
                }
            }
        }
    }
}
