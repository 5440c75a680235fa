//! Reads request bodies within bounds on size, total memory and time.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anteroom_config::{ByteSize, Http};
use bytes::{Bytes, BytesMut};
use http_body::Body;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tower_http::BoxError;
use tower_http::timeout::{DeadlineBody, TimeoutError};

use super::{Call, Lifecycle, Rejection};

/// Up to this size, reading a body costs less than asking admission whether it is worth reading.
const SMALL_BODY: u64 = 16 << 10;

/// Counts the bytes of request bodies in memory, for the gateway or for one tenant.
#[derive(Default)]
pub struct BodyMemory(AtomicU64);

impl BodyMemory {
    pub fn bytes(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// One body's bytes in the gateway's [`BodyMemory`] and its tenant's, given back on drop.
pub struct Allocation {
    /// Each with its limit.
    budgets: [(Arc<BodyMemory>, u64); 2],
    bytes: u64,
}

impl Allocation {
    /// Beside other tenants, one may hold half of the memory, or one body if that is more.
    fn new(total: &Arc<BodyMemory>, call: &Call) -> Self {
        let limits = &call.routing.config.http;
        let all = limits.max_buffered_bytes.0;
        let own =
            if call.routing.tenants > 1 { (all / 2).max(limits.max_body_bytes.0) } else { all };
        Self {
            budgets: [(total.clone(), all), (call.caller.tenant.body_memory.clone(), own)],
            bytes: 0,
        }
    }

    fn has_room_for(&self, bytes: u64) -> bool {
        self.budgets.iter().all(|(used, limit)| used.bytes().saturating_add(bytes) <= *limit)
    }

    /// Whether half of both budgets is free. Bodies are kept for running streams only while it is, so that
    /// those never crowd out new requests.
    pub fn is_half_free(&self) -> bool {
        self.budgets.iter().all(|(used, limit)| used.bytes() <= limit / 2)
    }

    /// Returns whether both budgets still hold.
    pub fn grow(&mut self, bytes: u64) -> bool {
        self.bytes += bytes;
        self.budgets.iter().for_each(|(used, _)| _ = used.0.fetch_add(bytes, Relaxed));
        self.has_room_for(0)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.budgets.iter().for_each(|(used, _)| _ = used.0.fetch_sub(self.bytes, Relaxed));
    }
}

/// Refuses a large body unread if its request would be refused whatever it says. Memory is counted
/// as the body arrives, so a large `Content-Length` alone holds none of it.
pub async fn read(
    Lifecycle { scheduler, body_memory, .. }: &Lifecycle,
    call: &Call,
    class: &str,
    body: impl Body<Data = Bytes, Error: Into<BoxError>>,
) -> Result<(Bytes, Allocation), Rejection> {
    let (limits, key) = (&call.routing.config.http, call.caller.key.id());
    let pools = || call.routing.reachable_pools(&call.caller);
    let declared = body.size_hint().exact();
    let length = declared.unwrap_or(0);
    if length > limits.max_body_bytes.0 {
        return Err(Rejection::BodyTooLarge(limits.max_body_bytes));
    }
    if declared.is_none_or(|length| length > SMALL_BODY)
        && !call.route.api.is_light()
        && let Some(refusal) = scheduler.precheck(key, class, &pools(), length)
    {
        return Err(refusal.into());
    }

    let out_of_memory = || Rejection::Full(scheduler.retry_after_unread(key, class, &pools()));
    let mut allocation = Allocation::new(body_memory, call);
    if !allocation.has_room_for(length) {
        return Err(out_of_memory());
    }
    let body = Limited::new(body, limits.max_body_bytes.0 as usize);
    let mut body = pin!(DeadlineBody::new(limits.body_timeout.0, body));
    let mut whole = BytesMut::new();
    while let Some(frame) = body.frame().await {
        let data = frame
            .map_err(|error| explain(&error, limits.max_body_bytes, limits))?
            .into_data()
            .unwrap_or_default();
        if !allocation.grow(data.len() as u64) {
            return Err(out_of_memory());
        }
        whole.reserve((length as usize).saturating_sub(whole.len()));
        whole.extend_from_slice(&data);
    }
    Ok((whole.freeze(), allocation))
}

/// Reads the body of a request that the gateway answers itself.
pub async fn read_small(
    body: impl Body<Data = Bytes, Error: Into<BoxError>>,
    most: ByteSize,
    limits: &Http,
) -> Result<Bytes, Rejection> {
    let body = DeadlineBody::new(limits.body_timeout.0, Limited::new(body, most.0 as usize));
    Ok(body.collect().await.map_err(|error| explain(&error, most, limits))?.to_bytes())
}

fn explain(error: &BoxError, most: ByteSize, limits: &Http) -> Rejection {
    if error.is::<LengthLimitError>() {
        Rejection::BodyTooLarge(most)
    } else if error.is::<TimeoutError>() {
        Rejection::SlowBody(limits.body_timeout)
    } else {
        Rejection::BrokenBody
    }
}
