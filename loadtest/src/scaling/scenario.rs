//! The traffic that autoscalers are compared on.

use anteroom_admission::Seconds;
use anyhow::ensure;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::suite::engine;
use crate::suite::trial::Trial;
use crate::traffic::{MAX_REQUESTS, Planned, Row, Schedule, Timing, Trace};

/// The replicas that the busiest minute needs.
pub const PEAK: u32 = 8;
const MINUTE: usize = 60;
const RAMP_FLOOR: f64 = 0.2;
const RAMP_STEP: Seconds = 10.0;
/// Of a longer trace, only this much is played.
const LONGEST: Seconds = 7200.0;

pub struct Scenario {
    pub name: String,
    pub length: Seconds,
    pub planned: Vec<Planned>,
    /// The replicas needed by the minute that begins at each second.
    pub need: Vec<f64>,
}

/// The work a second that one replica does within the objectives, when it is overloaded.
fn capacity(trace: &Trace) -> f64 {
    Trial::steady(trace, vec![engine()], 2.0, 30.0..330.0).goodput(1)
}

/// For the minute that begins at each second, the replicas that its requests need.
fn need(
    requests: impl Iterator<Item = (Seconds, u32, u32)>,
    length: Seconds,
    capacity: f64,
) -> Vec<f64> {
    let mut work = vec![0.0; (length.ceil() as usize).max(MINUTE)];
    let engine = engine();
    for (at, prompt, output) in requests {
        if let Some(sum) = work.get_mut(at as usize) {
            *sum += engine.prefill_work(prompt, 0) + engine.decode_work(prompt, 0..output);
        }
    }
    work.windows(MINUTE)
        .map(|minute| minute.iter().sum::<f64>() / MINUTE as f64 / capacity)
        .collect()
}

impl Scenario {
    fn new(name: String, length: Seconds, planned: Vec<Planned>, capacity: f64) -> Self {
        let requests = planned.iter().map(|one| (one.at, one.prompt, one.output));
        Self { name, length, need: need(requests, length, capacity), planned }
    }

    /// The trace at its own timing, scaled up until its busiest minute needs [`PEAK`] replicas.
    /// Each request's copies come within a second of it.
    pub fn recorded(trace: &Trace) -> anyhow::Result<Self> {
        let (length, capacity) = ((trace.span() + 1.0).ceil().min(LONGEST), capacity(trace));
        let rows = trace.rows.iter().filter(|row| row.at < length);
        let own = need(rows.clone().map(|row| (row.at, row.prompt, row.output)), length, capacity);
        let copies = f64::from(PEAK) / own.into_iter().fold(0.0, f64::max);
        ensure!(
            (1.0..MAX_REQUESTS as f64).contains(&(copies * rows.clone().count() as f64)),
            "{}: its requests are too small or too large to be scaled to {PEAK} replicas",
            trace.name
        );
        let (mut random, mut scaled) = (StdRng::seed_from_u64(1), Vec::new());
        for row in rows {
            for _ in 0..(copies + random.random::<f64>()) as u64 {
                scaled.push(Row { at: row.at + random.random::<f64>(), ..row.clone() });
            }
        }
        scaled.sort_by(|a, b| a.at.total_cmp(&b.at));
        let scaled = Trace { name: trace.name.clone(), rows: scaled };
        let planned =
            Schedule::new(1).add(&scaled, Timing::Recorded(1.0), 0.0..length, &[1.0]).build();
        Ok(Self::new(scaled.name, length, planned, capacity))
    }

    /// The trace's requests at a rate that rises from a fifth of what [`PEAK`] replicas can do to
    /// all of it, and falls back, in `each_way` each.
    pub fn ramp(trace: &Trace, each_way: Seconds) -> Self {
        let capacity = capacity(trace);
        let top = f64::from(PEAK) * capacity * trace.capacity(&engine());
        let steps =
            (0..(2.0 * each_way / RAMP_STEP) as u32).map(|step| f64::from(step) * RAMP_STEP);
        let schedule = steps.fold(Schedule::new(1), |schedule, at| {
            let height = 1.0 - ((at + RAMP_STEP / 2.0) / each_way - 1.0).abs();
            let rate = top * (RAMP_FLOOR + (1.0 - RAMP_FLOOR) * height);
            schedule.add(trace, Timing::Poisson(rate), at..at + RAMP_STEP, &[1.0])
        });
        Self::new("ramp".to_owned(), 2.0 * each_way, schedule.build(), capacity)
    }

    pub fn first_need(&self) -> u32 {
        (self.need[0].ceil() as u32).clamp(1, PEAK)
    }
}
