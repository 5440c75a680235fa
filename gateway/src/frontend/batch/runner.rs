//! Watches the store for unfinished batches, and keeps a lane going for those whose turn it is.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anteroom_store::{Batch, LEASE, Status, Store, Time, now, rfc3339, timed};
use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::backlog::Pace;
use super::budgets::Reservations;
use super::capacity::Capacity;
use super::lane::Lane;
use crate::frontend::Frontend;
use crate::lifecycle::Origin;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// In seconds. Several renewals fit in a lease.
const RENEW_INTERVAL: Time = 2;
/// The most unfinished batches that are looked at, in the order of their turns.
const MAX_OPEN: i64 = 1024;
/// Each tenant has a lane. It gets more, up to the first number, while there are fewer than the second in all.
const MAX_LANES: (usize, usize) = (8, 64);
/// Files that one gateway reads at a time.
const VALIDATIONS: usize = 2;
/// Batches that the dashboard shows.
const RECENT: i64 = 20;

pub struct Runner {
    pub(super) frontend: Arc<Frontend>,
    pub(super) store: Arc<Store>,
    /// Rows take from this until their result is written.
    pub(super) capacity: Arc<Capacity>,
    pub(super) reservations: Arc<Reservations>,
    pub(super) validations: Semaphore,
    view: Mutex<View>,
}

/// The batches of all gateways at the latest poll.
#[derive(Clone, Default)]
pub struct View {
    pub rows_left: i64,
    /// Those whose pace would miss their window.
    pub late: usize,
    pub recent: Arc<[Value]>,
}

struct Running {
    lane: Arc<Lane>,
    /// Dropping this ends the lane.
    updates: Option<watch::Sender<Batch>>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct State {
    lanes: HashMap<String, Running>,
    paces: HashMap<String, Pace>,
    /// By key, the fraction of a row by which it has fallen behind and that has not been reported.
    unreported: HashMap<(Origin, String, String), f64>,
    polled_at: Option<Instant>,
    renewed_at: Time,
    failed_at: Time,
}

impl Runner {
    pub fn new(frontend: Arc<Frontend>, store: Arc<Store>, max_capacity: u32) -> Arc<Self> {
        let (capacity, reservations) = (Capacity::new(max_capacity), Arc::default());
        let (validations, view) = (Semaphore::new(VALIDATIONS), Mutex::default());
        Arc::new(Self { frontend, store, capacity, reservations, validations, view })
    }

    pub fn view(&self) -> View {
        self.view.lock().clone()
    }

    /// Runs until `stop`. It then writes the results that it has, and leaves its other rows to other gateways.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        let mut state = State::default();
        let polls = async {
            loop {
                // The exchange of usage reports a store that is down.
                if timed(self.poll(&mut state)).await.is_err() {
                    (state.failed_at, state.polled_at) = (now(), None);
                }
                let _ = timeout(POLL_INTERVAL, self.frontend.batch_changed.notified()).await;
            }
        };
        stop.run_until_cancelled(polls).await;
        for task in Vec::from_iter(state.lanes.into_values().map(|running| running.task)) {
            let _ = task.await;
        }
    }

    async fn poll(self: &Arc<Self>, state: &mut State) -> anteroom_store::Result<()> {
        let now = now();
        let open = self.store.open_batches(now, MAX_OPEN).await?;
        if !open.is_empty() && (now - state.renewed_at).abs() >= RENEW_INTERVAL {
            self.store.renew_lease(now + LEASE).await?;
            // After an outage, the other gateways get time to renew their leases too.
            if now - state.failed_at > LEASE {
                self.store.free_abandoned_rows(now).await?;
            }
            state.renewed_at = now;
        }
        if !open.is_empty() {
            self.reservations.gateways.store(self.store.gateways(now).await? as u64, Relaxed);
        }
        self.assign_lanes(now, state, &open);
        let late = self.report_backlog(now, state, &open);
        let recent = self.store.recent_batches(RECENT).await?;
        let recent = recent.iter().map(|batch| describe(now, batch, state.paces.get(&batch.id)));
        let rows_left = open.iter().map(Batch::rows_left).sum();
        *self.view.lock() = View { rows_left, late, recent: recent.collect() };
        Ok(())
    }

    fn assign_lanes(self: &Arc<Self>, now: Time, state: &mut State, open: &[Batch]) {
        let by_id: HashMap<_, _> = open.iter().map(|batch| (&batch.id, batch)).collect();
        let mut of_tenant = HashMap::<&str, usize>::default();
        state.lanes.retain(|_, running| !running.task.is_finished());
        for (id, running) in &mut state.lanes {
            match by_id.get(id).zip(running.updates.as_ref()) {
                Some((&batch, updates)) => {
                    updates.send_replace(batch.clone());
                    *of_tenant.entry(&batch.tenant).or_default() += 1;
                }
                None => running.updates = None,
            }
        }
        for batch in open {
            let (own, all) = (of_tenant.entry(&batch.tenant).or_default(), state.lanes.len());
            // A stopped batch only has to be wound up, so it does not wait for the running ones.
            let slack = if batch.is_stopped(now) { 2 } else { 1 };
            let has_room =
                *own < slack || (*own < slack * MAX_LANES.0 && all < slack * MAX_LANES.1);
            if has_room && !state.lanes.contains_key(&batch.id) {
                let (lane, updates) =
                    (Lane::new(self.clone(), batch), watch::Sender::new(batch.clone()));
                let task = tokio::spawn(lane.clone().run(updates.subscribe()));
                state
                    .lanes
                    .insert(batch.id.clone(), Running { lane, updates: Some(updates), task });
                *own += 1;
            }
        }
    }

    /// Counts this gateway's share of the rows by which batches have fallen behind since the last poll as
    /// demand that was not met. Returns how many batches are late.
    fn report_backlog(&self, now: Time, state: &mut State, open: &[Batch]) -> usize {
        let since =
            state.polled_at.replace(Instant::now()).map_or(Duration::ZERO, |at| at.elapsed());
        let uptime = self.frontend.lifecycle.scheduler.uptime();
        let gateways = self.reservations.gateways.load(Relaxed).max(1) as f64;
        let (mut paces, mut behind, mut late) = (HashMap::default(), HashMap::default(), 0);
        for batch in open.iter().filter(|batch| batch.status == Status::InProgress) {
            let mut pace = state.paces.remove(&batch.id).unwrap_or_default();
            // Rows that run count as done, or long rows would make every batch seem to stand still at first.
            let running = state.lanes.get(&batch.id).map_or(0, |it| it.lane.running.load(Relaxed));
            pace.observe(uptime, (batch.rows_left() as f64 - running as f64 * gateways).max(0.0));
            let shortfall = pace.shortfall((batch.expires_at - now) as f64);
            late += usize::from(shortfall > 0.0);
            // Summed by key, since a batch that ends early leaves its share to the key's others.
            let key = (Origin::named(&batch.key_origin), batch.tenant.clone(), batch.key.clone());
            let carried = state.unreported.remove(&key).unwrap_or(0.0);
            *behind.entry(key).or_insert(carried) += shortfall * since.as_secs_f64() / gateways;
            paces.insert(batch.id.clone(), pace);
        }
        behind.retain(|(origin, tenant, key), rows: &mut f64| {
            let caller = || self.frontend.caller_named(*origin, (tenant, key));
            if let Some((caller, _)) = (*rows >= 1.0).then(caller).flatten() {
                self.frontend.lifecycle.scheduler.note_backlog(caller.key_id(), *rows as u64);
            }
            *rows = rows.fract();
            *rows > 0.0
        });
        (state.paces, state.unreported) = (paces, behind);
        late
    }
}

/// For the dashboard.
fn describe(now: Time, batch: &Batch, pace: Option<&Pace>) -> Value {
    json!({
        "id": batch.id, "tenant": batch.tenant, "key": batch.key, "model": batch.model, "status": batch.status,
        "total": batch.total, "completed": batch.completed, "failed": batch.failed, "tokens": batch.usage.tokens(),
        "created_at": rfc3339(batch.created_at), "expires_at": rfc3339(batch.expires_at),
        "ended_at": batch.ended_at.map(rfc3339), "rows_per_second": pace.and_then(Pace::rate),
        "is_late": pace.is_some_and(|pace| pace.shortfall((batch.expires_at - now) as f64) > 0.0),
    })
}
