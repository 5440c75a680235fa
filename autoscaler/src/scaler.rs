//! How many replicas one pool needs: for all its work, and for its interactive work alone.

use anteroom_admission::{Seconds, Signals};
use anteroom_config::autoscaler::Autoscaler;

use crate::forecast::{Demand, Forecast};
use crate::learning::{CapacityEstimate, StartupTime};
use crate::merge::{Classes, Merger};
use crate::sizing::{Facts, Sizer};

/// The target's current replica counts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fleet {
    /// Asked for, whether or not they have started.
    pub replicas: u32,
    pub ready: u32,
    /// Those behind a scheduling gate. They count as asked for, but have not begun to start.
    pub held: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleReason {
    /// A request has come to a pool with no replica.
    Waking,
    Shedding,
    QueueGrowing,
    QueueDeep,
    SlowFirstTokens,
    /// The work that waits would take longer than a start-up to clear.
    Backlog,
    Underused,
    Idle,
    /// It is outside `minReplicas` and `maxReplicas`.
    Bounds,
    Steady,
    /// No gateway that answers has the pool.
    NoSignals,
    /// Gateways cannot use the replicas that are ready, so more would not help.
    NoBackends,
}

impl ScaleReason {
    /// Whether the count is unchanged only because the pool's need cannot be judged.
    pub fn is_holding(self) -> bool {
        matches!(self, Self::NoSignals | Self::NoBackends)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decision {
    /// Within `minReplicas` and `maxReplicas`. The caller checks that there are GPUs for them.
    pub replicas: u32,
    /// The count before those bounds are applied.
    pub needed: u32,
    pub reason: ScaleReason,
    pub forecast: Forecast,
    /// Demand as a number of fully used replicas. This and the fields below explain the decision.
    pub demand: Option<f64>,
    pub queue_depth: f64,
    pub refused_fraction: f64,
    pub ttft_p95: Option<Seconds>,
}

/// The samples of some of the pool's classes, and the size that they call for.
#[derive(Default)]
struct View {
    merger: Merger,
    sizer: Sizer,
}

#[derive(Default)]
pub struct Scaler {
    total: View,
    interactive: View,
    startup: StartupTime,
    capacity: CapacityEstimate,
    recommended: u32,
}

impl Scaler {
    /// `startup` is the start-up time that an earlier scaler learned, if any.
    pub fn new(startup: Option<Seconds>) -> Self {
        let mut scaler = Self::default();
        startup.into_iter().for_each(|duration| scaler.startup.record(duration));
        scaler
    }

    /// How long a replica takes from being asked for to being ready, once one has been seen.
    pub fn startup(&self) -> Option<Seconds> {
        self.startup.learned()
    }

    /// `reports` has an entry for each gateway, `None` if it did not answer.
    pub fn decide(
        &mut self,
        now: Seconds,
        spec: &Autoscaler,
        fleet: Fleet,
        reports: &[Option<Signals>],
    ) -> Decision {
        self.startup.observe(now, fleet);
        // A recommendation counts as followed; otherwise every round would repeat it as a change.
        let current = fleet.replicas.max(if spec.recommend_only { self.recommended } else { 0 });
        let pool = spec.pool();
        let sample = self.total.merger.merge(now, pool, Classes::All, reports);
        let interactive = self.interactive.merger.merge(now, pool, Classes::Interactive, reports);
        sample.iter().for_each(|sample| self.capacity.observe(sample));
        let facts = Facts {
            now,
            spec,
            classes: Classes::All,
            fleet: Fleet { replicas: current, ..fleet },
            startup: &self.startup,
            capacity: self.capacity.get(),
        };
        let total = self.total.sizer.size(&facts, sample);
        let interactive = self
            .interactive
            .sizer
            .size(&Facts { classes: Classes::Interactive, ..facts }, interactive);
        let forecast = self.forecast(&facts, interactive.needed.min(spec.max_replicas));
        let mut decision = if interactive.needed > total.needed { interactive } else { total };
        decision.forecast = forecast;
        decision.replicas = decision.needed.max(spec.min_replicas).min(spec.max_replicas);
        if decision.replicas.cmp(&current) != decision.needed.cmp(&current)
            && decision.replicas != current
        {
            decision.reason = ScaleReason::Bounds;
        }
        self.recommended = decision.replicas;
        decision
    }

    fn forecast(&self, facts: &Facts, interactive: u32) -> Forecast {
        let (total, own) = (&self.total.sizer, &self.interactive.sizer);
        // Until its capacity is known, the pool is taken to be full with what it is sent.
        let sent = total.history.between(facts.horizon(), 0.0).mean(|sample| sample.dispatched);
        let when_full = (sent > 0.0).then(|| sent / f64::from(facts.fleet.ready.max(1)));
        let [total_demand, interactive_demand] = [total, own]
            .map(|sizer| Demand::of(&sizer.history, facts, facts.capacity.or(when_full)));
        // The older half of the window keeps a burst that has just begun from counting.
        let (window, startup) = (facts.long_window(), facts.startup.get());
        let [whole, older] = [0.0, window / 2.0].map(|to| own.history.between(window, to).demand());
        let recent = whole.min(older) + (own.history.trend() * startup).min(whole);
        let demand = facts.capacity.map_or(0.0, |each| recent / each).max(interactive_demand.least);
        let by_demand = (demand / facts.spec.targets.utilization).ceil() as u32;
        let has_lasted = own.shortage() >= window;
        let lasting = if has_lasted { by_demand.max(interactive) } else { by_demand };
        Forecast { interactive, lasting, interactive_demand, total_demand, startup }
    }
}
