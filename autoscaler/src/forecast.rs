//! What a pool would do with each replica, by which pools that want the same GPUs are compared.

use anteroom_admission::Seconds;

use crate::history::History;
use crate::sizing::Facts;

/// The capacity of a pool that is not full may be overestimated by this fraction.
const CAPACITY_ERROR: f64 = 0.1;

/// The demand that is expected once a replica that is asked for now has started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    /// In fully used replicas: the least and the most that the samples support.
    pub least: f64,
    pub most: f64,
    /// The requests a second that one full replica serves.
    pub requests_each: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Forecast {
    /// The replicas needed without best-effort work.
    pub interactive: u32,
    /// The replicas that interactive work is expected to need for longer than a start-up.
    pub lasting: u32,
    pub interactive_demand: Demand,
    pub total_demand: Demand,
    /// How long a replica takes to start.
    pub startup: Seconds,
}

impl Demand {
    /// With no signals, a pool is taken to gain nothing by a replica, and to miss any that it loses.
    const UNKNOWN: Self = Self { least: 0.0, most: f64::INFINITY, requests_each: f64::INFINITY };

    /// `each` is the work a second that one replica can do.
    pub(crate) fn of(history: &History, facts: &Facts, each: Option<f64>) -> Self {
        let samples = history.between(facts.horizon(), 0.0);
        let Some((each, latest)) = each.zip(history.latest()).filter(|_| samples.span() > 0.0)
        else {
            let is_idle =
                history.latest().is_some_and(|it| it.is_idle()) && samples.demand() == 0.0;
            return if is_idle { Self::default() } else { Self::UNKNOWN };
        };
        // The middle of the samples lies half their span in the past.
        let ahead = samples.span() / 2.0 + facts.startup.get();
        let rise = (history.trend() * ahead).min(samples.demand());
        let backlog = latest.waiting_work / facts.clearing_time();
        let mean = samples.demand() + rise + backlog;
        let noise = samples.demand() - samples.demand_lower_bound();
        let requests = samples.total(|sample| sample.requests).max(latest.waiting);
        let work = samples.total(|sample| sample.work).max(latest.waiting_work);
        Self {
            least: (mean - noise) / each,
            most: (mean + noise) / (each * (1.0 - CAPACITY_ERROR)),
            requests_each: if work > 0.0 { each * requests / work } else { 0.0 },
        }
    }

    /// The requests a second that replica `number`, counted from 1, would at least serve.
    pub(crate) fn gain(self, number: u32) -> f64 {
        self.served(self.least, number)
    }

    /// The most that would be refused without it.
    pub(crate) fn loss(self, number: u32) -> f64 {
        self.served(self.most, number)
    }

    fn served(self, demand: f64, number: u32) -> f64 {
        let used = (demand - f64::from(number) + 1.0).min(1.0);
        if used > 0.0 { used * self.requests_each } else { 0.0 }
    }
}
