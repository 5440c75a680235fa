//! How many replicas a pool needs. It does no I/O and is told the time.
//!
//! The queue and the first-token times say *whether* to grow: only under pressure that lasts.
//! Demand over one replica's capacity says *how far*, so one step gets there, and replicas that
//! are still starting count. It shrinks to the most that was needed in a long window.

mod history;
mod learning;
mod merge;
#[cfg(test)]
mod tests;

use anteroom_admission::{Seconds, Signals};
use anteroom_config::Span;
use anteroom_config::autoscaler::Autoscaler;

use self::history::{History, Peaks, Stretch};
use self::learning::{Capacity, Startup};
use self::merge::{Merger, Sample};

/// How often [`Scaler::decide`] expects to be called.
pub const INTERVAL: Seconds = 1.0;
/// Pressure that comes and goes is judged over this many surge windows.
const LONG_WINDOW: f64 = 6.0;
/// The part of first attempts that may be refused before that counts as pressure.
const TOLERATED_REFUSALS: f64 = 0.01;
/// Fewer first tokens than this have no 95th percentile.
const LEAST_FIRST_TOKENS: u64 = 20;
/// Below this utilization, what is late or refused would be so with more replicas too.
const LEAST_UTILIZATION: f64 = 0.5;
/// What the pool needs while under no pressure is its mean demand over this long.
const USUAL: Seconds = 60.0;
/// The most that a pool grows by at once while nothing is known of its capacity.
const BLIND_GROWTH: f64 = 4.0;
/// Gateways have found a ready pod by then.
const DISCOVERY: Seconds = 10.0;

/// The target as it stands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fleet {
    /// Asked for, whether or not they have started.
    pub replicas: u32,
    pub ready: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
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

impl Why {
    /// Whether the count stands only because the pool's need cannot be judged.
    pub fn is_holding(self) -> bool {
        matches!(self, Self::NoSignals | Self::NoBackends)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decision {
    /// Within the bounds. Whether there are GPUs for them is for the caller to find.
    pub replicas: u32,
    /// The same with no bounds.
    pub needed: u32,
    pub why: Why,
    /// What it rests on: demand as a number of fully used replicas, and the pool's state.
    pub demand: Option<f64>,
    pub queue_depth: f64,
    pub refused_part: f64,
    pub ttft_p95: Option<Seconds>,
}

#[derive(Default)]
pub struct Scaler {
    merger: Merger,
    history: History,
    startup: Startup,
    capacity: Capacity,
    peaks: Peaks,
    recommended: u32,
}

impl Scaler {
    /// `startup` is what an earlier one had learned.
    pub fn new(startup: Option<Seconds>) -> Self {
        let mut scaler = Self::default();
        startup.into_iter().for_each(|took| scaler.startup.record(took));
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
        // A recommendation stands as if it had been followed, or it would be made afresh each time.
        let current = fleet.replicas.max(if spec.recommend_only { self.recommended } else { 0 });
        let long = LONG_WINDOW * spec.windows.surge.seconds();
        let sample = self.merger.merge(now, spec.pool(), reports);
        // No more are made up for than work, or a bad image would take every GPU.
        let stalled = self.startup.stalled.min(fleet.ready);
        let with_stalled =
            |needed: u32| if needed > 0 { needed.saturating_add(stalled) } else { 0 };
        let (needed, why, basis) = match &sample {
            Some(sample) => {
                self.capacity.observe(sample);
                self.history.push(sample.clone(), long.max(USUAL));
                let (needed, why, basis) =
                    self.assess(spec, Fleet { replicas: current - stalled, ..fleet }, sample);
                (with_stalled(needed), why, basis)
            }
            None => {
                self.history.clear();
                (current, Why::NoSignals, self.history.ago(0.0, 0.0))
            }
        };
        let mut decision = Decision {
            replicas: 0,
            needed,
            why,
            demand: self.capacity.get().map(|each| basis.demand() / each),
            queue_depth: sample.as_ref().map_or(0.0, |sample| sample.queue_depth),
            refused_part: basis.refused_part(),
            ttft_p95: basis.ttft().quantile(0.95),
        };
        let (span, window) = (basis.span(), self.scale_down_window(spec));
        let at = |utilization: f64| {
            with_stalled((decision.demand.unwrap_or(0.0) / utilization).ceil() as u32)
        };
        self.peaks.note(now, needed, now + window);
        // A stretch counts for as long as all of it lies within the window.
        self.peaks.note(now, at(1.0), now - span + window);
        if needed <= current && !why.is_holding() {
            // The busiest minute is a margin in itself, so only the latest is given another.
            decision.needed =
                self.peaks.highest().max(needed).max(at(spec.targets.utilization)).min(current);
            decision.why = match decision.needed {
                same if same == current => Why::Steady,
                0 => Why::Idle,
                _ => Why::Underused,
            };
        }
        decision.replicas = decision.needed.max(spec.min_replicas).min(spec.max_replicas);
        if decision.replicas.cmp(&current) != decision.needed.cmp(&current)
            && decision.replicas != current
        {
            decision.why = Why::Bounds;
        }
        self.recommended = decision.replicas;
        decision
    }

    fn scale_down_window(&self, spec: &Autoscaler) -> Seconds {
        // Giving a replica up too early costs a start-up with too few, so a slow one is kept longer.
        let learned = (3.0 * self.startup.get()).clamp(120.0, 900.0);
        spec.windows.scale_down.map_or(learned, Span::seconds)
    }

    /// The replicas needed now whatever the mean demand, and the samples to judge by. Only
    /// pressure makes that more than there are.
    fn assess(&self, spec: &Autoscaler, fleet: Fleet, latest: &Sample) -> (u32, Why, Stretch<'_>) {
        let window = spec.windows.scale_down.map_or(USUAL, |window| window.seconds().min(USUAL));
        let usual = self.history.ago(window.max(INTERVAL), 0.0);
        if fleet.replicas == 0 {
            let is_wanted = latest.is_backed_up();
            return (is_wanted.into(), if is_wanted { Why::Waking } else { Why::Steady }, usual);
        }
        if fleet.ready > 0 && !latest.has_backend && self.history.ago(USUAL, 0.0).demand() > 0.0 {
            let is_found_soon = latest.at - self.startup.last_start < DISCOVERY;
            return (
                fleet.replicas,
                if is_found_soon { Why::Steady } else { Why::NoBackends },
                usual,
            );
        }
        if let Some((why, stretch)) = self.pressure(spec, fleet, latest) {
            return (self.size_for(spec, fleet, latest, stretch), why, stretch);
        }
        let needed = match self.capacity.get() {
            // What a silent gateway sees is unknown, and a pool with a standing queue is all in use.
            _ if !latest.is_complete => fleet.replicas,
            _ if self.history.backed_up(USUAL).span() >= spec.windows.surge.seconds() => {
                fleet.replicas
            }
            None if !latest.is_idle() => fleet.replicas,
            _ => (!latest.is_idle()).into(),
        };
        (needed, Why::Steady, usual)
    }

    /// What shows that the pool is too small, if anything does, and the samples to size it by.
    fn pressure(
        &self,
        spec: &Autoscaler,
        fleet: Fleet,
        latest: &Sample,
    ) -> Option<(Why, Stretch<'_>)> {
        let surge = spec.windows.surge.seconds();
        let ttft = spec.targets.ttft.map(Span::seconds).or(latest.ttft_objective);
        let symptom = |stretch: Stretch| {
            let (first_tokens, depth) = (stretch.ttft(), stretch.mean(|sample| sample.queue_depth));
            let p95 =
                first_tokens.quantile(0.95).filter(|_| first_tokens.count() >= LEAST_FIRST_TOKENS);
            let symptoms = [
                (Why::Shedding, stretch.refused_part() > TOLERATED_REFUSALS),
                (Why::QueueGrowing, stretch.queue_growth() > stretch.chance()),
                (
                    Why::QueueDeep,
                    spec.targets
                        .queue_depth
                        .is_some_and(|most| depth > most * f64::from(fleet.ready)),
                ),
                (Why::SlowFirstTokens, p95.zip(ttft).is_some_and(|(p95, most)| p95 > most)),
            ];
            let least =
                self.capacity.get().unwrap_or(0.0) * f64::from(fleet.ready) * LEAST_UTILIZATION;
            let found = symptoms.into_iter().find(|symptom| symptom.1).map(|symptom| symptom.0);
            found.filter(|_| stretch.demand() >= least)
        };
        let (recent, long) =
            (self.history.ago(surge, 0.0), self.history.ago(LONG_WINDOW * surge, 0.0));
        let streak = self.history.backed_up(LONG_WINDOW * surge);
        if streak.span() >= surge - INTERVAL / 2.0 {
            // The longer stretch is the better measure, unless demand has risen again within it.
            let basis = if recent.sure_demand() > streak.demand() { recent } else { streak };
            if let Some(why) = symptom(recent).or(symptom(streak)) {
                return Some((why, basis));
            }
        }
        // A pool that lets everything through has no queue, and shows a surge only by its lateness.
        let earlier = self.history.ago(2.0 * surge, surge);
        if [earlier, recent].map(symptom) == [Some(Why::SlowFirstTokens); 2] {
            return Some((Why::SlowFirstTokens, recent));
        }
        // Each third must show it, so that neither a blip nor the onset of a surge is enough.
        let third = LONG_WINDOW * surge / 3.0;
        let thirds =
            [2.0, 1.0, 0.0].map(|n| symptom(self.history.ago((n + 1.0) * third, n * third)));
        Some((thirds.into_iter().reduce(Option::and)??, long))
    }

    /// The replicas that end the pressure, by the time that they have started.
    fn size_for(&self, spec: &Autoscaler, fleet: Fleet, latest: &Sample, stretch: Stretch) -> u32 {
        let (asked, ready) = (f64::from(fleet.replicas), f64::from(fleet.ready));
        let by_depth = spec.targets.queue_depth.map_or(0.0, |most| latest.queue_depth / most);
        let is_starting = fleet.ready < fleet.replicas;
        let (surge, since_start) =
            (spec.windows.surge.seconds(), latest.at - self.startup.last_start);
        let long = LONG_WINDOW * surge;
        // Pressure goes on while pods start, so only demand that clearly outgrows them is news.
        let lasting = self
            .history
            .ago(surge, 0.0)
            .least_demand()
            .max(self.history.ago(long, surge).sure_demand());
        let by_demand = match self.capacity.get() {
            Some(each) if is_starting && lasting <= asked * each => asked,
            Some(each) => {
                let startup = self.startup.get();
                // Pressure shows first in a stretch that chance has made busier than the rest.
                let usual = self.history.ago(USUAL, 0.0).demand();
                let demand = usual.max(stretch.sure_demand()).min(stretch.demand())
                    + (self.history.trend() * startup).min(stretch.demand())
                    + latest.waiting_work / startup.max(USUAL);
                demand / each / spec.targets.utilization
            }
            None if is_starting || since_start < stretch.span() => asked,
            None => {
                let served = stretch.mean(|sample| sample.dispatched);
                ready * (stretch.demand() / served).min(BLIND_GROWTH)
            }
        };
        // Pressure that demand does not explain is met with one more, once the last has had its effect.
        let is_settled = !is_starting && since_start > long;
        by_demand.max(by_depth).max(asked + f64::from(u8::from(is_settled))).ceil() as u32
    }
}
