//! The last minutes, sampled once a second, so that the dashboard's charts are full when it opens.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anteroom_admission::{ClassSignals, PoolSignals, Seconds, Totals};
use chrono::{DateTime, Utc};
use serde::Serialize;

use super::Outcome;
use super::activity::{Group, RequestResult};

/// How many samples the charts show, the tables sum, and a percentile is taken over.
const CHARTED: usize = 300;
const TABULATED: usize = 60;
const SMOOTHED: usize = 5;
const MAX_FAILURES: usize = 50;
const MAX_TENANTS: usize = 1000;

/// Requests a second, through the whole gateway.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Traffic {
    pub offered: f64,
    pub served: f64,
    pub refused: f64,
    /// By a backend, with an error of any kind.
    pub failed: f64,
    pub would_refuse: f64,
}

/// One class of one pool. Each list has an entry for each sample, oldest first.
#[derive(Default, Serialize)]
pub struct ClassHistory {
    pub queue_depth: VecDeque<u64>,
    /// 95th percentiles.
    pub ttft: VecDeque<Option<f32>>,
    pub inter_token: VecDeque<Option<f32>>,
    #[serde(skip)]
    totals: VecDeque<Totals>,
    /// Running totals of: first tokens, those that were late, ended streams, those that were slow, preemptions.
    #[serde(skip)]
    counts: VecDeque<[u64; 5]>,
}

#[derive(Default)]
pub struct Timeline {
    pub traffic: VecDeque<Traffic>,
    /// By pool and class.
    pub classes: BTreeMap<(String, String), ClassHistory>,
    /// Oldest first.
    pub seconds: VecDeque<Arc<[Group]>>,
    pub failures: VecDeque<(DateTime<Utc>, Group)>,
    /// When each of the latest tenants last had a request end.
    pub last_seen: BTreeMap<Arc<str>, DateTime<Utc>>,
    last: Seconds,
    active: u64,
}

fn push_bounded<T>(list: &mut VecDeque<T>, most: usize, item: T) {
    list.drain(..(list.len() + 1).saturating_sub(most));
    list.push_back(item);
}

impl ClassHistory {
    fn sample(&mut self, class: ClassSignals) {
        let (now, none) = (class.totals, Totals::default());
        if self.counts.is_empty() {
            self.counts.push_back([0; 5]);
        }
        let earlier = self.totals.front().unwrap_or(&none);
        let [ttft, inter_token] =
            [(&now.ttft, &earlier.ttft), (&now.inter_token, &earlier.inter_token)].map(
                |(now, earlier)| now.since(earlier).quantile(0.95).map(|seconds| seconds as f32),
            );
        push_bounded(&mut self.queue_depth, CHARTED, class.queue_depth + class.held);
        push_bounded(&mut self.ttft, CHARTED, ttft);
        push_bounded(&mut self.inter_token, CHARTED, inter_token);
        let counts = [
            now.ttft.count(),
            now.ttft_misses,
            now.inter_token.count(),
            now.inter_token_misses,
            now.preemptions,
        ];
        push_bounded(&mut self.counts, TABULATED, counts);
        push_bounded(&mut self.totals, SMOOTHED, now);
    }

    /// In the last minute.
    pub fn preemptions(&self) -> u64 {
        self.counts
            .front()
            .zip(self.counts.back())
            .map_or(0, |(first, last)| last[4].saturating_sub(first[4]))
    }

    /// The fractions of the last minute's streams that missed the first-token and inter-token objectives.
    pub fn missed(&self) -> [Option<f64>; 2] {
        [0, 2].map(|at| {
            let (first, last) = (self.counts.front()?, self.counts.back()?);
            let [all, missed] = [at, at + 1].map(|at| last[at].saturating_sub(first[at]));
            (all > 0).then(|| missed as f64 / all as f64)
        })
    }
}

impl Timeline {
    pub fn sample(
        &mut self,
        now: Seconds,
        clock: DateTime<Utc>,
        pools: Vec<PoolSignals>,
        mut groups: Vec<Group>,
        active: u64,
    ) {
        let mut before = std::mem::take(&mut self.classes);
        for pool in pools {
            for class in pool.classes {
                let key = (pool.name.clone(), class.name.clone());
                let mut history = before.remove(&key).unwrap_or_default();
                history.sample(class);
                self.classes.insert(key, history);
            }
        }
        let count = |is_wanted: fn(&RequestResult) -> bool| {
            groups
                .iter()
                .filter(|group| is_wanted(&group.result))
                .map(|group| group.requests)
                .sum::<u64>()
        };
        let span = now - std::mem::replace(&mut self.last, now);
        let counts = [
            // Arrivals are the requests that ended plus the growth of those still active.
            (count(|_| true) + active).saturating_sub(std::mem::replace(&mut self.active, active)),
            count(|result| result.outcome == Outcome::OK || result.is_dry_run),
            count(|result| result.outcome.is_refusal() && !result.is_dry_run),
            count(|result| result.outcome.0.starts_with("backend_")),
            count(|result| result.is_dry_run && result.outcome != Outcome::CANNOT_TELL),
        ];
        let [offered, served, refused, failed, would_refuse] =
            counts.map(|count| (count as f64 / span * 10.0).round() / 10.0);
        push_bounded(
            &mut self.traffic,
            CHARTED,
            Traffic { offered, served, refused, failed, would_refuse },
        );
        groups.sort_by_key(|group| group.requests);
        for group in groups.iter().filter(|group| group.result.outcome.is_failure()) {
            push_bounded(&mut self.failures, MAX_FAILURES, (clock, group.clone()));
        }
        self.last_seen.extend(
            groups.iter().flat_map(|group| &group.caller).map(|it| (it.tenant.clone(), clock)),
        );
        if self.last_seen.len() > MAX_TENANTS {
            let mut times: Vec<_> = self.last_seen.values().copied().collect();
            let median = *times.select_nth_unstable(MAX_TENANTS / 2).1;
            self.last_seen.retain(|_, time| *time > median);
        }
        push_bounded(&mut self.seconds, TABULATED, groups.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(name: &str) -> Vec<PoolSignals> {
        vec![PoolSignals {
            name: name.into(),
            classes: vec![ClassSignals::default()],
            ..PoolSignals::default()
        }]
    }

    fn ended(outcome: Outcome, requests: u64) -> Group {
        let result = RequestResult {
            pool: None,
            class: None,
            outcome,
            is_dry_run: false,
            limit: None,
            status: None,
        };
        let (id, (retry_after, bottleneck, backend, requested_model)) =
            (crate::telemetry::record::RequestId::random(), Default::default());
        Group {
            caller: None,
            result,
            requests,
            tokens: 0,
            id,
            retry_after,
            bottleneck,
            backend,
            requested_model,
        }
    }

    #[test]
    fn each_request_is_offered_once_and_history_is_bounded() {
        let (mut timeline, clock) = (Timeline::default(), DateTime::UNIX_EPOCH);
        timeline.sample(1.0, clock, pool("a"), vec![ended(Outcome::OK, 10)], 30);
        timeline.sample(
            3.0,
            clock,
            pool("a"),
            vec![ended(Outcome::OK, 20), ended(Outcome("no_backend"), 10)],
            0,
        );
        let rates: Vec<_> = timeline
            .traffic
            .iter()
            .map(|point| [point.offered, point.served, point.refused])
            .collect();
        assert_eq!(rates, [[40.0, 10.0, 0.0], [0.0, 10.0, 5.0]]);
        for second in 4..1000 {
            timeline.sample(
                second.into(),
                clock,
                pool(&second.min(500).to_string()),
                Vec::new(),
                0,
            );
        }
        let lengths: Vec<_> = timeline.classes.values().map(|history| history.ttft.len()).collect();
        assert_eq!(
            (timeline.traffic.len(), timeline.seconds.len(), lengths),
            (CHARTED, TABULATED, vec![CHARTED])
        );
    }
}
