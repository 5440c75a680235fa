//! How many replicas a pool needs. It does no I/O and is told the time.
//!
//! It grows only under sustained pressure: refusals, a growing queue or late first tokens. It then
//! goes in one step to demand divided by one replica's capacity, counting replicas that are still
//! starting. It shrinks to the most that was needed during the scale-down window.

mod history;
mod learning;
mod merge;
#[cfg(test)]
mod tests;

use anteroom_admission::{Seconds, Signals};
use anteroom_config::Span;
use anteroom_config::autoscaler::Autoscaler;

use self::history::{History, RecentPeaks, Window};
use self::learning::{CapacityEstimate, StartupTime};
use self::merge::{Merger, Sample};

/// How often [`Scaler::decide`] expects to be called.
pub const INTERVAL: Seconds = 1.0;
/// Pressure that comes and goes is judged over this many surge windows.
const LONG_WINDOW: f64 = 6.0;
/// The fraction of first attempts that may be refused before that counts as pressure.
const TOLERATED_REFUSALS: f64 = 0.01;
/// The fewest first tokens from which a 95th percentile is taken.
const MIN_FIRST_TOKENS: u64 = 20;
/// Below this utilization, lateness and refusals are not caused by a lack of replicas.
const MIN_UTILIZATION: f64 = 0.5;
/// Without pressure, the pool is sized for its mean demand over this long.
const BASELINE_WINDOW: Seconds = 60.0;
/// The largest factor by which a pool grows in one step while its capacity is unknown.
const MAX_GROWTH_WITHOUT_CAPACITY: f64 = 4.0;
/// How long gateways may take to discover a pod that has become ready.
const DISCOVERY_TIME: Seconds = 10.0;

/// The target's current replica counts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fleet {
    /// Asked for, whether or not they have started.
    pub replicas: u32,
    pub ready: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleReason {
    /// A request has come to a pool with no replica.
    Waking,
    Shedding,
    QueueGrowing,
    QueueDeep,
    SlowFirstTokens,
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
    /// Demand as a number of fully used replicas. This and the fields below explain the decision.
    pub demand: Option<f64>,
    pub queue_depth: f64,
    pub refused_fraction: f64,
    pub ttft_p95: Option<Seconds>,
}

#[derive(Default)]
pub struct Scaler {
    merger: Merger,
    history: History,
    startup: StartupTime,
    capacity: CapacityEstimate,
    peaks: RecentPeaks,
    recommended: u32,
}

impl Scaler {
    /// `startup` is the start-up time that an earlier scaler learned, if any.
    pub fn new(startup: Option<Seconds>) -> Self {
        let mut scaler = Self::default();
        startup.into_iter().for_each(|duration| scaler.startup.record(duration));
        scaler
    }

    /// How long a pod takes from being asked for to being ready, once one has been seen.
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
        let long = LONG_WINDOW * spec.windows.surge.seconds();
        let sample = self.merger.merge(now, spec.pool(), reports);
        // Replace at most as many stalled pods as are ready, so a bad image cannot take every GPU.
        let stalled = self.startup.stalled.min(fleet.ready);
        let with_stalled =
            |needed: u32| if needed > 0 { needed.saturating_add(stalled) } else { 0 };
        let (needed, reason, basis) = match &sample {
            Some(sample) => {
                self.capacity.observe(sample);
                self.history.push(sample.clone(), long.max(BASELINE_WINDOW));
                let (needed, reason, basis) =
                    self.assess(spec, Fleet { replicas: current - stalled, ..fleet }, sample);
                (with_stalled(needed), reason, basis)
            }
            None => {
                self.history.clear();
                (current, ScaleReason::NoSignals, self.history.between(0.0, 0.0))
            }
        };
        let mut decision = Decision {
            replicas: 0,
            needed,
            reason,
            demand: self.capacity.get().map(|each| basis.demand() / each),
            queue_depth: sample.as_ref().map_or(0.0, |sample| sample.queue_depth),
            refused_fraction: basis.refused_fraction(),
            ttft_p95: basis.ttft().quantile(0.95),
        };
        let (span, window) = (basis.span(), self.scale_down_window(spec));
        let at = |utilization: f64| {
            with_stalled((decision.demand.unwrap_or(0.0) / utilization).ceil() as u32)
        };
        self.peaks.record(now, needed, now + window);
        // These samples count until the oldest of them leaves the scale-down window.
        self.peaks.record(now, at(1.0), now - span + window);
        if needed <= current && !reason.is_holding() {
            // Peaks count at full utilization, since a peak is already above the usual load. Only
            // the latest demand gets the headroom of `targets.utilization`.
            decision.needed =
                self.peaks.highest().max(needed).max(at(spec.targets.utilization)).min(current);
            decision.reason = match decision.needed {
                same if same == current => ScaleReason::Steady,
                0 => ScaleReason::Idle,
                _ => ScaleReason::Underused,
            };
        }
        decision.replicas = decision.needed.max(spec.min_replicas).min(spec.max_replicas);
        if decision.replicas.cmp(&current) != decision.needed.cmp(&current)
            && decision.replicas != current
        {
            decision.reason = ScaleReason::Bounds;
        }
        self.recommended = decision.replicas;
        decision
    }

    fn scale_down_window(&self, spec: &Autoscaler) -> Seconds {
        // A replica removed too early is missed for a whole start-up, so slow starters stay longer.
        let learned = (3.0 * self.startup.get()).clamp(120.0, 900.0);
        spec.windows.scale_down.map_or(learned, Span::seconds)
    }

    /// The fewest replicas needed now, why, and the samples to measure demand by. The count
    /// exceeds the current one only under pressure, or to wake an empty pool.
    fn assess(
        &self,
        spec: &Autoscaler,
        fleet: Fleet,
        latest: &Sample,
    ) -> (u32, ScaleReason, Window<'_>) {
        let window = spec
            .windows
            .scale_down
            .map_or(BASELINE_WINDOW, |window| window.seconds().min(BASELINE_WINDOW));
        let baseline = self.history.between(window.max(INTERVAL), 0.0);
        if fleet.replicas == 0 {
            let is_wanted = latest.is_backed_up();
            return (
                is_wanted.into(),
                if is_wanted { ScaleReason::Waking } else { ScaleReason::Steady },
                baseline,
            );
        }
        if fleet.ready > 0
            && !latest.has_backend
            && self.history.between(BASELINE_WINDOW, 0.0).demand() > 0.0
        {
            let is_found_soon = latest.at - self.startup.last_start < DISCOVERY_TIME;
            return (
                fleet.replicas,
                if is_found_soon { ScaleReason::Steady } else { ScaleReason::NoBackends },
                baseline,
            );
        }
        if let Some((reason, samples)) = self.pressure(spec, fleet, latest) {
            return (self.size_for(spec, fleet, latest, samples), reason, samples);
        }
        let needed = match self.capacity.get() {
            // Do not shrink while a gateway is silent, or while a queue persists.
            _ if !latest.is_complete => fleet.replicas,
            _ if self.history.backed_up(BASELINE_WINDOW).span() >= spec.windows.surge.seconds() => {
                fleet.replicas
            }
            None if !latest.is_idle() => fleet.replicas,
            _ => (!latest.is_idle()).into(),
        };
        (needed, ScaleReason::Steady, baseline)
    }

    /// The sign that the pool is too small, if there is one, and the samples to size it by.
    fn pressure(
        &self,
        spec: &Autoscaler,
        fleet: Fleet,
        latest: &Sample,
    ) -> Option<(ScaleReason, Window<'_>)> {
        let surge = spec.windows.surge.seconds();
        let ttft = spec.targets.ttft.map(Span::seconds).or(latest.ttft_objective);
        let symptom = |samples: Window| {
            let (first_tokens, depth) = (samples.ttft(), samples.mean(|sample| sample.queue_depth));
            let p95 =
                first_tokens.quantile(0.95).filter(|_| first_tokens.count() >= MIN_FIRST_TOKENS);
            let symptoms = [
                (ScaleReason::Shedding, samples.refused_fraction() > TOLERATED_REFUSALS),
                (ScaleReason::QueueGrowing, samples.queue_growth() > samples.noise()),
                (
                    ScaleReason::QueueDeep,
                    spec.targets
                        .queue_depth
                        .is_some_and(|most| depth > most * f64::from(fleet.ready)),
                ),
                (ScaleReason::SlowFirstTokens, p95.zip(ttft).is_some_and(|(p95, most)| p95 > most)),
            ];
            let least =
                self.capacity.get().unwrap_or(0.0) * f64::from(fleet.ready) * MIN_UTILIZATION;
            let found = symptoms.into_iter().find(|symptom| symptom.1).map(|symptom| symptom.0);
            found.filter(|_| samples.demand() >= least)
        };
        let (recent, long) =
            (self.history.between(surge, 0.0), self.history.between(LONG_WINDOW * surge, 0.0));
        let streak = self.history.backed_up(LONG_WINDOW * surge);
        if streak.span() >= surge - INTERVAL / 2.0 {
            // The longer window is the better measure, unless demand has risen again within it.
            let basis = if recent.demand_lower_bound() > streak.demand() { recent } else { streak };
            if let Some(reason) = symptom(recent).or(symptom(streak)) {
                return Some((reason, basis));
            }
        }
        // An unpaced pool has no queue, so a surge shows only as late first tokens.
        let earlier = self.history.between(2.0 * surge, surge);
        if [earlier, recent].map(symptom) == [Some(ScaleReason::SlowFirstTokens); 2] {
            return Some((ScaleReason::SlowFirstTokens, recent));
        }
        // Each third of the long window must show pressure, so that neither a blip nor the onset of a surge is enough.
        let third = LONG_WINDOW * surge / 3.0;
        let thirds =
            [2.0, 1.0, 0.0].map(|n| symptom(self.history.between((n + 1.0) * third, n * third)));
        Some((thirds.into_iter().reduce(Option::and)??, long))
    }

    /// The replicas needed to end the pressure, for the demand expected once they have started.
    fn size_for(&self, spec: &Autoscaler, fleet: Fleet, latest: &Sample, samples: Window) -> u32 {
        let (asked, ready) = (f64::from(fleet.replicas), f64::from(fleet.ready));
        let by_depth = spec.targets.queue_depth.map_or(0.0, |most| latest.queue_depth / most);
        let is_starting = fleet.ready < fleet.replicas;
        let (surge, since_start) =
            (spec.windows.surge.seconds(), latest.at - self.startup.last_start);
        let long = LONG_WINDOW * surge;
        // Pressure continues while pods start, so grow again only if demand clearly exceeds them.
        let lasting = self
            .history
            .between(surge, 0.0)
            .min_demand()
            .max(self.history.between(long, surge).demand_lower_bound());
        let by_demand = match self.capacity.get() {
            Some(each) if is_starting && lasting <= asked * each => asked,
            Some(each) => {
                let startup = self.startup.get();
                // The window that first shows pressure tends to be randomly busy, so discount it.
                let baseline = self.history.between(BASELINE_WINDOW, 0.0).demand();
                let demand = baseline.max(samples.demand_lower_bound()).min(samples.demand())
                    + (self.history.trend() * startup).min(samples.demand())
                    + latest.waiting_work / startup.max(BASELINE_WINDOW);
                demand / each / spec.targets.utilization
            }
            None if is_starting || since_start < samples.span() => asked,
            None => {
                let served = samples.mean(|sample| sample.dispatched);
                ready * (samples.demand() / served).min(MAX_GROWTH_WITHOUT_CAPACITY)
            }
        };
        // If demand does not explain the pressure, add one replica per long window until it ends.
        let is_settled = !is_starting && since_start > long;
        by_demand.max(by_depth).max(asked + f64::from(u8::from(is_settled))).ceil() as u32
    }
}
