//! What happened to each request, and the figures that follow from it.
//!
//! A request's *work* is the least engine time that it can take. *Goodput* is the work done during
//! the measured window, per second and engine, for requests that met both objectives.

use std::collections::BTreeMap;
use std::ops::Range;

use anteroom_admission::{DryRun, Reason, Seconds};
use serde::Serialize;

use crate::engine::Profile;
use crate::traffic::Planned;

/// The most goodput there can be: no engine does more than a second of work in a second.
pub const CEILING: f64 = 1.0;
/// A refusal this soon was made on arrival, not after a wait.
const AT_ONCE: Seconds = 0.05;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub outcome: Outcome,
    pub retries: u32,
    /// When its last attempt began.
    pub sent: Seconds,
    /// `None` also for a reply that was seen only whole.
    pub first_token: Option<Seconds>,
    pub ended: Option<Seconds>,
    pub tokens: u32,
    /// Which of its tokens, counted from 0, came during the measured window.
    pub tokens_in_window: Range<u32>,
    pub cached: u32,
    /// Known only in simulation: its legs that were cut for a higher class, those whose server
    /// failed, and the tokens that were therefore computed again.
    pub preemptions: u32,
    pub continuations: u32,
    pub recomputed: u32,
    /// In a simulated dry run: why enforcing would have refused it.
    pub predicted: Option<Reason>,
}

impl Record {
    pub fn predict(&mut self, prediction: Option<DryRun>) {
        if let Some(DryRun::WouldRefuse(refusal)) = prediction {
            self.predicted = Some(refusal.reason);
        }
    }

    /// Notes that `tokens` of the reply have come by `now`.
    pub fn progress(&mut self, now: Seconds, tokens: u32, window: &Range<Seconds>) {
        self.first_token.get_or_insert(now);
        self.tokens = tokens;
        if now < window.start {
            self.tokens_in_window = tokens..tokens;
        } else if now < window.end {
            self.tokens_in_window.end = tokens;
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Outcome {
    /// Still waiting or running when the run ended.
    #[default]
    Unfinished,
    Served,
    Refused(String),
    Failed(String),
}

/// How a run is judged.
#[derive(Clone)]
pub struct Scorer {
    pub ttft: Seconds,
    pub inter_token: Seconds,
    /// Defines work.
    pub profile: Profile,
    pub servers: usize,
    /// Goodput counts the work done in this time. Other figures count the requests scheduled in it.
    pub window: Range<Seconds>,
}

/// A request with its record.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    pub planned: &'a Planned,
    pub record: &'a Record,
}

/// Pairs each request with its record.
pub fn samples<'a>(planned: &'a [Planned], records: &'a [Record]) -> Vec<Sample<'a>> {
    planned.iter().zip(records).map(|(planned, record)| Sample { planned, record }).collect()
}

impl Sample<'_> {
    pub fn is_admitted(&self) -> bool {
        matches!(self.record.outcome, Outcome::Served | Outcome::Unfinished)
    }

    /// From its scheduled start, so that retries and a slow client count. For a reply that was
    /// seen only whole, it is the time to the end.
    pub fn ttft(&self) -> Option<Seconds> {
        let first = self.record.first_token.or(self.record.ended).filter(|_| self.is_admitted());
        first.map(|first| first - self.planned.at)
    }

    /// The mean time per token after the first.
    pub fn inter_token(&self) -> Option<Seconds> {
        let Record { first_token, ended, tokens, .. } = *self.record;
        let span = ended? - first_token?;
        (self.record.outcome == Outcome::Served && tokens > 1).then(|| span / f64::from(tokens - 1))
    }

    /// Whether it was served within both objectives. A reply that was seen only whole is allowed
    /// their time together.
    pub fn meets(&self, ttft: Seconds, inter_token: Seconds) -> bool {
        let Record { first_token, tokens, .. } = *self.record;
        let unseen = if first_token.is_none() { tokens.saturating_sub(1) } else { 0 };
        let unseen_time = if unseen > 0 { inter_token * f64::from(unseen) } else { 0.0 };
        self.record.outcome == Outcome::Served
            && self.ttft().is_some_and(|time| time <= ttft + unseen_time)
            && self.inter_token().is_none_or(|gap| gap <= inter_token)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    pub requests: usize,
    pub admitted: usize,
    pub met_objectives: usize,
    /// By error code.
    pub refused: BTreeMap<String, usize>,
    pub failed: BTreeMap<String, usize>,
    /// Work per second and engine.
    pub offered_load: f64,
    pub served_load: f64,
    pub goodput: f64,
    /// Of refusals, the part that came within 50 ms.
    pub refused_at_once: Option<f64>,
    /// The median, 95th and 99th percentiles, in seconds.
    pub ttft: Option<[Seconds; 3]>,
    pub inter_token: Option<[Seconds; 3]>,
    pub cache_hit_rate: f64,
    pub preemptions: u64,
    pub continuations: u64,
    pub recomputed_tokens: u64,
    /// Those tokens against the prompts and outputs of the served requests.
    pub recomputed_share: f64,
}

impl Summary {
    /// Of admitted requests, the part that met both objectives.
    pub fn attainment(&self) -> f64 {
        self.met_objectives as f64 / self.admitted.max(1) as f64
    }

    pub fn admitted_rate(&self) -> f64 {
        self.admitted as f64 / self.requests.max(1) as f64
    }

    /// Of all requests, refused ones too, the part that met both objectives.
    pub fn success_rate(&self) -> f64 {
        self.met_objectives as f64 / self.requests.max(1) as f64
    }
}

/// `values` must be sorted and not empty.
pub fn quantile(values: &[f64], fraction: f64) -> f64 {
    values[((values.len() as f64 * fraction) as usize).min(values.len() - 1)]
}

pub fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

/// Takes the load that each of several tenants of equal weight offered and was served. Returns
/// the largest relative distance of any from its max-min fair share of all that was served.
pub fn unfairness(tenants: &[(f64, f64)]) -> f64 {
    let mut tenants = tenants.to_vec();
    tenants.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut left: f64 = tenants.iter().map(|tenant| tenant.1).sum();
    let distances =
        tenants.iter().zip((1..=tenants.len()).rev()).map(|(&(offered, served), sharing)| {
            let fair = offered.min(left / sharing as f64);
            left -= fair;
            (served / fair - 1.0).abs()
        });
    distances.fold(0.0, f64::max)
}

impl Scorer {
    /// The samples that were scheduled in the window.
    pub fn in_window<'a>(
        &self,
        samples: impl IntoIterator<Item = &'a Sample<'a>, IntoIter: Clone>,
    ) -> impl Iterator<Item = &'a Sample<'a>> + Clone {
        samples.into_iter().filter(|sample| self.window.contains(&sample.planned.at))
    }

    /// The part of a served request's work that was done during the window. Work whose time is
    /// not known counts as done at the last moment that it could have been.
    fn work_in_window(&self, &Sample { planned, record }: &Sample) -> Seconds {
        let overlap = |end: Seconds, length: Seconds| {
            (end.min(self.window.end) - (end - length).max(self.window.start)).max(0.0)
        };
        let prefill = planned.prefill_work(&self.profile);
        let decode = |tokens| self.profile.decode_work(planned.prompt, tokens);
        if let Some(first_token) = record.first_token {
            let is_prefilled = first_token < self.window.end;
            let prefill = if is_prefilled { overlap(first_token, prefill) } else { 0.0 };
            return prefill + decode(record.tokens_in_window.clone());
        }
        let lone_step = self.profile.step_times.decode_time(1.0, planned.prompt.into());
        let least_time = prefill + lone_step * f64::from(record.tokens.max(1));
        let part = overlap(record.ended.unwrap_or_default(), least_time) / least_time;
        part * (prefill + decode(0..record.tokens))
    }

    /// `samples` should include the requests that were scheduled before the window.
    pub fn summarize<'a>(&self, samples: impl Iterator<Item = &'a Sample<'a>> + Clone) -> Summary {
        let engines = self.servers * self.profile.engines();
        let capacity = (self.window.end - self.window.start) * engines as f64;
        let is_met = |sample: &Sample| sample.meets(self.ttft, self.inter_token);
        let met = samples.clone().filter(|sample| is_met(sample));
        let goodput = met.fold(0.0, |sum, sample| sum + self.work_in_window(sample)) / capacity;
        let samples = self.in_window(samples);
        let mut summary = Summary { goodput, ..Summary::default() };
        let (mut at_once, mut cached, mut prompt, mut output) = (0.0, 0.0, 0.0, 0.0);
        for sample @ Sample { planned, record } in samples.clone() {
            let work = planned.work(&self.profile) / capacity;
            summary.requests += 1;
            summary.offered_load += work;
            summary.admitted += usize::from(sample.is_admitted());
            summary.met_objectives += usize::from(is_met(sample));
            summary.preemptions += u64::from(record.preemptions);
            summary.continuations += u64::from(record.continuations);
            summary.recomputed_tokens += u64::from(record.recomputed);
            match &record.outcome {
                Outcome::Served => {
                    summary.served_load += work;
                    cached += f64::from(record.cached);
                    prompt += f64::from(planned.prompt);
                    output += f64::from(record.tokens);
                }
                Outcome::Refused(code) => {
                    *summary.refused.entry(code.clone()).or_default() += 1;
                    at_once += f64::from(u8::from(
                        record.ended.is_some_and(|ended| ended - record.sent <= AT_ONCE),
                    ));
                }
                Outcome::Failed(why) => *summary.failed.entry(why.clone()).or_default() += 1,
                Outcome::Unfinished => {}
            }
        }
        let refused: usize = summary.refused.values().sum();
        let percentiles = |values: Vec<f64>| {
            (!values.is_empty()).then(|| [0.5, 0.95, 0.99].map(|at| quantile(&values, at)))
        };
        Summary {
            refused_at_once: (refused > 0).then(|| at_once / refused as f64),
            ttft: percentiles(sorted(samples.clone().filter_map(Sample::ttft))),
            inter_token: percentiles(sorted(samples.filter_map(Sample::inter_token))),
            cache_hit_rate: cached / f64::max(prompt, 1.0),
            recomputed_share: summary.recomputed_tokens as f64 / f64::max(prompt + output, 1.0),
            ..summary
        }
    }
}
