//! A dry run's predictions, beside what enforcing does with the same traffic.

use anteroom_config::{Limits, Mode};

use super::trial::Trial;
use crate::engine::EngineSpec;
use crate::score::Outcome;
use crate::traffic::Kind;

const SEEDS: u64 = 3;

/// The share of requests that enforcing refuses, and the share that a dry run says it would.
fn refused_and_predicted(trial: &Trial) -> [f64; 2] {
    let dry = trial.with(|setup| setup.config.iter_mut().for_each(|it| it.mode = Mode::DryRun));
    [trial, &dry].map(|trial| {
        trial.median_by(SEEDS, |scorer, samples| {
            let records: Vec<_> = scorer.in_window(samples).map(|sample| sample.record).collect();
            let refused = records
                .iter()
                .filter(|it| it.predicted.is_some() || matches!(it.outcome, Outcome::Refused(_)));
            [refused.count() as f64 / records.len() as f64]
        })[0]
    })
}

#[test]
fn a_dry_run_predicts_the_share_refused_to_within_ten_points() {
    let engine = || vec![EngineSpec::shipped()[0].profile().unwrap()];
    let limited = |limits: Limits| {
        move |setup: &mut crate::sim::Setup| {
            setup.config.iter_mut().for_each(|it| it.tenants[0].limits = limits);
        }
    };
    let mut misses = Vec::new();
    for kind in [Kind::Chat, Kind::Code, Kind::Documents] {
        let trace = kind.generate(1);
        let at = |load| Trial::steady(&trace, engine(), load, 0.0..90.0);
        let cases = [
            ("light", at(0.5)),
            ("a little over", at(1.2)),
            ("twice", at(2.0)),
            ("four times", at(4.0)),
            ("no objectives", at(2.0).without_objectives()),
            ("unstreamed", at(2.0).with(|setup| setup.streamed = false)),
            ("the pool's cap", at(0.7).capped(4)),
            (
                "a tenant's cap",
                at(0.5).with(limited(Limits { max_concurrency: Some(1), ..Limits::default() })),
            ),
            (
                "a bucket",
                at(0.5).with(limited(Limits {
                    tokens_per_minute: Some(100_000),
                    ..Limits::default()
                })),
            ),
        ];
        for (case, trial) in cases {
            let [refused, predicted] = refused_and_predicted(&trial);
            let line = format!("{kind:?}, {case}: {refused:.3} refused, {predicted:.3} predicted");
            println!("{line}");
            let is_false_all_clear = refused > 0.02 && predicted == 0.0;
            misses
                .extend(((refused - predicted).abs() > 0.1 || is_false_all_clear).then_some(line));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
