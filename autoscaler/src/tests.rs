//! The decision against a fluid model of a pool, in which one replica does 100 requests a second.

use anteroom_admission::{BackendSignals, ClassSignals, PoolSignals, Signals};
use anteroom_config::Span;
use anteroom_config::autoscaler::{Autoscaler, TargetRef};

use super::*;

const EACH: f64 = 100.0;

struct Rig {
    scaler: Scaler,
    spec: Autoscaler,
    now: Seconds,
    /// When each replica is ready.
    pods: Vec<Seconds>,
    startup: Seconds,
    /// What the gateways believe that a replica can do.
    estimate: Option<f64>,
    /// Each gateway's counts and whether it answers. They share the traffic equally.
    gateways: Vec<(ClassSignals, bool)>,
    ttft: Seconds,
    /// Whether the gateways can reach the pods.
    is_connected: bool,
    held: u32,
    forecast: Forecast,
    changes: Vec<(Seconds, u32, ScaleReason)>,
}

impl Rig {
    fn new(replicas: usize) -> Self {
        let target = TargetRef { api_version: "v1".into(), kind: "K".into(), name: "p".into() };
        Self {
            scaler: Scaler::default(),
            spec: Autoscaler::new(target, 0, 240),
            now: 0.0,
            pods: vec![0.0; replicas],
            startup: 180.0,
            estimate: Some(EACH),
            gateways: vec![(ClassSignals::default(), true); 2],
            ttft: 0.1,
            is_connected: true,
            held: 0,
            forecast: Forecast::default(),
            changes: Vec::new(),
        }
    }

    /// Offers `load` replicas' worth of traffic for `seconds`, and refuses what cannot be served.
    fn run(&mut self, load: f64, seconds: u32) -> &mut Self {
        for _ in 0..seconds {
            self.now += 1.0;
            let ready = self.pods.iter().filter(|&&at| at <= self.now).count();
            let usable = if self.is_connected { ready } else { 0 };
            let [offered, served] = [load, load.min(usable as f64)].map(|all| all * EACH / 2.0);
            let mut reports = Vec::new();
            for (at, (class, answers)) in self.gateways.iter_mut().enumerate() {
                class.totals.offered_requests += offered as u64;
                class.totals.offered_work += offered;
                class.totals.refused_requests += (offered - served) as u64;
                class.totals.dispatched_work += served;
                (0..served as u32).for_each(|_| class.totals.ttft.record(self.ttft));
                let pool = PoolSignals {
                    name: "p".into(),
                    ttft_objective: Some(3.0),
                    capacity: self.estimate.map(|each| each * ready as f64),
                    classes: vec![class.clone()],
                    backends: vec![BackendSignals::default(); usable],
                    ..PoolSignals::default()
                };
                let signals =
                    Signals { instance: at.to_string(), uptime: self.now, pools: vec![pool] };
                reports.push(answers.then_some(signals));
            }
            let fleet =
                Fleet { replicas: self.pods.len() as u32, ready: ready as u32, held: self.held };
            let decision = self.scaler.decide(self.now, &self.spec, fleet, &reports);
            if decision.replicas != self.changes.last().map_or(fleet.replicas, |last| last.1) {
                self.changes.push((self.now, decision.replicas, decision.reason));
            }
            self.forecast = decision.forecast;
            if !self.spec.recommend_only {
                self.pods.resize(decision.replicas as usize, self.now + self.startup);
            }
        }
        self
    }

    fn counts(&self) -> Vec<u32> {
        self.changes.iter().map(|change| change.1).collect()
    }

    fn queue(&mut self, change: impl Fn(&mut ClassSignals)) -> &mut Self {
        self.gateways.iter_mut().for_each(|gateway| change(&mut gateway.0));
        self
    }
}

#[test]
fn a_surge_is_met_in_one_step_and_starting_pods_count() {
    let mut rig = Rig::new(2);
    rig.run(1.5, 200).run(7.0, 900);
    assert_eq!(rig.changes, [(205.0, 8, ScaleReason::Shedding)]);
    assert_eq!(rig.scaler.startup(), Some(179.0));
}

#[test]
fn pods_that_the_gateways_cannot_reach_are_not_multiplied() {
    let mut rig = Rig { is_connected: false, estimate: None, ..Rig::new(1) };
    assert_eq!(rig.run(0.1, 2000).changes, []);
    assert_eq!(rig.run(0.0, 1000).counts(), [0]);
}

#[test]
fn a_pod_that_never_starts_is_made_up_for_but_a_bad_image_does_not_run_away() {
    let mut rig = Rig::new(2);
    rig.pods[1] = f64::MAX;
    assert_eq!(rig.run(1.7, 2000).counts(), [3]);
    let mut rig = Rig { startup: 1e9, ..Rig::new(1) };
    assert_eq!(rig.run(1.7, 10_000).counts(), [2, 3]);
}

#[test]
fn a_second_surge_is_met_while_the_first_one_s_pods_start() {
    let mut rig = Rig::new(2);
    rig.run(1.5, 200).run(4.0, 120).run(17.0, 300);
    assert_eq!(
        rig.changes,
        [(205.0, 5, ScaleReason::Shedding), (325.0, 19, ScaleReason::Shedding)]
    );
}

#[test]
fn a_blip_and_a_busy_pool_with_a_flat_queue_are_left_alone() {
    let mut rig = Rig::new(4);
    rig.run(3.5, 100).run(12.0, 3).run(3.5, 100);
    rig.queue(|class| (class.queue_depth, class.waiting_work) = (8, 8.0)).run(4.0, 2000);
    assert_eq!(rig.changes, []);
    rig.spec.targets.queue_depth = Some(2.0);
    assert_eq!(rig.run(4.0, 10).changes[0].1, 8);
}

#[test]
fn a_growing_queue_is_demand_unless_it_is_retries() {
    for (retries, expected) in [(0.0, vec![5]), (1.0, vec![])] {
        let mut rig = Rig::new(2);
        rig.run(2.0, 20);
        for _ in 0..8 {
            rig.queue(|class| {
                class.queue_depth += 100;
                class.waiting_work += 100.0;
                class.waiting_retry_work += 100.0 * retries;
            });
            rig.run(2.0, 1);
        }
        assert_eq!(rig.counts(), expected);
    }
}

#[test]
fn late_first_tokens_add_a_replica_unless_the_pool_is_mostly_idle() {
    for (load, expected) in [(1.7, vec![3]), (0.95, vec![])] {
        let mut rig = Rig::new(2);
        rig.ttft = 5.0;
        assert_eq!(rig.run(load, 100).counts(), expected);
    }
}

#[test]
fn a_wrong_or_missing_estimate_is_corrected_by_what_was_served() {
    for estimate in [Some(2.0 * EACH), None] {
        let mut rig = Rig::new(2);
        rig.estimate = estimate;
        rig.run(6.0, 1200);
        assert!((6..=7).contains(&rig.pods.len()), "{estimate:?} {:?}", rig.changes);
    }
}

#[test]
fn pods_that_never_start_do_not_stop_it_from_shrinking() {
    let mut rig = Rig::new(1);
    rig.startup = f64::INFINITY;
    rig.run(5.0, 60).run(0.0, 500);
    assert_eq!((rig.counts()[0], rig.pods.len()), (6, 0));
}

#[test]
fn the_replica_that_wakes_a_pool_may_finish_loading_after_its_client_has_left() {
    for (startup, removed) in [(1000.0, 1000.0..1100.0), (f64::INFINITY, 1800.0..1900.0)] {
        let mut rig = Rig { startup, ..Rig::new(0) };
        rig.spec.windows.scale_down = Some(Span::from_secs(30));
        rig.queue(|class| (class.queue_depth, class.waiting_work) = (1, 1.0)).run(0.0, 5);
        rig.queue(|class| (class.queue_depth, class.waiting_work) = (0, 0.0)).run(0.0, 3000);
        assert_eq!(rig.counts(), [1, 0]);
        assert!(removed.contains(&rig.changes[1].0), "{:?}", rig.changes);
    }
}

#[test]
fn a_held_pod_is_not_made_up_for() {
    let mut rig = Rig { held: 1, ..Rig::new(2) };
    rig.pods[1] = f64::MAX;
    assert_eq!(rig.run(1.7, 2000).changes, []);
}

#[test]
fn best_effort_work_wakes_and_grows_a_pool_but_is_not_interactive_need() {
    let mut rig = Rig::new(0);
    rig.queue(|class| (class.best_effort, class.queue_depth, class.waiting_work) = (true, 1, 3e4));
    assert_eq!(rig.run(0.0, 2).changes, [(1.0, 1, ScaleReason::Waking)]);
    assert_eq!(rig.run(0.0, 10).forecast.interactive, 0);
    assert_eq!(rig.run(0.0, 290).changes[1], (181.0, 5, ScaleReason::Backlog));
    assert_eq!((rig.forecast.interactive, rig.forecast.lasting), (0, 0));
}

#[test]
fn a_missed_scrape_changes_no_replica_s_rank() {
    for (best_effort, silent, expected) in
        [(true, 1, 0), (true, 2, 0), (false, 1, 4), (false, 2, 4)]
    {
        let mut rig = Rig::new(4);
        rig.queue(|class| class.best_effort = best_effort).run(3.5, 70);
        for answers in [false, true] {
            rig.gateways[..silent].iter_mut().for_each(|gateway| gateway.1 = answers);
            assert_eq!(rig.run(3.5, 2).forecast.interactive, expected, "{best_effort} {silent}");
        }
        assert_eq!(rig.changes, []);
    }
}

#[test]
fn a_burst_is_not_lasting_demand_until_it_has_gone_on() {
    let mut rig = Rig::new(2);
    rig.spec.max_replicas = 2;
    assert_eq!(rig.run(1.0, 300).run(6.0, 10).forecast.lasting, 2);
    assert_eq!(rig.run(6.0, 120).forecast.lasting, 7);
}

#[test]
fn a_size_that_failed_is_not_tried_again_until_the_load_has_fallen() {
    let mut rig = Rig { ttft: 5.0, startup: 10.0, ..Rig::new(2) };
    rig.run(1.7, 40).ttft = 0.1;
    assert_eq!(rig.run(1.7, 5000).counts(), [3]);
    assert_eq!(rig.run(1.4, 500).counts(), [3, 2]);
}

#[test]
fn no_traffic_is_idle_and_no_answer_is_unknown() {
    let mut rig = Rig::new(3);
    rig.run(2.5, 10).gateways.iter_mut().for_each(|gateway| gateway.1 = false);
    assert_eq!(rig.run(0.0, 2000).changes, []);
    rig.gateways.iter_mut().for_each(|gateway| gateway.1 = true);
    assert_eq!(rig.run(0.0, 355).changes, []);
    assert_eq!(
        rig.run(0.0, 10).changes.last().map(|last| (last.1, last.2)),
        Some((0, ScaleReason::Idle))
    );
    rig.queue(|class| (class.queue_depth, class.waiting_work) = (1, 1.0)).run(0.0, 100);
    assert_eq!(rig.changes[1..], [(2376.0, 1, ScaleReason::Waking)]);
}

#[test]
fn with_one_gateway_silent_it_grows_by_the_other_and_does_not_shrink() {
    let mut rig = Rig::new(1);
    rig.gateways[0].1 = false;
    assert_eq!(rig.run(8.0, 10).run(0.0, 2000).counts(), [5]);
}

#[test]
fn it_shrinks_only_to_the_most_needed_in_the_window() {
    let mut rig = Rig::new(8);
    rig.spec.windows.scale_down = Some(Span::from_secs(300));
    for _ in 0..10 {
        rig.run(1.0, 150).run(3.5, 90);
    }
    assert_eq!(rig.counts(), [4]);
}

#[test]
fn a_steady_rise_is_sized_for_the_time_at_which_the_pods_are_ready() {
    let mut rig = Rig::new(20);
    rig.scaler = Scaler::new(Some(180.0));
    (0..230).for_each(|second| _ = rig.run(10.0 + f64::from(second) * 0.05, 1));
    assert!((32..=34).contains(&rig.counts()[0]), "{:?}", rig.changes);
}

#[test]
fn the_bounds_hold_and_a_recommendation_stands_still() {
    let mut rig = Rig::new(1);
    (rig.spec.min_replicas, rig.spec.max_replicas) = (2, 4);
    assert_eq!(rig.run(0.0, 10).run(9.0, 600).run(0.0, 1000).counts(), [2, 4, 2]);
    assert_eq!(rig.changes[0].2, ScaleReason::Bounds);

    let mut rig = Rig::new(2);
    rig.spec.recommend_only = true;
    assert_eq!(rig.run(7.0, 2000).counts(), [8]);
}
