//! What one decision costs as the number of backlogged tenants grows.

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use anteroom_admission::*;
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::harness::{config, json, key};
use crate::{median, print_table};

const BACKLOG_EACH: usize = 3;
const DECISIONS: u32 = 200_000;

/// Nanoseconds for one request to end, the next to be chosen, and its tenant to queue another.
fn measure(tenants: usize) -> f64 {
    let entries: Vec<_> = (0..tenants).map(|n| json!({"name": format!("t{n}"), "weight": 1 + n % 3, "keys": [key(&format!("k{n}"))]})).collect();
    let patch = json!({
        "classes": [{"name": "only", "queue_timeout": "1d"}],
        "pools": {"max_concurrency_per_backend": 1, "max_queue": 1_000_000},
        "tenants": entries,
    });
    let config = anteroom_config::parse(
        &config("http://engine", patch).to_string(),
        Path::new("bench"),
        &anteroom_config::Host,
    )
    .unwrap();
    let mut admission = Admission::default();
    let ids = admission.configure(0.0, &config);
    admission.set_backends(0.0, ids.pools[0], &["engine".to_owned()]);
    let (mut random, mut tenant_of) = (SmallRng::seed_from_u64(1), HashMap::new());
    let mut ask = |admission: &mut Admission, now, tenant: usize| {
        let shape =
            Shape { text_bytes: random.random_range(400..8000), sequences: 1, ..Shape::default() };
        let (key, pool, prefix) = (ids.keys[tenant][0], ids.pools[0], Prefix::default());
        let arrival = Arrival {
            key,
            pool,
            class: "only",
            model: "m",
            shape,
            prefix,
            bytes: 1000,
            streamed: false,
            resumable: true,
            parts: 1,
            max_wait: None,
            is_retry: false,
            reach: Default::default(),
            is_light: false,
            payment: Payment::Local,
        };
        match admission.arrive(now, arrival) {
            Verdict::Run(Grant { ticket, .. }) | Verdict::Wait(ticket) => ticket,
            Verdict::Refuse(refusal) => panic!("{refusal:?}"),
        }
    };
    let mut running = ask(&mut admission, 0.0, 0);
    for tenant in (0..tenants).cycle().take(tenants * BACKLOG_EACH) {
        tenant_of.insert(ask(&mut admission, 0.0, tenant), tenant);
    }
    let start = Instant::now();
    for step in 1..=DECISIONS {
        let now = f64::from(step) / 1000.0;
        admission.finish(
            now,
            running,
            Ending::Served(Some(Usage { prompt: 1000, output: 100, cached: None })),
        );
        let Some(Event::Run(grant)) = admission.poll_event() else {
            panic!("nothing was dispatched")
        };
        let tenant = tenant_of.remove(&grant.ticket).unwrap();
        tenant_of.insert(ask(&mut admission, now, tenant), tenant);
        running = grant.ticket;
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(DECISIONS)
}

pub fn run() {
    let rounds: Vec<[f64; 2]> = (0..7).map(|_| [measure(10), measure(10_000)]).collect();
    let [few, many] =
        [0, 1].map(|at| format!("{:.0}", median(rounds.iter().map(|round| round[at]))));
    let ratio = format!("{:.2}", median(rounds.iter().map(|[few, many]| many / few)));
    print_table(["ns per decision, 10 tenants", "10,000 tenants", "Ratio"], [[few, many, ratio]]);
}
