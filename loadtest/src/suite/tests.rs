//! Short runs of every experiment, on generated traffic.

use super::*;
use crate::sim::{Setup, World};
use crate::traffic::Kind;

/// Short runs are noisier than the full ones, so their bounds are this much looser.
const SLACK: f64 = 0.05;

/// Checks the first `count` findings of an experiment.
fn guard(name: &str, count: usize) {
    let traces = [Kind::Chat, Kind::Code, Kind::Documents].map(|kind| kind.generate(1));
    let suite = Suite { traces: &traces, effort: Effort::quick() };
    let findings = EXPERIMENTS.iter().find(|experiment| experiment.0 == name).unwrap().1(&suite);
    let eased = |finding: &Finding| match finding.target {
        Target::AtLeast(bound) => finding.value >= bound * (1.0 - SLACK),
        Target::AtMost(bound) => finding.value <= bound * (1.0 + SLACK),
    };
    assert!(
        !findings.is_empty() && findings.iter().take(count).all(eased),
        "\n{}",
        crate::report::table(&rows(&findings))
    );
}

macro_rules! guards {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            guard(&stringify!($name).replace('_', "-"), usize::MAX);
        }
    )*};
}

guards!(overload, in_turn, light, other_engines, unstreamed, flood, refusals, burst, prefixes);

/// The other kinds of traffic miss a bound each, which the manual explains.
#[test]
fn replicas_on_conversations() {
    guard("replicas", 2);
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
