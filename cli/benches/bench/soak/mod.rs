//! A long overload with every kind of trouble, at the usual size and at ten times that.
//! The two run side by side, so that they meet the same noise.

mod clients;
mod site;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use self::clients::Seen;
use self::site::{JOBS, STORE_FILE, Site, Size};
use crate::cpu::cpu_micros;
use crate::harness::*;
use crate::{median, print_table};

const USUAL: Size = Size { keys: 10_000, backends: 20, waiting: 5_000 };
const LARGE: Size = Size { keys: 100_000, backends: 200, waiting: 50_000 };
const TURN: Duration = Duration::from_secs(10);
/// The store opens up to 8 connections as it needs them. Each has the file and its log, and all share an index.
const MAX_STORE_DESCRIPTORS: usize = 17;

struct Findings {
    requests: usize,
    outcomes: BTreeMap<String, usize>,
    /// Requests without exactly one outcome, or with another than their client saw.
    wrong: usize,
    reloads: f64,
    preemptions: f64,
    rows: usize,
    most_waiting: f64,
    /// In MiB: the median of the second quarter of the run and of the last, and the peak.
    memory: [f64; 3],
    /// Before and after, without the store's, and the store's after.
    descriptors: [usize; 3],
    cpu_each: f64,
}

/// Compares the access log with what clients saw.
fn audit(site: &Site, seen: &[Seen]) -> (BTreeMap<String, usize>, usize) {
    let (mut logged, mut outcomes) = (vec![Vec::new(); seen.len()], BTreeMap::new());
    for line in BufReader::new(std::fs::File::open(&site.log).unwrap()).lines() {
        let line: Value = line.unwrap().parse().unwrap();
        let outcome = line["outcome"].as_str().unwrap();
        *outcomes.entry(outcome.to_owned()).or_default() += 1;
        if line["tenant"] == JOBS {
            continue;
        }
        let number: usize = line["client_request_id"].as_str().unwrap().parse().unwrap();
        let was_cut = ["client_timeout", "request_timeout"].contains(&outcome);
        logged[number].push((line["status"].as_u64(), was_cut));
    }
    let wrong = seen.iter().zip(&logged).filter(|(seen, logged)| match seen {
        Seen::Reply(status) => !matches!(logged[..], [(own, _)] if own == Some(u64::from(*status))),
        Seen::Slow => !matches!(logged[..], [(_, true)]),
        Seen::Abandoned => logged.len() != 1,
        Seen::Left => logged.len() > 1,
        Seen::Broken | Seen::Hung => true,
    });
    wrong.clone().take(10).for_each(|(seen, logged)| println!("saw {seen:?}, logged {logged:?}"));
    (outcomes, wrong.count())
}

/// The process's descriptors without the store's, and the store's. The least of several looks, since probes
/// come and go.
async fn descriptors(process: u32) -> (usize, usize) {
    let mut least = (usize::MAX, 0);
    for _ in 0..50 {
        pause(200).await;
        let open = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap();
        let (store, others): (Vec<_>, Vec<_>) = open
            .filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok())
            .partition(|target| target.to_string_lossy().contains(STORE_FILE));
        least = least.min((others.len(), store.len()));
    }
    least
}

async fn soak(size: Size, length: Duration) -> Findings {
    let mut site = Site::start(size).await;
    let (id, address) = (site.gateway.process.id(), site.gateway.address.clone());
    let ((before, _), cpu, began) = (descriptors(id).await, cpu_micros(id), Instant::now());
    let clients = tokio::spawn(async move { clients::offer(&address, size, length).await });
    let (mut memory, mut most_waiting) = (Vec::new(), 0.0_f64);
    let mebibytes = |figure| memory_of(id, figure) as f64 / f64::from(1 << 20);
    for turn in 0..length.div_duration_f64(TURN) as u32 {
        tokio::time::sleep_until((began + TURN * turn).into()).await;
        memory.push(mebibytes("VmRSS"));
        most_waiting = most_waiting.max(site.gateway.metric("queue_depth", &[]).await);
        site.gateway.admin("/overview/").await.error_for_status().unwrap();
        site.disturb(turn as usize).await;
    }
    let seen = clients.await.unwrap();
    let rows = site.end_batches().await;
    site.gateway.settled().await;
    eventually("usage to be the tokens served", async || {
        let [_, input, output] = site.gateway.stored_usage().await;
        let served =
            async |kind| site.gateway.metric("tokens_total", &[("kind", kind)]).await as u64;
        ([input, output] == [served("prompt").await, served("output").await]).then_some(())
    })
    .await;
    let cpu_each = (cpu_micros(id) - cpu) / seen.len() as f64;
    let (after, of_store) = descriptors(id).await;
    let (outcomes, wrong) = audit(&site, &seen);
    assert_eq!(
        site.gateway.metric("requests_total", &[]).await,
        outcomes.values().sum::<usize>() as f64
    );
    let quarter =
        |n: usize| median(memory[n * memory.len() / 4..(n + 1) * memory.len() / 4].iter().copied());
    Findings {
        requests: seen.len(),
        outcomes,
        wrong,
        reloads: site.gateway.metric("config_reloads_total", &[]).await,
        preemptions: site.gateway.metric("preemptions_total", &[]).await,
        rows,
        most_waiting,
        memory: [quarter(1), quarter(3), mebibytes("VmHWM")],
        descriptors: [before, after, of_store],
        cpu_each,
    }
}

pub async fn run() {
    let minutes = std::env::var("MINUTES").map_or(20, |minutes| minutes.parse().unwrap());
    let length = Duration::from_mins(minutes);
    let (usual, large) = tokio::join!(soak(USUAL, length), soak(LARGE, length));
    let row = |name: &str, figure: &dyn Fn(&Findings) -> String| {
        [name.to_owned(), figure(&usual), figure(&large)]
    };
    let mut rows = vec![
        row("Requests", &|run| run.requests.to_string()),
        row("Without exactly one outcome", &|run| run.wrong.to_string()),
        row("Most waiting", &|run| run.most_waiting.to_string()),
        row("Reloads", &|run| run.reloads.to_string()),
        row("Preemptions", &|run| run.preemptions.to_string()),
        row("Batch rows answered", &|run| run.rows.to_string()),
        row("MiB: second quarter, last, peak", &|run| format!("{:.0?}", run.memory)),
        row("Descriptors: before, after, the store's", &|run| format!("{:?}", run.descriptors)),
        row("CPU for a request, µs", &|run| format!("{:.0}", run.cpu_each)),
    ];
    rows.extend(
        large
            .outcomes
            .keys()
            .map(|name| row(name, &|run| run.outcomes.get(name).unwrap_or(&0).to_string())),
    );
    print_table(["", "Usual", "Ten times"], rows);
    for (run, size) in [(&usual, USUAL), (&large, LARGE)] {
        assert_eq!(run.wrong, 0);
        assert!(run.preemptions > 0.0 && run.rows > 0, "nothing was preempted, or no batch moved");
        assert!(run.most_waiting >= 0.99 * size.waiting as f64, "the queue never filled");
        assert!(run.memory[1] <= 1.1 * run.memory[0], "memory grows");
        assert!(run.descriptors[1] <= run.descriptors[0] + 2, "descriptors do not return");
        assert!(run.descriptors[2] <= MAX_STORE_DESCRIPTORS, "the store leaks descriptors");
    }
    assert!(large.memory[1] <= 11.0 * usual.memory[1], "memory grows faster than the work");
    assert!(large.cpu_each <= 1.25 * usual.cpu_each, "CPU grows faster than the work");
}
