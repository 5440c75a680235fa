//! The replicas that one stream of samples calls for.
//!
//! It grows only under sustained pressure: refusals, a growing queue or late first tokens. It then
//! goes in one step to demand divided by one replica's capacity, counting replicas that are still
//! starting. It shrinks to the most that was needed during the scale-down window.

use anteroom_admission::Seconds;
use anteroom_config::Span;
use anteroom_config::autoscaler::Autoscaler;

use crate::history::{History, RecentPeaks, Window};
use crate::learning::StartupTime;
use crate::merge::{Classes, Sample};
use crate::{Decision, Fleet, Forecast, INTERVAL, ScaleReason};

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

/// Pressure on a pool whose usual load is over this fraction of its capacity is not from a surge.
const NEARLY_FULL: f64 = 0.75;
/// A size that proved too small is tried again once demand is this fraction of what it was then.
const RETRY_BELOW: f64 = 0.9;
/// Bounds the scale-down window that is learned, and the history that is kept.
const LONGEST_WINDOW: Seconds = 900.0;

/// What is known of the pool in one round, apart from its samples.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub now: Seconds,
    pub spec: &'a Autoscaler,
    /// The work that the pool is being sized for.
    pub classes: Classes,
    pub fleet: Fleet,
    pub startup: &'a StartupTime,
    /// The work a second that one replica can do.
    pub capacity: Option<f64>,
}

impl Facts<'_> {
    pub fn long_window(&self) -> Seconds {
        LONG_WINDOW * self.spec.windows.surge.seconds()
    }

    /// Demand that has lasted this long is expected to outlast a start-up.
    pub fn horizon(&self) -> Seconds {
        self.startup.get().min(LONGEST_WINDOW).max(self.long_window())
    }

    /// The time in which the pool is sized to clear a backlog.
    pub fn clearing_time(&self) -> Seconds {
        self.startup.get().max(BASELINE_WINDOW)
    }

    fn scale_down_window(&self) -> Seconds {
        // A replica removed too early is missed for a whole start-up, so slow starters stay longer.
        let learned = (3.0 * self.startup.get()).clamp(120.0, LONGEST_WINDOW);
        self.spec.windows.scale_down.map_or(learned, Span::seconds)
    }
}

#[derive(Default)]
pub struct Sizer {
    pub history: History,
    peaks: RecentPeaks,
    /// When the present run of pressure began, and when it last showed.
    pressure: Option<(Seconds, Seconds)>,
    /// The ready replicas when that run began and the work a second then, unless a surge caused it.
    too_few: Option<(u32, f64)>,
    /// What was needed when every gateway last answered.
    last_known: Option<u32>,
}

impl Sizer {
    /// The decision before `minReplicas` and `maxReplicas`, with no forecast.
    pub fn size(&mut self, facts: &Facts, sample: Option<Sample>) -> Decision {
        let Facts { now, spec, fleet, .. } = *facts;
        let current = fleet.replicas;
        // Replace at most as many stalled pods as are ready, so a bad image cannot take every GPU.
        let stalled = facts.startup.stalled.min(fleet.ready);
        let with_stalled =
            |needed: u32| if needed > 0 { needed.saturating_add(stalled) } else { 0 };
        // While signals are missing the pool keeps its size, and interactive work its part of it.
        let is_part = facts.classes == Classes::Interactive;
        let held = self.last_known.filter(|_| is_part).map_or(current, |known| known.min(current));
        let (needed, reason, basis) = match &sample {
            Some(sample) => {
                self.history.push(sample.clone(), facts.horizon().max(BASELINE_WINDOW));
                let fleet = Fleet { replicas: current - stalled, ..fleet };
                let (needed, reason, basis) =
                    self.assess(&Facts { fleet, ..*facts }, sample, held.saturating_sub(stalled));
                (with_stalled(needed), reason, basis)
            }
            None => {
                self.history.clear();
                (held, ScaleReason::NoSignals, self.history.between(0.0, 0.0))
            }
        };
        let mut decision = Decision {
            replicas: 0,
            needed,
            reason,
            forecast: Forecast::default(),
            demand: facts.capacity.map(|each| basis.demand() / each),
            queue_depth: sample.as_ref().map_or(0.0, |sample| sample.queue_depth),
            refused_fraction: basis.refused_fraction(),
            ttft_p95: basis.ttft().quantile(0.95),
        };
        let (span, work, window) = (basis.span(), basis.demand(), facts.scale_down_window());
        let demand = decision.demand.unwrap_or(0.0);
        if needed > current {
            self.note_pressure(facts);
        }
        self.pressure.take_if(|(_, last)| now - *last > facts.long_window());
        let at = |utilization: f64| with_stalled((demand / utilization).ceil() as u32);
        // Going back to a size that failed under this same load would only start a cycle.
        let failed = self.too_few.filter(|(_, load)| work > RETRY_BELOW * load);
        let filled = at(1.0).max(failed.map_or(0, |(replicas, _)| replicas + 1));
        // Until its part has been measured, all replicas count as interactive work's.
        let is_guess = is_part && self.last_known.is_none();
        let counts_for = if is_guess { window.min(BASELINE_WINDOW) } else { window };
        self.peaks.record(now, needed, now + counts_for);
        // These samples count until the oldest of them leaves the scale-down window.
        self.peaks.record(now, filled, now - span + window);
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
        if sample.is_some_and(|sample| sample.is_complete) {
            self.last_known = Some(decision.needed);
        }
        decision
    }

    fn note_pressure(&mut self, facts: &Facts) {
        if self.pressure.is_none() {
            let usual = self.history.between(facts.horizon(), 0.0).demand();
            let full = facts.capacity.unwrap_or(0.0) * f64::from(facts.fleet.ready);
            let is_usual = full > 0.0 && usual >= NEARLY_FULL * full;
            self.too_few = is_usual.then_some((facts.fleet.ready, usual));
        }
        self.pressure.get_or_insert((facts.now, facts.now)).1 = facts.now;
    }

    /// For how long the pool has needed more replicas than it has.
    pub fn shortage(&self) -> Seconds {
        self.pressure.map_or(0.0, |(first, last)| last - first)
    }

    /// The fewest replicas needed now, why, and the samples to measure demand by. The count
    /// exceeds the current one only under pressure, or to wake an empty pool. It is `held` while a
    /// gateway is silent.
    fn assess(&self, facts: &Facts, latest: &Sample, held: u32) -> (u32, ScaleReason, Window<'_>) {
        let Facts { spec, fleet, .. } = *facts;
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
            let is_found_soon = latest.at - facts.startup.last_start < DISCOVERY_TIME;
            return (
                fleet.replicas,
                if is_found_soon { ScaleReason::Steady } else { ScaleReason::NoBackends },
                baseline,
            );
        }
        if let Some((reason, samples)) = self.pressure(facts, latest) {
            return (self.size_for(facts, latest, samples), reason, samples);
        }
        // A loading replica is kept whatever woke it, so that says nothing of interactive need.
        let is_waking = facts.startup.is_waking && facts.classes == Classes::All;
        let needed = match facts.capacity {
            // Do not shrink while a gateway is silent, or while a queue persists.
            _ if !latest.is_complete => held,
            _ if self.history.backed_up(BASELINE_WINDOW).span() >= spec.windows.surge.seconds() => {
                fleet.replicas
            }
            None if !latest.is_idle() => fleet.replicas,
            _ => (!latest.is_idle() || is_waking).into(),
        };
        (needed, ScaleReason::Steady, baseline)
    }

    /// The sign that the pool is too small, if there is one, and the samples to size it by.
    fn pressure(&self, facts: &Facts, latest: &Sample) -> Option<(ScaleReason, Window<'_>)> {
        let Facts { spec, fleet, .. } = *facts;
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
            let least = facts.capacity.unwrap_or(0.0) * f64::from(fleet.ready) * MIN_UTILIZATION;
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
            // A backlog that came all at once, as a batch does, neither grows nor is shed.
            let clearable = |each| each * f64::from(fleet.replicas) * facts.clearing_time();
            if facts.capacity.is_some_and(|each| latest.waiting_work > clearable(each)) {
                return Some((ScaleReason::Backlog, basis));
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
    fn size_for(&self, facts: &Facts, latest: &Sample, samples: Window) -> u32 {
        let Facts { spec, fleet, .. } = *facts;
        let (asked, ready) = (f64::from(fleet.replicas), f64::from(fleet.ready));
        let by_depth = spec.targets.queue_depth.map_or(0.0, |most| latest.queue_depth / most);
        let is_starting = fleet.ready < fleet.replicas;
        let (surge, since_start) =
            (spec.windows.surge.seconds(), latest.at - facts.startup.last_start);
        let long = facts.long_window();
        // Pressure continues while pods start, so grow again only if demand clearly exceeds them.
        let lasting = self
            .history
            .between(surge, 0.0)
            .min_demand()
            .max(self.history.between(long, surge).demand_lower_bound());
        let lasting = lasting.max(latest.waiting_work / facts.clearing_time());
        let by_demand = match facts.capacity {
            Some(each) if is_starting && lasting <= asked * each => asked,
            Some(each) => {
                let startup = facts.startup.get();
                // The window that first shows pressure tends to be randomly busy, so discount it.
                let baseline = self.history.between(BASELINE_WINDOW, 0.0).demand();
                let demand = baseline.max(samples.demand_lower_bound()).min(samples.demand())
                    + (self.history.trend() * startup).min(samples.demand())
                    + latest.waiting_work / facts.clearing_time();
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
