//! One batch on one gateway: reading its input, feeding its rows to the queue, writing their results, and
//! winding it up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anteroom_protocol::Route;
use anteroom_store::{Batch, Row, RowResult, Status, now, timed};
use foldhash::HashSet;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::budgets::{self, Forecast, Reservation};
use super::capacity::Share;
use super::input::Input;
use super::row::{self, Throttle};
use super::{RESULTS_MARGIN, Runner, storage_bound};

/// The rows that a lane keeps in the queue. Each that starts is replaced at once, so a few fill any pool.
const WAITING_ROWS: u32 = 8;
/// A row takes one of those places, and one more for each so many bytes.
const BYTES_PER_PLACE: usize = 256 << 10;
/// The same for `store.max_running_rows`.
const BYTES_PER_ROW: usize = 16 << 10;
/// Claims double or halve, within these bounds, so as to last about `CLAIM_TIME`.
const CLAIM_ROWS: (i64, i64) = (8, 256);
const CLAIM_TIME: Duration = Duration::from_secs(1);
const MAX_RESULTS_PER_WRITE: usize = 256;
/// Results that end within this time are written together.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// With the row's part of the runner's capacity, which therefore bounds the results that wait.
type Finished = (RowResult, (Share, Option<Reservation>));

pub struct Lane {
    pub runner: Arc<Runner>,
    /// As it was when the lane began.
    pub batch: Batch,
    pub throttle: Throttle,
    /// Rows that have started and have no result yet.
    pub running: AtomicUsize,
    /// Whether any row of the batch is known to have succeeded.
    pub has_succeeded: AtomicBool,
    pub forecast: Mutex<Forecast>,
    /// No more rows may start.
    pub stopped: CancellationToken,
    places: Arc<Semaphore>,
    /// The lines that are claimed and whose result is not written.
    held: Mutex<HashSet<i64>>,
}

fn weight(bytes: usize, unit: usize) -> u32 {
    1 + (bytes / unit) as u32
}

/// Asks the store until it answers.
async fn insist<T, F: Future<Output = anteroom_store::Result<T>>>(work: impl Fn() -> F) -> T {
    loop {
        match timed(work()).await {
            Ok(answer) => return answer,
            Err(error) => tracing::warn!(why = %error, "a batch is waiting for the store"),
        }
        sleep(RETRY_INTERVAL).await;
    }
}

impl Lane {
    pub fn new(runner: Arc<Runner>, batch: &Batch) -> Arc<Self> {
        let (throttle, running, held, forecast, stopped) = Default::default();
        let (has_succeeded, places) =
            ((batch.completed > 0).into(), Semaphore::new(WAITING_ROWS as usize).into());
        Arc::new(Self {
            runner,
            batch: batch.clone(),
            throttle,
            running,
            has_succeeded,
            forecast,
            stopped,
            places,
            held,
        })
    }

    /// Waits for a place among the waiting rows, for a row of this size.
    pub async fn place(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let places = weight(bytes, BYTES_PER_PLACE).min(WAITING_ROWS);
        self.places.clone().acquire_many_owned(places).await.ok()
    }

    /// Ends when the batch has, or when the sender of `updates` is dropped.
    pub async fn run(self: Arc<Self>, mut updates: watch::Receiver<Batch>) {
        let (store, id) = (&self.runner.store, &self.batch.id);
        let (sender, results) = mpsc::unbounded_channel();
        let rows = async {
            // Dropping these cancels their rows.
            let mut tasks = JoinSet::new();
            let work = self.work(updates.clone(), &mut tasks, sender);
            tokio::select! {
                biased;
                () = async { _ = updates.wait_for(|batch| batch.is_stopped(now())).await } => {}
                _ = work => {}
            }
            self.stopped.cancel();
            let finish = async {
                while insist(|| store.stop_rows(now(), id, row::stopped)).await {}
                while tasks.join_next().await.is_some() {}
            };
            tokio::select! {
                biased;
                () = async { _ = updates.wait_for(|batch| !batch.is_finishing(now())).await } => {}
                () = finish => {}
            }
        };
        tokio::join!(rows, self.write(results));
        insist(|| store.release_rows(id, &[])).await;
        while updates.has_changed().is_ok() {
            if !insist(|| store.stop_rows(now(), id, row::stopped)).await {
                let _ = updates.changed().await;
            }
        }
    }

    /// Adds a task for each row to `tasks`.
    async fn work(
        self: &Arc<Self>,
        mut updates: watch::Receiver<Batch>,
        tasks: &mut JoinSet<()>,
        results: mpsc::UnboundedSender<Finished>,
    ) -> Option<()> {
        let route = Route::find(&self.batch.endpoint)?;
        while updates.borrow_and_update().status == Status::Validating {
            self.validate(route).await;
            updates.changed().await.ok()?;
        }
        let (holder, mut size) = (self.runner.capacity.holder(&self.batch.tenant), CLAIM_ROWS.0);
        loop {
            let (rows, began) = (self.claim(size).await, Instant::now());
            if rows.is_empty() {
                updates.changed().await.ok()?;
            }
            for row in rows {
                let reservation = budgets::reserve(self, route, &row.body).await;
                let is_only_tenant = self.runner.frontend.routing().config.tenants.len() == 1;
                let share =
                    holder.take(weight(row.body.len(), BYTES_PER_ROW), is_only_tenant).await;
                let place = self.place(row.body.len()).await;
                let (lane, results) = (self.clone(), results.clone());
                tasks.spawn(async move {
                    if let Some(result) = row::run(lane, route, row, place).await {
                        _ = results.send((result, (share, reservation)));
                    }
                });
                while tasks.try_join_next().is_some() {}
            }
            size = if began.elapsed() < CLAIM_TIME { size * 2 } else { size / 2 };
            size = size.clamp(CLAIM_ROWS.0, CLAIM_ROWS.1);
        }
    }

    /// Reads the input into rows, unless another gateway is doing that.
    async fn validate(&self, route: Route) {
        let (Batch { id, input_file_id, .. }, store) = (&self.batch, &self.runner.store);
        let _place = self.runner.validations.acquire().await;
        if !insist(|| store.claim_validation(now(), id)).await {
            return;
        }
        let max_line = self.runner.frontend.routing().config.http.max_body_bytes.0;
        let (mut input, mut start) = (Input::new(route, max_line as usize), 0);
        while !input.is_hopeless() {
            let chunk = insist(|| store.chunk(input_file_id, start)).await;
            let rows = block_in_place(|| input.feed(chunk.as_deref().unwrap_or(b"\n")));
            if !rows.is_empty() && !insist(|| store.add_rows(id, &rows)).await {
                return;
            }
            let Some(chunk) = chunk else { break };
            start += chunk.len() as i64;
        }
        match input.finish() {
            Ok((rows, model)) => {
                insist(|| store.start_batch(now(), id, rows, model.as_deref())).await
            }
            Err(mistakes) => {
                let mistakes = json!(mistakes).to_string();
                insist(|| store.fail_batch(id, &mistakes)).await;
            }
        }
        self.runner.frontend.batch_changed.notify_one();
    }

    async fn claim(&self, most: i64) -> Vec<Row> {
        let (store, id) = (&self.runner.store, &self.batch.id);
        let bound =
            storage_bound(&self.runner.frontend.tables.load()).saturating_mul(RESULTS_MARGIN);
        if let Ok(mut rows) = timed(store.claim_rows(now(), id, most, bound)).await {
            // A lease that lapsed frees rows which are still running here.
            rows.retain(|row| self.held.lock().insert(row.line));
            return rows;
        }
        // The claim may have been made although its answer was lost.
        let held = Vec::from_iter(self.held.lock().iter().copied());
        insist(|| store.release_rows(id, &held)).await;
        Vec::new()
    }

    async fn write(&self, mut finished: mpsc::UnboundedReceiver<Finished>) {
        let (store, mut group) = (&self.runner.store, Vec::new());
        while finished.recv_many(&mut group, MAX_RESULTS_PER_WRITE).await > 0 {
            let (results, shares): (Vec<_>, Vec<_>) = group.drain(..).unzip();
            insist(|| store.add_results(now(), &self.batch.id, &results)).await;
            // The ledger learns of these charges from the store, and must before their reservations end.
            let is_reserved = shares.iter().any(|(_, reservation)| reservation.is_some());
            if let Some(ledger) = self.runner.frontend.telemetry.ledger().filter(|_| is_reserved) {
                insist(|| ledger.exchange(now(), store)).await;
            }
            results.iter().for_each(|result| _ = self.held.lock().remove(&result.line));
            let is_short = self.runner.capacity.is_short();
            drop((results, shares));
            // No wait while others need the capacity that the next write frees.
            if finished.len() < MAX_RESULTS_PER_WRITE && !is_short {
                sleep(WRITE_INTERVAL).await;
            }
        }
    }
}
