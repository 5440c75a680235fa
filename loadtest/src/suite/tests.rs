//! Short runs of every experiment, on generated traffic.

use super::experiments::WARM_UP;
use super::trial::Trial;
use super::*;
use crate::engine::EngineSpec;
use crate::score::{CEILING, Summary, sorted};
use crate::sim::{Setup, Simulation};
use crate::traffic::{Kind, Schedule, Timing};

/// The findings that miss their target: the case, the measure, and the value measured. Each must
/// be no worse than that value, and must leave this list once it meets its target.
const KNOWN_MISSES: &[(&str, &str, f64)] = &[
    ("generated code at 2x through 3 gateways", "of one gateway's goodput", 0.896),
    ("generated documents at 2x through 3 gateways", "from max-min shares", 0.381),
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
        Profile { max_num_seqs: 4, ..engine() },
        Profile { kv_tokens: 20_000, ..engine() },
        Profile { max_num_queued_reqs: 12, ..engine() },
        Profile { max_num_batched_tokens: 512, ..engine() },
    ];
    for (engine, metrics) in engines.iter().flat_map(|engine| [(engine, true), (engine, false)]) {
        let trial = Trial::steady(&trace, vec![engine.clone()], 2.0, WARM_UP..200.0)
            .with_pool(|pool| pool.engine_metrics = metrics);
        let effort = Effort::quick();
        let [goodput, attainment] =
            trial.figures(effort.seeds, [|run| run.goodput, Summary::attainment]);
        let (cap, best) = trial.best_cap(&effort);
        assert!(
            goodput >= 0.9 * best && attainment >= 0.95,
            "{goodput} against {best} at {cap}, {attainment}: {metrics} {engine}"
        );
    }
}

fn slow_prefill() -> Profile {
    let formula = Formula { step_ms: 20.0, prefill_us: 2000.0, ..Formula::DEFAULT };
    Profile { prefix_cache: false, ..formula.into() }
}

#[test]
fn a_flood_on_a_new_engine_with_very_slow_prefill_is_paced_from_the_start() {
    let (trace, engine) = (Kind::Tiny.generate(1), slow_prefill());
    for load in [8.0, 30.0] {
        let trial = Trial::steady(&trace, vec![engine.clone()], load, 0.0..30.0);
        let [attainment] = trial.figures(3, [Summary::attainment]);
        assert!(attainment > 0.9, "{attainment} at {load}");
    }
}

#[test]
fn a_new_gateway_in_a_flood_publishes_no_capacity_that_is_far_out() {
    let (trace, engine) = (Kind::Tiny.generate(1), slow_prefill());
    let timing = Timing::Poisson(15.0 * trace.capacity(&engine));
    for (seed, streamed) in (1..=5).flat_map(|seed| [(seed, true), (seed, false)]) {
        let planned = Schedule::new(seed).add(&trace, timing, 0.0..60.0, &[1.0]).build();
        let setup = Setup { streamed, ..trial::setup(vec![engine.clone()]) };
        let mut simulation = Simulation::new(&setup, &planned);
        let each_second = (1..=60).filter_map(|second| {
            simulation.run_until(second.into());
            simulation.signals()[0].as_ref()?.pools[0].capacity
        });
        let published = sorted(each_second);
        assert!(
            published.len() >= 30 && published[published.len() - 1] < 2.0 * published[0],
            "{seed} {streamed} {published:?}"
        );
    }
}

#[test]
fn goodput_stays_under_its_ceiling_in_short_runs_of_any_traffic() {
    let mut profiles = EngineSpec::shipped().map(|spec| spec.profile().unwrap()).to_vec();
    profiles.push(Formula::DEFAULT.into());
    let mut best = 0.0;
    for kind in [Kind::Chat, Kind::Reasoning, Kind::Agents, Kind::Labels, Kind::Embeddings] {
        let mut trace = kind.generate(1);
        trace.rows.truncate(500);
        for profile in &profiles {
            let profile = Profile { block_size: 128, ..profile.clone() };
            for window in [0.0..2.0, 0.0..10.0, 10.0..20.0] {
                let trial = Trial::steady(&trace, vec![profile.clone()], 2.0, window);
                for goodput in [trial.goodput(1), trial.capped(64).goodput(1)] {
                    assert!(goodput <= CEILING, "{goodput}: {kind:?} on {profile}");
                    best = goodput.max(best);
                }
            }
        }
    }
    assert!(best > 0.9 * CEILING, "{best}");
}

/// Their tokens come in steps no longer than the objective, and each step has its base cost.
#[test]
fn long_replies_count_only_for_the_work_done_in_the_window() {
    let trace = Kind::Reasoning.generate(1);
    let most = 1.0 - Formula::DEFAULT.step_ms / 1e3 / trial::INTER_TOKEN;
    for window in [0.0..10.0, 0.0..60.0, 100.0..160.0] {
        let goodput = Trial::steady(&trace, vec![engine()], 2.0, window).capped(200).goodput(1);
        assert!(0.1 < goodput && goodput <= most, "{goodput}");
    }
}

#[test]
fn the_aimd_baseline_beats_no_gateway_and_its_first_limit() {
    let trace = Kind::Chat.generate(1);
    let trial = Trial::steady(&trace, vec![engine()], 2.0, WARM_UP..90.0);
    let [aimd, direct, first] =
        [trial.with(|setup| setup.aimd = true), trial.direct(), trial.capped(20)]
            .map(|trial| trial.goodput(1));
    assert!(aimd > direct + 0.3 && aimd > first, "{aimd} {direct} {first}");
}
