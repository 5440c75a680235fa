//! Keeps a connection to Redis, and exchanges summaries with the other gateways over it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anteroom_admission::Summary;
use redis::{Script, ScriptInvocation};

use super::{Address, Store};

const RECONNECT: Duration = Duration::from_millis(500);
/// Summaries are exchanged as often as a download of this many bytes a second allows.
const BYTES_PER_SECOND: f64 = 1e6;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("gateways.lua")));

pub fn publication(store: &Store, summary: &str, seconds: u64) -> ScriptInvocation<'static> {
    let mut call = SCRIPT.prepare_invoke();
    call.key(store.names.gateways()).arg(&store.instance).arg(summary).arg(seconds);
    call
}

pub async fn run(store: Arc<Store>, address: Address) {
    let mut last_error = String::new();
    loop {
        let listener = Arc::downgrade(&store);
        let hear = move |leases: &str| listener.upgrade().map_or((), |store| store.wake(leases));
        match address.connect(&store.names.channel, Arc::new(hear)).await {
            Ok(link) => {
                last_error.clear();
                store.link.store(Some(Arc::new(link)));
                exchange_summaries(&store).await;
            }
            Err(error) if error.to_string() != last_error => {
                last_error = error.to_string();
                tracing::warn!(why = last_error, "Redis cannot be reached; still trying");
            }
            Err(_) => {}
        }
        store.attempted.send_replace(true);
        tokio::time::sleep(RECONNECT).await;
    }
}

/// Returns when the connection has failed.
async fn exchange_summaries(store: &Store) {
    let (mut interval, mut replicas) = (SHORTEST_INTERVAL, 0);
    let before = store.desk.decide(|admission, _| admission.sharing().gateways()) as usize;
    for round in 0u64.. {
        let own = store.desk.decide(|admission, now| admission.summarize(now));
        let text = serde_json::to_string(&own).unwrap_or_default();
        let Some(texts) =
            store.run::<Vec<String>>(&publication(store, &text, 2 + 2 * interval.as_secs())).await
        else {
            return;
        };
        let mut others: Vec<Summary> =
            texts.iter().map(|text| serde_json::from_str(text).unwrap_or_default()).collect();
        // After an outage the others come back within moments. Until then they still count.
        if round < 4 && others.len() + 1 < before {
            others.resize(before - 1, Summary::default());
        }
        store.desk.decide(|admission, now| {
            if store.is_joined() {
                admission.apply_summaries(now, &own, &others);
            }
        });
        store.wake_all();
        if std::mem::replace(&mut replicas, others.len() + 1) != replicas {
            tracing::info!(replicas, "sharing limits through Redis");
        }
        store.attempted.send_replace(true);
        let bytes: usize = texts.iter().map(String::len).sum();
        interval = Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)
            .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        tokio::time::sleep(interval).await;
    }
}
