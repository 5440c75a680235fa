//! Reads request bodies within bounds on size, total memory and time.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anteroom_config::Http;
use bytes::{Bytes, BytesMut};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;

use crate::alarm::Alarm;
use crate::rejection::Rejection;

/// How long an unwanted body is read and thrown away. Closing on a client that is still sending
/// resets the connection, and most clients then never see the reply.
const LINGER: Duration = Duration::from_secs(5);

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

/// A body that has yet to be read. If it never is, it is discarded in the background.
pub struct Upload {
    body: Option<Incoming>,
    /// The client sends nothing until asked, which the first read does.
    awaits_continue: bool,
}

impl Upload {
    pub fn new(body: Incoming, awaits_continue: bool) -> Self {
        Self { body: Some(body), awaits_continue }
    }

    pub fn declared_length(&self) -> Option<u64> {
        self.body.as_ref()?.size_hint().exact()
    }

    /// Memory is counted as it arrives, so a large `Content-Length` alone holds none of it.
    pub async fn read(
        &mut self,
        limits: &Http,
        alarm: &mut Alarm,
        began: Instant,
        mut lease: Lease,
    ) -> Result<(Bytes, Lease), Rejection> {
        let declared = self.declared_length().unwrap_or(0);
        lease.check_room(declared)?;
        self.awaits_continue = false;

        let (mut first, mut joined) = (Bytes::new(), BytesMut::new());
        let collect = async {
            while let Some(body) = self.body.as_mut().filter(|body| !body.is_end_stream()) {
                let Some(frame) = body.frame().await else { break };
                let frame = frame.map_err(|_| Rejection::BrokenBody)?;
                let Ok(data) = frame.into_data() else { continue };
                let size = data.len() as u64;
                if lease.bytes + size > limits.max_body_bytes.0 {
                    return Err(Rejection::BodyTooLarge(limits.max_body_bytes));
                }
                lease.grow(size)?;
                if size == declared {
                    first = data;
                } else {
                    joined.reserve(declared.saturating_sub(joined.len() as u64) as usize);
                    joined.extend_from_slice(&data);
                }
            }
            Ok(())
        };
        let timeout = limits.body_timeout;
        let collected = alarm.within((began + timeout.0).into(), pin!(collect)).await;
        collected.ok_or(Rejection::SlowBody(timeout))??;
        self.body = None;
        Ok((if joined.is_empty() { first } else { joined.freeze() }, lease))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let unread = self.body.take().filter(|body| !body.is_end_stream() && !self.awaits_continue);
        if let Some(mut body) = unread {
            let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(LINGER, discard));
        }
    }
}
