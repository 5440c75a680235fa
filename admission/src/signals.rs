//! What a gateway reports of each pool, for dashboards and the autoscaler.
//!
//! *Work* is in weighted tokens: a prompt token counts 1, a cached one 0.1, an output token 2.

use serde::{Deserialize, Serialize};

use crate::{Bottleneck, Health, Histogram, Seconds};

/// The body of `/signals`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signals {
    /// Changes when the process restarts, and its totals with it.
    pub instance: String,
    /// The gateway's own clock, by which differences of totals become rates.
    pub uptime: Seconds,
    pub pools: Vec<PoolSignals>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolSignals {
    pub name: String,
    pub ttft_objective: Option<Seconds>,
    pub inter_token_objective: Option<Seconds>,
    /// While requests wait: why the next one cannot start.
    pub bottleneck: Option<Bottleneck>,
    /// Work per second that the usable backends can do; absent until the estimate for one has settled.
    pub capacity: Option<f64>,
    pub classes: Vec<ClassSignals>,
    pub backends: Vec<BackendSignals>,
    /// Backends that were drained or removed, until their last request ends.
    pub draining: Vec<BackendSignals>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClassSignals {
    pub name: String,
    pub best_effort: bool,
    /// The class's own objectives, or else the pool's.
    pub ttft_objective: Option<Seconds>,
    pub inter_token_objective: Option<Seconds>,
    /// Requests waiting for a backend, with their prompt tokens and their work.
    pub queue_depth: u64,
    pub waiting_tokens: f64,
    pub waiting_work: f64,
    /// The part of that work which is retries.
    pub waiting_retry_work: f64,
    /// Requests waiting for their own key's or tenant's cap. No other figure counts them.
    pub held: u64,
    #[serde(flatten)]
    pub totals: Totals,
}

/// Counted since the gateway started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// First attempts that were dispatched or refused for lack of capacity. A retry is not new
    /// demand, and neither is what a tenant's own limit refused.
    pub offered_requests: u64,
    pub offered_work: f64,
    /// The part of those that was refused.
    pub refused_requests: u64,
    pub refused_work: f64,
    /// Everything dispatched, retries included.
    pub dispatched_requests: u64,
    pub dispatched_work: f64,
    /// Streams only. `ttft` includes the wait in the queue; `inter_token` is each request's mean.
    pub ttft: Histogram,
    pub inter_token: Histogram,
    /// How many of each were over a configured objective. The histograms' buckets cannot tell that
    /// exactly.
    pub ttft_misses: u64,
    pub inter_token_misses: u64,
    /// Legs that were cut for a higher class, and legs whose backend failed.
    pub preemptions: u64,
    pub continuations: u64,
    /// The tokens that those legs had reached. A prefix cache may spare the engine most of them.
    pub recomputed_tokens: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BackendSignals {
    pub name: String,
    pub health: Health,
    pub in_flight: u64,
    /// How many typical requests it runs at once when full, and the work it then does a second.
    pub concurrency_limit: Option<f64>,
    pub capacity: Option<f64>,
    /// The learned time of one step at its present load.
    pub step_time: Option<Seconds>,
    /// Why it would not take a typical request now.
    pub bottleneck: Option<Bottleneck>,
}

impl Totals {
    pub(crate) fn first_token(&mut self, after: Seconds, objective: Option<Seconds>) {
        self.ttft.record(after);
        self.ttft_misses += u64::from(objective.is_some_and(|most| after > most));
    }

    pub(crate) fn stream_ended(&mut self, gap: Seconds, objective: Option<Seconds>) {
        self.inter_token.record(gap);
        self.inter_token_misses += u64::from(objective.is_some_and(|most| gap > most));
    }

    pub(crate) fn dispatched(&mut self, work: f64, is_retry: bool) {
        self.dispatched_requests += 1;
        self.dispatched_work += work;
        if !is_retry {
            self.offered_requests += 1;
            self.offered_work += work;
        }
    }

    pub(crate) fn refused(&mut self, work: f64, is_retry: bool) {
        if !is_retry {
            self.offered_requests += 1;
            self.offered_work += work;
            self.refused_requests += 1;
            self.refused_work += work;
        }
    }
}
