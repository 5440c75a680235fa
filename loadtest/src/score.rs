//! What happened to each request, and the figures that follow from it.
//!
//! A request's *work* is the engine time that it takes with no cache and without the steps' base
//! cost. *Goodput* is the work of the requests that met both objectives, per second and engine.

use std::collections::BTreeMap;
use std::ops::Range;

use anteroom_admission::Seconds;
use serde::Serialize;

use crate::engine::Profile;
use crate::traffic::Planned;

/// A refusal this soon was made on arrival, not after a wait.
const AT_ONCE: Seconds = 0.05;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub fate: Fate,
    pub retries: u32,
    /// When its last attempt began; then when that got its first token, and when it ended.
    pub sent: Seconds,
    pub first_token: Option<Seconds>,
    pub ended: Option<Seconds>,
    pub tokens: u32,
    pub cached: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Fate {
    /// Still waiting or running when the run ended.
    #[default]
    Unfinished,
    Served,
    Refused(String),
    Failed(String),
}

/// How a run is judged.
#[derive(Clone, Debug)]
pub struct Yardstick {
    pub ttft: Seconds,
    pub inter_token: Seconds,
    /// Defines work.
    pub profile: Profile,
    pub engines: usize,
    /// Only requests scheduled in this time count.
    pub window: Range<Seconds>,
}

/// A request with its record.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub planned: &'a Planned,
    pub record: &'a Record,
}

impl Case<'_> {
    pub fn is_admitted(&self) -> bool {
        matches!(self.record.fate, Fate::Served | Fate::Unfinished)
    }

    /// From its scheduled start, so that retries and a slow client count. Where no first token
    /// was seen, the whole reply stands in for it.
    pub fn ttft(&self) -> Option<Seconds> {
        let first = self.record.first_token.or(self.record.ended).filter(|_| self.is_admitted());
        first.map(|first| first - self.planned.at)
    }

    pub fn inter_token(&self) -> Option<Seconds> {
        let Record { first_token, ended, tokens, .. } = *self.record;
        (self.record.fate == Fate::Served && tokens > 1)
            .then_some((ended? - first_token?) / f64::from(tokens - 1))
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

/// Given what tenants of equal weight offered and were served: the largest relative distance of
/// any from its max-min share of all that was served.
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

impl Yardstick {
    pub fn cases<'a>(&self, planned: &'a [Planned], records: &'a [Record]) -> Vec<Case<'a>> {
        let all = planned.iter().zip(records).map(|(planned, record)| Case { planned, record });
        all.filter(|case| self.window.contains(&case.planned.at)).collect()
    }

    /// No engine can do more within `inter_token`, except through its prefix cache.
    pub fn ceiling(&self) -> f64 {
        (1.0 - self.profile.base() / self.inter_token).max(0.0)
    }

    pub fn is_met(&self, case: &Case) -> bool {
        // A reply that was seen only whole is allowed both objectives' time together.
        let unseen = if case.record.first_token.is_none() {
            case.record.tokens.saturating_sub(1)
        } else {
            0
        };
        case.record.fate == Fate::Served
            && case
                .ttft()
                .is_some_and(|ttft| ttft <= self.ttft + self.inter_token * f64::from(unseen))
            && case.inter_token().is_none_or(|gap| gap <= self.inter_token)
    }

    pub fn summarize<'a>(&self, cases: impl Iterator<Item = &'a Case<'a>> + Clone) -> Summary {
        let capacity = (self.window.end - self.window.start) * self.engines as f64;
        let mut summary = Summary::default();
        let (mut at_once, mut cached, mut prompt) = (0.0, 0.0, 0.0);
        for case @ Case { planned, record } in cases.clone() {
            let work = self.profile.work(planned.prompt, planned.output) / capacity;
            summary.requests += 1;
            summary.offered_load += work;
            summary.admitted += usize::from(case.is_admitted());
            if self.is_met(case) {
                summary.met_objectives += 1;
                summary.goodput += work;
            }
            match &record.fate {
                Fate::Served => {
                    summary.served_load += work;
                    cached += f64::from(record.cached);
                    prompt += f64::from(planned.prompt);
                }
                Fate::Refused(code) => {
                    *summary.refused.entry(code.clone()).or_default() += 1;
                    at_once += f64::from(u8::from(
                        record.ended.is_some_and(|ended| ended - record.sent <= AT_ONCE),
                    ));
                }
                Fate::Failed(why) => *summary.failed.entry(why.clone()).or_default() += 1,
                Fate::Unfinished => {}
            }
        }
        let refused: usize = summary.refused.values().sum();
        let percentiles = |values: Vec<f64>| {
            (!values.is_empty()).then(|| [0.5, 0.95, 0.99].map(|at| quantile(&values, at)))
        };
        Summary {
            refused_at_once: (refused > 0).then(|| at_once / refused as f64),
            ttft: percentiles(sorted(cases.clone().filter_map(Case::ttft))),
            inter_token: percentiles(sorted(cases.filter_map(Case::inter_token))),
            cache_hit_rate: cached / f64::max(prompt, 1.0),
            ..summary
        }
    }
}
