//! Keeps a connection to Redis, and exchanges summaries with the other gateways over it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anteroom_admission::Summary;
use redis::{Script, ScriptInvocation};

use super::{Address, SharedLimits};

const RECONNECT: Duration = Duration::from_millis(500);
/// The interval between exchanges grows to keep the download of summaries within this rate.
const BYTES_PER_SECOND: f64 = 1e6;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("gateways.lua")));

/// A call that stores this gateway's summary for `seconds`, and returns the others'.
pub fn publish(shared: &SharedLimits, summary: &str, seconds: u64) -> ScriptInvocation<'static> {
    let mut call = SCRIPT.prepare_invoke();
    call.key(shared.names.gateways()).arg(&shared.instance).arg(summary).arg(seconds);
    call
}

pub async fn run(shared: Arc<SharedLimits>, address: Address) {
    let (mut last_error, mut has_explained) = (String::new(), false);
    loop {
        let listener = Arc::downgrade(&shared);
        let on_message =
            move |leases: &str| listener.upgrade().map_or((), |shared| shared.slot_freed(leases));
        match address.connect(&shared.names.channel, Arc::new(on_message)).await {
            Ok(connection) => {
                last_error.clear();
                shared.connection.store(Some(Arc::new(connection)));
                exchange_summaries(&shared).await;
            }
            Err(error) if error.to_string() != last_error => {
                last_error = error.to_string();
                tracing::warn!(why = last_error, "Redis cannot be reached; still trying");
            }
            Err(_) => {}
        }
        if shared.config.replicas.is_some() {
            shared.is_warm.send_replace(true);
        } else if !*shared.is_warm.borrow() && !std::mem::replace(&mut has_explained, true) {
            tracing::warn!(
                "not ready until Redis answers; set `redis.replicas` to start without it"
            );
        }
        tokio::time::sleep(RECONNECT).await;
    }
}

/// Returns when the connection has failed.
async fn exchange_summaries(shared: &SharedLimits) {
    let (mut interval, mut replicas) = (SHORTEST_INTERVAL, 0);
    let before = shared.driver.sharing().gateways() as usize;
    for round in 0u64.. {
        let own = shared.driver.summarize();
        let text = serde_json::to_string(&own).unwrap_or_default();
        let Some(texts) =
            shared.run::<Vec<String>>(&publish(shared, &text, 2 + 2 * interval.as_secs())).await
        else {
            return;
        };
        let mut others: Vec<Summary> =
            texts.iter().map(|text| serde_json::from_str(text).unwrap_or_default()).collect();
        // For the first second after an outage, gateways that have not reconnected yet still count.
        if round < 4 && others.len() + 1 < before {
            others.resize(before - 1, Summary::default());
        }
        shared.apply_summaries(&own, &others);
        shared.forget_full_caps();
        if std::mem::replace(&mut replicas, others.len() + 1) != replicas {
            tracing::info!(replicas, "sharing limits through Redis");
        }
        shared.is_warm.send_replace(true);
        let bytes: usize = texts.iter().map(String::len).sum();
        interval = Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)
            .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        tokio::time::sleep(interval).await;
    }
}
