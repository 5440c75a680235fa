//! Reads request bodies within bounds on size, total memory and time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use anteroom_config::Http;
use bytes::{Bytes, BytesMut};

use crate::alarm::Alarm;
use crate::rejection::Rejection;

/// The bytes of request bodies now in memory.
#[derive(Default)]
pub struct Buffered(AtomicU64);

impl Buffered {
    pub fn bytes(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A share of the gateway's [`Buffered`] and of a tenant's, returned on drop.
pub struct Lease {
    budgets: [(Arc<Buffered>, u64); 2],
    bytes: u64,
}

impl Lease {
    /// Beside other tenants, one may hold half of the memory, or one body if that is more.
    pub fn new(
        limits: &Http,
        total: &Arc<Buffered>,
        tenant: &Arc<Buffered>,
        has_neighbours: bool,
    ) -> Self {
        let all = limits.max_buffered_bytes.0;
        let own = if has_neighbours { (all / 2).max(limits.max_body_bytes.0) } else { all };
        Self { budgets: [(total.clone(), all), (tenant.clone(), own)], bytes: 0 }
    }

    fn check_room(&self, bytes: u64) -> Result<(), Rejection> {
        let fits =
            self.budgets.iter().all(|(used, most)| used.bytes().saturating_add(bytes) <= *most);
        fits.then_some(()).ok_or(Rejection::OutOfBuffer { retry_after: None })
    }

    fn grow(&mut self, bytes: u64) -> Result<(), Rejection> {
        self.bytes += bytes;
        self.budgets.iter().for_each(|(used, _)| _ = used.0.fetch_add(bytes, Relaxed));
        self.check_room(0)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budgets.iter().for_each(|(used, _)| _ = used.0.fetch_sub(self.bytes, Relaxed));
    }
}

/// A body that has yet to be read.
pub trait Upload {
    /// How much is still to come, if the client has said.
    fn bytes_left(&self) -> Option<u64>;

    /// Appends what comes next. Returns whether more may follow.
    fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        body: &mut BytesMut,
    ) -> Poll<Result<bool, Rejection>>;
}

/// Memory is counted as it arrives, so a large `Content-Length` alone holds none of it.
pub async fn read(
    upload: &mut impl Upload,
    limits: &Http,
    alarm: &mut Alarm,
    began: Instant,
    lease: &mut Lease,
) -> Result<Bytes, Rejection> {
    lease.check_room(upload.bytes_left().unwrap_or(0))?;
    let mut body = BytesMut::new();
    let collect = poll_fn(|context| {
        loop {
            let has_more = ready!(upload.poll_append(context, &mut body))?;
            if body.len() as u64 > limits.max_body_bytes.0 {
                return Poll::Ready(Err(Rejection::BodyTooLarge(limits.max_body_bytes)));
            }
            lease.grow(body.len() as u64 - lease.bytes)?;
            if !has_more {
                return Poll::Ready(Ok(()));
            }
        }
    });
    let timeout = limits.body_timeout;
    let collected = alarm.within((began + timeout.0).into(), pin!(collect)).await;
    collected.ok_or(Rejection::SlowBody(timeout))??;
    Ok(body.freeze())
}
