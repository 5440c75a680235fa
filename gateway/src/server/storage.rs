//! All that uses the store in the background, on threads of its own: usage, issued keys, batches and expiry.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anteroom_store::{Account, Charge, Ledger, Spent, Standing, Store, now, rfc3339, timed};
use anyhow::Context;
use futures_util::future::join3;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::frontend::{Frontend, Runner};
use crate::telemetry::{BudgetUse, StoreStatus};

/// A charge or a revocation reaches every gateway within two of these.
const SYNC_INTERVAL: Duration = Duration::from_millis(400);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
const SWEEPS_PER_HOUR: u64 = 1800;
/// How long a gateway that is stopping tries to write what it has.
const LAST_WRITE_TIME: Duration = Duration::from_secs(8);
const THREADS: usize = 2;
/// The fullest budgets get a series in the metrics, and a row on the dashboard.
const MAX_BUDGET_SERIES: usize = 1000;
const MAX_SHOWN: usize = 50;

/// A store that has been opened, or is down for now.
pub struct Opened {
    pub store: Arc<Store>,
    pub ledger: Arc<Ledger>,
    pub runtime: Runtime,
    max_running_rows: u32,
    has_answered: bool,
}

pub struct Storage {
    pub opened: Opened,
    frontend: Arc<Frontend>,
    runner: Arc<Runner>,
    batches: TaskTracker,
    stop_batches: CancellationToken,
    stop_polling: CancellationToken,
    is_up: AtomicBool,
    /// How many of usage and keys have been tried once.
    attempts: watch::Sender<u8>,
}

impl Opened {
    /// Fails only on what waiting cannot mend, such as a corrupt file or a newer schema. Batch rows get at most
    /// half of the `connections` to backends.
    pub fn new(config: &anteroom_config::Store, connections: usize) -> anyhow::Result<Self> {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(THREADS).thread_name("store").enable_all().build()?;
        let open = async {
            let store = Store::new(config)?;
            match timed(store.open()).await {
                Err(error) if error.is_permanent => Err(error),
                opened => Ok((Arc::new(store), opened.is_ok())),
            }
        };
        let name = config.path.as_ref().map_or("`store.url`".into(), |path| path.to_string_lossy());
        let (store, has_answered) =
            runtime.block_on(open).with_context(|| format!("cannot use the store at {name}"))?;
        let max_running_rows =
            usize::from(config.max_running_rows.get()).min(connections.div_ceil(2)) as u32;
        Ok(Self { store, ledger: Arc::default(), runtime, max_running_rows, has_answered })
    }
}

impl Storage {
    pub fn start(opened: Opened, frontend: Arc<Frontend>) -> Arc<Self> {
        let this = Arc::new(Self {
            runner: Runner::new(frontend.clone(), opened.store.clone(), opened.max_running_rows),
            opened,
            frontend,
            batches: TaskTracker::new(),
            stop_batches: CancellationToken::new(),
            stop_polling: CancellationToken::new(),
            is_up: true.into(),
            attempts: watch::Sender::new(0),
        });
        let polls =
            join3(this.clone().exchange_usage(), this.clone().follow_keys(), this.clone().sweep());
        this.opened.runtime.spawn(this.stop_polling.clone().run_until_cancelled_owned(polls));
        this
    }

    /// Resolves when keys and totals have been asked for once, whatever came of it. A store that is down is not
    /// waited for.
    pub async fn warmed_up(&self) {
        let _ = self
            .attempts
            .subscribe()
            .wait_for(|&attempts| attempts == 2 || !self.opened.has_answered)
            .await;
    }

    /// Call once the gateway knows its backends.
    pub fn start_batches(&self) {
        let batches = self.runner.clone().run(self.stop_batches.clone());
        self.batches.spawn_on(batches, self.opened.runtime.handle());
    }

    /// Rows that are under way are cancelled, and left to other gateways or to the next start.
    pub fn stop_batches(&self) {
        self.stop_batches.cancel();
        self.batches.close();
    }

    async fn exchange_usage(self: Arc<Self>) {
        let Opened { store, ledger, .. } = &self.opened;
        let mut logged = String::new();
        for round in 0_u64.. {
            let result = timed(ledger.exchange(now(), store)).await;
            let was_up = self.is_up.swap(result.is_ok(), Relaxed);
            match &result {
                Ok(_) if !was_up => tracing::info!("the store is back"),
                Err(why) if was_up || why.to_string() != logged => {
                    logged = why.to_string();
                    tracing::error!(%why, "the store is down; requests are served, and usage is kept");
                }
                _ => {}
            }
            if result.is_err() {
                ledger.reread().await;
            }
            self.attempts.send_modify(|attempts| *attempts += u8::from(round == 0));
            if !matches!(result, Ok(true)) {
                sleep(SYNC_INTERVAL).await;
            }
        }
    }

    /// Apart from usage, so that revocations arrive while the store can be read but not written.
    async fn follow_keys(self: Arc<Self>) {
        for round in 0_u64.. {
            let result = timed(self.frontend.directory.refresh(&self.opened.store)).await;
            if let Some(why) = result.err().filter(|_| self.is_up.load(Relaxed)) {
                tracing::warn!(%why, "cannot read the issued keys; those that are known still work");
            }
            self.attempts.send_modify(|attempts| *attempts += u8::from(round == 0));
            sleep(SYNC_INTERVAL).await;
        }
    }

    /// What fails here is tried again at the next round.
    async fn sweep(self: Arc<Self>) {
        let store = &self.opened.store;
        for round in 0_u64.. {
            sleep(SWEEP_INTERVAL).await;
            while let Ok(true) = timed(store.sweep_file(now())).await {}
            if round % SWEEPS_PER_HOUR == 0 {
                let _ = timed(store.sweep_records(now())).await;
            }
        }
    }

    /// Writes the results and the usage that are still in memory. Usage that the store does not take is logged.
    pub async fn leave(&self) {
        let Opened { store, ledger, .. } = &self.opened;
        self.stop_batches();
        self.stop_polling.cancel();
        let usage = async {
            while ledger.backlog().0 > 0 {
                match ledger.exchange(now(), store).await {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(_) => sleep(SYNC_INTERVAL).await,
                }
            }
        };
        let all = async {
            tokio::join!(usage, self.batches.wait());
            store.close().await;
        };
        let _ = timeout(LAST_WRITE_TIME, all).await;
        let describe = |(Account { hour, tenant, key, model }, usage): Charge| json!({"hour": rfc3339(hour), "tenant": tenant, "key": key, "model": model, "usage": usage});
        let unwritten = Vec::from_iter(ledger.unwritten().into_iter().map(describe));
        if !unwritten.is_empty() {
            tracing::error!(usage = %json!(unwritten), "stopping with usage that the store has not confirmed");
        }
    }

    /// The `most` budgets that are nearest to being used up, the nearest first.
    fn fullest<T>(&self, most: usize, describe: impl Fn(&Standing) -> T) -> Vec<T> {
        let (now, mut fullest, mut least) = (now(), Vec::new(), -1.0);
        let trim = |fullest: &mut Vec<(f64, T)>| {
            fullest.sort_by(|a, b| b.0.total_cmp(&a.0));
            fullest.truncate(most);
        };
        self.frontend.each_budget(now, |owner, budgets| {
            let standings = self.opened.ledger.standings(now, owner, budgets);
            let fuller = standings.filter(|it| it.fraction_used() > least);
            fullest.extend(fuller.map(|it| (it.fraction_used(), describe(&it))));
            if fullest.len() >= 2 * most {
                trim(&mut fullest);
                least = fullest.last().map_or(least, |last| last.0);
            }
        });
        trim(&mut fullest);
        fullest.into_iter().map(|(_, described)| described).collect()
    }

    pub fn status(&self) -> StoreStatus {
        let ((unwritten, dropped), view) = (self.opened.ledger.backlog(), self.runner.view());
        let budgets = self.fullest(MAX_BUDGET_SERIES, |standing| BudgetUse {
            tenant: standing.tenant.to_owned(),
            key: standing.key.unwrap_or_default().to_owned(),
            period: standing.period.name(),
            unit: standing.unit.name(),
            fraction: standing.fraction_used(),
        });
        let (is_up, rows_left, late_batches) =
            (self.is_up.load(Relaxed), view.rows_left, view.late);
        StoreStatus { is_up, unwritten, dropped, budgets, rows_left, late_batches }
    }

    /// The dashboard's `usage` and `batches`, from memory.
    pub fn overview(&self) -> (Value, Value) {
        let (now, ledger) = (now(), &self.opened.ledger);
        let mut tenants = ledger.tenants(now);
        tenants.sort_by(|a, b| b.1.month.tokens().cmp(&a.1.month.tokens()).then(a.0.cmp(&b.0)));
        let tenants = tenants.iter().take(MAX_SHOWN).map(|(name, Spent { day, month })| {
            let own = self.frontend.tenant_budgets(name);
            let budgets = Vec::from_iter(ledger.standings(now, (name, None), &own));
            json!({"name": name, "day": day, "month": month, "budgets": budgets})
        });
        let usage = json!({
            "store_is_up": self.is_up.load(Relaxed),
            "tenants": tenants.collect::<Value>(),
            "budgets": self.fullest(MAX_SHOWN, |standing| json!(standing)),
        });
        (usage, json!(self.runner.view().recent))
    }
}
