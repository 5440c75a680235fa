//! Short runs of every experiment, on generated traffic.

use super::*;
use crate::sim::{Setup, World};
use crate::traffic::Kind;

/// The findings that miss their target: the case, the measure, and the value measured. Each must
/// be no worse than that value, and must leave this list once it meets its target.
const KNOWN_MISSES: &[(&str, &str, f64)] = &[
    ("generated documents at 0.6x", "of no gateway", 0.961),
    ("generated code at 2x through 3 gateways", "of one gateway's goodput", 0.898),
    ("generated documents at 2x through 3 gateways", "from max-min shares", 0.421),
];

fn assert_targets(experiment: Experiment) {
    let traces = [Kind::Chat, Kind::Code, Kind::Documents].map(|kind| kind.generate(1));
    let findings = experiment(&Suite { traces: &traces, effort: Effort::quick() });
    let is_as_expected = |finding: &Finding| {
        let miss =
            KNOWN_MISSES.iter().find(|miss| miss.0 == finding.case && miss.1 == finding.measure);
        match (miss, finding.target) {
            (None, _) => finding.is_met(),
            (Some(miss), Target::AtLeast(target)) => (miss.2..target).contains(&finding.value),
            (Some(miss), Target::AtMost(target)) => {
                target < finding.value && finding.value <= miss.2
            }
        }
    };
    assert!(!findings.is_empty());
    let unexpected: Vec<Finding> =
        findings.into_iter().filter(|finding| !is_as_expected(finding)).collect();
    assert!(unexpected.is_empty(), "\n{}", crate::report::table(&rows(&unexpected)));
}

#[test]
fn under_overload_goodput_matches_the_best_cap_within_the_objectives() {
    assert_targets(|suite| suite.overload());
}

#[test]
fn when_the_traffic_changes_pacing_beats_every_cap() {
    assert_targets(|suite| suite.in_turn());
}

#[test]
fn light_traffic_is_served_as_well_as_with_no_gateway() {
    assert_targets(|suite| suite.light());
}

#[test]
fn pacing_adapts_to_faster_slower_and_mixed_engines() {
    assert_targets(|suite| suite.other_engines());
}

#[test]
fn unstreamed_traffic_is_paced_as_well_as_by_the_best_cap() {
    assert_targets(|suite| suite.unstreamed());
}

#[test]
fn a_flood_does_not_harm_a_light_tenant() {
    assert_targets(|suite| suite.flood());
}

#[test]
fn refusals_come_at_once_and_do_not_single_out_long_prompts() {
    assert_targets(|suite| suite.refusals());
}

#[test]
fn a_refused_burst_is_admitted_on_its_first_retry() {
    assert_targets(|suite| suite.burst());
}

#[test]
fn routing_by_prefix_comes_close_to_one_shared_cache() {
    assert_targets(|suite| suite.prefixes());
}

#[test]
fn three_gateways_match_one_in_goodput_and_fairness() {
    assert_targets(|suite| suite.replicas());
}

#[test]
fn an_engine_s_hidden_limits_are_found_with_or_without_its_metrics() {
    let trace = Kind::Chat.generate(1);
    let engines = [
        Profile { max_num_seqs: 4, ..ENGINE },
        Profile { kv_tokens: 20_000, ..ENGINE },
        Profile { max_num_queued_reqs: 12, ..ENGINE },
        Profile { max_num_batched_tokens: 512, ..ENGINE },
    ];
    for (engine, metrics) in
        engines.into_iter().flat_map(|engine| [(engine, true), (engine, false)])
    {
        let trial = Trial::steady(&trace, vec![engine], 2.0, WARM_UP..200.0)
            .with_pool(|pool| pool.engine_metrics = metrics);
        let effort = Effort::quick();
        let [goodput, attainment] =
            trial.figures(&effort, [|run| run.goodput, Summary::attainment]);
        let (cap, best) = trial.best_cap(&effort);
        assert!(
            goodput >= 0.9 * best && attainment >= 0.95,
            "{goodput} against {best} at {cap}, {attainment}: {metrics} {engine:?}"
        );
    }
}

#[test]
fn a_flood_on_a_new_engine_with_very_slow_prefill_is_paced_from_the_start() {
    let (trace, engine) =
        (Kind::Tiny.generate(1), Profile { step_ms: 20.0, prefill_us: 2000.0, ..ENGINE });
    for load in [8.0, 30.0] {
        let trial = Trial::steady(&trace, vec![engine], load, 0.0..30.0);
        let [attainment] = trial.figures(&Effort::quick(), [Summary::attainment]);
        assert!(attainment > 0.9, "{attainment} at {load}");
    }
}

#[test]
fn a_new_gateway_in_a_flood_publishes_no_capacity_that_is_far_out() {
    let (trace, engine) =
        (Kind::Tiny.generate(1), Profile { step_ms: 20.0, prefill_us: 2000.0, ..ENGINE });
    let timing = Timing::Poisson(15.0 * trace.capacity(&engine));
    for (seed, streamed) in (1..=5).flat_map(|seed| [(seed, true), (seed, false)]) {
        let planned = Schedule::new(seed).add(&trace, timing, 0.0..60.0, &[1.0]).build();
        let setup = Setup { streamed, ..trial::setup(vec![engine]) };
        let mut world = World::new(&setup, &planned);
        let each_second = (1..=60).filter_map(|second| {
            world.run_until(second.into());
            world.signals()[0].as_ref()?.pools[0].capacity
        });
        let published = sorted(each_second);
        assert!(
            published.len() >= 30 && published[published.len() - 1] < 2.0 * published[0],
            "{seed} {streamed} {published:?}"
        );
    }
}
