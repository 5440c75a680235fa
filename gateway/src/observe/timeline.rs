//! The last minutes, sampled once a second, so that a dashboard that has just opened has a past.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anteroom_admission::{ClassSignals, PoolSignals, Seconds, Totals};
use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio::time::MissedTickBehavior;

use super::activity::{Fate, Group};
use crate::exchange::Outcome;
use crate::state::Gateway;

/// In samples: the charts, the tables, and the stretch that a percentile is taken over.
const CHARTED: usize = 300;
const TABULATED: usize = 60;
const SMOOTHED: usize = 5;
const MAX_TROUBLES: usize = 50;

/// Requests a second, through the whole gateway.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Traffic {
    pub offered: f64,
    pub served: f64,
    pub refused: f64,
    pub would_refuse: f64,
}

/// One class of one pool. Each list has an entry for each sample, oldest first.
#[derive(Default, Serialize)]
pub struct Lane {
    pub queue_depth: VecDeque<u64>,
    /// 95th percentiles.
    pub ttft: VecDeque<Option<f32>>,
    pub inter_token: VecDeque<Option<f32>>,
    #[serde(skip)]
    totals: VecDeque<Totals>,
    /// First tokens and their misses, then ended streams and theirs.
    #[serde(skip)]
    counts: VecDeque<[u64; 4]>,
}

#[derive(Default)]
pub struct Timeline {
    pub traffic: VecDeque<Traffic>,
    /// By pool and class.
    pub lanes: BTreeMap<(String, String), Lane>,
    /// Oldest first.
    pub seconds: VecDeque<Arc<[Group]>>,
    pub troubles: VecDeque<(DateTime<Utc>, Group)>,
    last: Seconds,
    active: u64,
}

fn keep<T>(list: &mut VecDeque<T>, most: usize, item: T) {
    list.drain(..(list.len() + 1).saturating_sub(most));
    list.push_back(item);
}

impl Lane {
    fn sample(&mut self, class: ClassSignals) {
        let (now, none) = (class.totals, Totals::default());
        let earlier = self.totals.front().unwrap_or(&none);
        let [ttft, inter_token] =
            [(&now.ttft, &earlier.ttft), (&now.inter_token, &earlier.inter_token)].map(
                |(now, earlier)| now.since(earlier).quantile(0.95).map(|seconds| seconds as f32),
            );
        keep(&mut self.queue_depth, CHARTED, class.queue_depth + class.held);
        keep(&mut self.ttft, CHARTED, ttft);
        keep(&mut self.inter_token, CHARTED, inter_token);
        let counts =
            [now.ttft.count(), now.ttft_misses, now.inter_token.count(), now.inter_token_misses];
        keep(&mut self.counts, TABULATED, counts);
        keep(&mut self.totals, SMOOTHED, now);
    }

    /// The parts of the last minute's streams that missed each objective, if there were any.
    pub fn missed(&self) -> [Option<f64>; 2] {
        [0, 2].map(|at| {
            let (first, last) = (self.counts.front()?, self.counts.back()?);
            let [all, missed] = [at, at + 1].map(|at| last[at].saturating_sub(first[at]));
            (all > 0).then(|| missed as f64 / all as f64)
        })
    }
}

impl Timeline {
    fn sample(
        &mut self,
        now: Seconds,
        clock: DateTime<Utc>,
        pools: Vec<PoolSignals>,
        mut groups: Vec<Group>,
        active: u64,
    ) {
        let mut before = std::mem::take(&mut self.lanes);
        for pool in pools {
            for class in pool.classes {
                let key = (pool.name.clone(), class.name.clone());
                let mut lane = before.remove(&key).unwrap_or_default();
                lane.sample(class);
                self.lanes.insert(key, lane);
            }
        }
        let count = |is_wanted: fn(&Fate) -> bool| {
            groups
                .iter()
                .filter(|group| is_wanted(&group.fate))
                .map(|group| group.requests)
                .sum::<u64>()
        };
        let span = now - std::mem::replace(&mut self.last, now);
        let counts = [
            // What came in has either ended or is still here.
            (count(|_| true) + active).saturating_sub(std::mem::replace(&mut self.active, active)),
            count(|fate| fate.outcome == Outcome::OK || fate.is_dry_run),
            count(|fate| fate.outcome.is_refusal() && !fate.is_dry_run),
            count(|fate| fate.is_dry_run),
        ];
        let [offered, served, refused, would_refuse] =
            counts.map(|count| (count as f64 / span * 10.0).round() / 10.0);
        keep(&mut self.traffic, CHARTED, Traffic { offered, served, refused, would_refuse });
        groups.sort_by_key(|group| group.requests);
        for group in groups.iter().filter(|group| group.is_trouble()) {
            keep(&mut self.troubles, MAX_TROUBLES, (clock, group.clone()));
        }
        keep(&mut self.seconds, TABULATED, groups.into());
    }
}

pub async fn keep_timeline(gateway: Arc<Gateway>) {
    let second = Duration::from_secs(1);
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + second, second);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let (now, pools) = gateway.desk.decide(|admission, now| (now, admission.signals()));
        gateway.timeline.lock().sample(
            now,
            Utc::now(),
            pools,
            gateway.activity.take(),
            gateway.lifecycle.requests.get() as u64,
        );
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
        let fate = Fate { pool: None, class: None, outcome, is_dry_run: false };
        let (id, quota) = (crate::exchange::RequestId::random(), Default::default());
        Group { caller: None, fate, requests, tokens: 0, id, retry_after: None, quota }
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
        let lengths: Vec<_> = timeline.lanes.values().map(|lane| lane.ttft.len()).collect();
        assert_eq!(
            (timeline.traffic.len(), timeline.seconds.len(), lengths),
            (CHARTED, TABULATED, vec![CHARTED])
        );
    }
}
