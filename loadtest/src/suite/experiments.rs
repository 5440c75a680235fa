//! The runs and the targets of each experiment.

use anteroom_admission::Seconds;
use anteroom_config::Span;

use super::trial::{INTER_TOKEN, TAIL, Trial};
use super::{Finding, Suite, Target, engine};
use crate::engine::{Formula, Profile};
use crate::report::plot::{self, Series};
use crate::retry::Retry;
use crate::score::{Outcome, Sample, Scorer, Summary, quantile, sorted, unfairness};
use crate::traffic::{Schedule, Timing, Trace};

pub(super) const WARM_UP: Seconds = 30.0;
/// After a start or a change, pacing has this long to adapt.
const ADAPT: Seconds = 15.0;

fn at_least(case: &str, measure: &'static str, value: f64, bound: f64, detail: String) -> Finding {
    Finding { case: case.to_owned(), measure, value, target: Target::AtLeast(bound), detail }
}

impl<'a> Suite<'a> {
    fn steady(&self, trace: &'a Trace, load: f64) -> Trial<'a> {
        Trial::steady(trace, vec![engine()], load, WARM_UP..WARM_UP + self.effort.seconds)
    }

    fn against_best_cap(&self, case: &str, trial: &Trial, bound: f64) -> Finding {
        let (goodput, (cap, best)) =
            (trial.goodput(self.effort.seeds), trial.best_cap(&self.effort));
        at_least(
            case,
            "of the best cap",
            goodput / best,
            bound,
            format!("{goodput:.3} against {best:.3} at cap {cap}"),
        )
    }

    pub(super) fn overload(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (trace, load) in self.traces.iter().flat_map(|trace| [(trace, 2.0), (trace, 5.0)]) {
            let (case, trial) = (format!("{} at {load}x", trace.name), self.steady(trace, load));
            let [goodput, attainment] =
                trial.figures(self.effort.seeds, [|run| run.goodput, Summary::attainment]);
            let patient = trial.with(|setup| {
                setup
                    .config
                    .iter_mut()
                    .for_each(|config| config.classes[0].queue_timeout = Span::from_secs(10));
            });
            let patient = patient.goodput(self.effort.seeds);
            findings.extend([
                at_least(
                    &case,
                    "of 1 - base / inter_token",
                    goodput / (1.0 - Formula::DEFAULT.step_ms / 1e3 / INTER_TOKEN),
                    0.88,
                    format!("{goodput:.3}"),
                ),
                self.against_best_cap(&case, &trial, 0.96),
                at_least(&case, "of admitted meet both", attainment, 0.95, String::new()),
                at_least(
                    &case,
                    "kept with a 10 s timeout",
                    patient / goodput,
                    0.97,
                    format!("{patient:.3}"),
                ),
            ]);
        }
        findings
    }

    pub(super) fn in_turn(&self) -> Vec<Finding> {
        let each = self.effort.seconds / 2.0;
        let trial = Trial::new(vec![engine()], 0.0..3.0 * each, |seed| {
            let turns = self.traces.iter().zip([
                0.0..each,
                each..2.0 * each,
                2.0 * each..3.0 * each + TAIL,
            ]);
            let add = |schedule: Schedule, (trace, when): (&Trace, _)| {
                schedule.add(trace, Timing::Poisson(2.0 * trace.capacity(&engine())), when, &[1.0])
            };
            turns.fold(Schedule::new(seed), add).build()
        });
        vec![self.against_best_cap("the three in turn at 2x", &trial, 1.3)]
    }

    pub(super) fn light(&self) -> Vec<Finding> {
        let finding = |trace: &'a Trace| {
            let trial = self.steady(trace, 0.6);
            let [with, without] =
                [&trial, &trial.direct()].map(|trial| trial.goodput(self.effort.seeds));
            at_least(
                &format!("{} at 0.6x", trace.name),
                "of no gateway",
                with / without,
                0.97,
                format!("{with:.3} against {without:.3}"),
            )
        };
        self.traces.iter().map(finding).collect()
    }

    pub(super) fn other_engines(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for trace in self.traces {
            let after =
                |change: Seconds| change + ADAPT..change + ADAPT + self.effort.seconds_after_change;
            let cold = |engines| Trial::steady(trace, engines, 2.0, after(0.0));
            let halving = Trial::steady(trace, vec![engine()], 2.0, after(60.0));
            let small = Profile {
                kv_tokens: engine().kv_tokens / 3,
                max_num_batched_tokens: 2048,
                max_num_seqs: 256,
                ..engine().slowed(2.0)
            };
            let trials = [
                ("costs 3 times higher", cold(vec![engine().slowed(3.0)])),
                ("costs 3 times lower", cold(vec![engine().slowed(1.0 / 3.0)])),
                ("a mixed fleet", cold(vec![engine(), small])),
                ("no /metrics", cold(vec![engine()]).with_pool(|pool| pool.engine_metrics = false)),
                ("speed halving", halving.with(|setup| setup.slowdown = Some((60.0, 2.0)))),
            ];
            findings.extend(trials.map(|(name, trial)| {
                self.against_best_cap(&format!("{}, {name}", trace.name), &trial, 0.9)
            }));
        }
        findings
    }

    pub(super) fn unstreamed(&self) -> Vec<Finding> {
        let finding = |trace: &'a Trace| {
            let trial = self.steady(trace, 2.0).with(|setup| setup.streamed = false);
            self.against_best_cap(&format!("{}, not streamed", trace.name), &trial, 0.9)
        };
        self.traces.iter().map(finding).collect()
    }

    pub(super) fn flood(&self) -> Vec<Finding> {
        let (trace, end) = (&self.traces[0], WARM_UP + self.effort.seconds);
        let trial = Trial::new(vec![engine()], WARM_UP..end, |seed| {
            let timing = Timing::Poisson(10.1 * trace.capacity(&engine()));
            Schedule::new(seed).add(trace, timing, 0.0..end + TAIL, &[10.0, 0.1]).build()
        });
        let quiet = |scorer: &Scorer, samples: &[Sample]| {
            scorer
                .summarize(samples.iter().filter(|sample| sample.planned.client == 1))
                .success_rate()
        };
        let [met] = trial.medians(self.effort.seeds, [&quiet]);
        vec![at_least(
            &format!("{}, a tenant at 0.1x beside one at 10x", trace.name),
            "of its requests meet both",
            met,
            0.99,
            String::new(),
        )]
    }

    pub(super) fn refusals(&self) -> Vec<Finding> {
        let longest = |scorer: &Scorer, samples: &[Sample]| {
            let bound = quantile(
                &sorted(scorer.in_window(samples).map(|sample| sample.planned.prompt.into())),
                0.75,
            );
            let long = scorer.summarize(
                samples.iter().filter(|sample| f64::from(sample.planned.prompt) >= bound),
            );
            long.admitted_rate() / scorer.summarize(samples.iter()).admitted_rate()
        };
        let at_once = |scorer: &Scorer, samples: &[Sample]| {
            scorer.summarize(samples.iter()).refused_at_once.unwrap_or(0.0)
        };
        let findings = |trace: &'a Trace| {
            let case = format!("{} at 2x", trace.name);
            let [longest, at_once] =
                self.steady(trace, 2.0).medians(self.effort.seeds, [&longest, &at_once]);
            [
                at_least(
                    &case,
                    "longest quartile's admission, of overall",
                    longest,
                    0.5,
                    String::new(),
                ),
                at_least(&case, "of refusals come within 50 ms", at_once, 0.9, String::new()),
            ]
        };
        self.traces.iter().flat_map(findings).collect()
    }

    /// The gateway has seen a minute of light traffic. The least possible time is the engine's
    /// own, given the whole burst at once with no regard for latency.
    pub(super) fn burst(&self) -> Vec<Finding> {
        const AT: Seconds = 90.0;
        let retried_once = |scorer: &Scorer, samples: &[Sample]| {
            let retried = scorer.in_window(samples).filter(|sample| sample.record.retries > 0);
            let once = retried.clone().filter(|sample| {
                sample.record.retries == 1 && sample.record.outcome == Outcome::Served
            });
            once.count() as f64 / retried.count().max(1) as f64
        };
        let takes = |scorer: &Scorer, samples: &[Sample]| {
            let ends = scorer.in_window(samples).map(|sample| {
                sample.record.ended.filter(|_| sample.record.outcome == Outcome::Served)
            });
            ends.map(|end| end.unwrap_or(f64::INFINITY)).fold(AT, f64::max) - AT
        };
        let tries = |scorer: &Scorer, samples: &[Sample]| {
            let tries =
                scorer.in_window(samples).map(|sample| f64::from(sample.record.retries + 1));
            tries.clone().sum::<f64>() / tries.count() as f64
        };
        let findings = |trace: &'a Trace| {
            let trial = Trial::new(vec![engine()], AT..AT + 1.0, |seed| {
                let capacity = trace.capacity(&engine());
                let light = Schedule::new(seed).add(
                    trace,
                    Timing::Poisson(0.3 * capacity),
                    0.0..60.0,
                    &[1.0],
                );
                let mut work = 0.0;
                let mut planned = light
                    .add(trace, Timing::Poisson(200.0 * capacity), AT..AT + 1.0, &[1.0])
                    .build();
                planned.retain(|request| {
                    work += if request.at >= AT { request.work(&engine()) } else { 0.0 };
                    work <= 20.0
                });
                planned
            });
            let retrying =
                |constant| trial.with(|setup| setup.retry = Retry { attempts: 100, constant });
            let [once, told, told_tries] =
                retrying(None).medians(self.effort.seeds, [&retried_once, &takes, &tries]);
            let [naive_once, naive, naive_tries] =
                retrying(Some(1.0)).medians(self.effort.seeds, [&retried_once, &takes, &tries]);
            let [least] = trial.direct().medians(self.effort.seeds, [&takes]);
            let case = format!("{}, a burst of 20 s of work", trace.name);
            let beside = format!(
                "{told_tries:.1} tries each; a constant 1 s: {naive_once:.2}, {naive_tries:.1} tries"
            );
            let detail = format!("{told:.1} s against {least:.1} s; a constant 1 s: {naive:.1} s");
            [
                at_least(&case, "of first retries admitted", once, 0.9, beside),
                Finding {
                    case,
                    measure: "of the least time",
                    value: told / least,
                    target: Target::AtMost(1.3),
                    detail,
                },
            ]
        };
        self.traces.iter().flat_map(findings).collect()
    }

    /// Routing by prefix. The shared cache that it is compared with is one engine with four times the memory and a quarter of the costs.
    pub(super) fn prefixes(&self) -> Vec<Finding> {
        let (trace, cached) = (&self.traces[2], Profile::from(Formula::DEFAULT));
        // The loads are multiples of the capacity with no cache.
        let uncached = trace.capacity(&engine()) / trace.capacity(&cached);
        let window = 2.0 * WARM_UP..2.0 * WARM_UP + self.effort.seconds;
        let Formula { step_ms, prefill_us, sequence_us, context_ns } = Formula::DEFAULT;
        let [prefill_us, sequence_us, context_ns] =
            [prefill_us, sequence_us, context_ns].map(|cost| cost / 4.0);
        let fast = Formula { step_ms, prefill_us, sequence_us, context_ns };
        let shared = Profile { kv_tokens: 4 * cached.kv_tokens, ..fast.into() };
        let findings = |load: f64| {
            let figures = |trial: &Trial| {
                trial.figures(self.effort.seeds, [|run| run.cache_hit_rate, |run| run.goodput])
            };
            let steady = |servers| Trial::steady(trace, servers, load * uncached, window.clone());
            let trial = steady(vec![cached.clone(); 4]);
            let [hits, goodput] = figures(&trial);
            let [blind_hits, blind] = figures(&trial.with(|setup| setup.hide_prefixes = true));
            let [ideal, _] = figures(&steady(vec![shared.clone()]));
            let case = format!("{} on 4 engines at {load}x", trace.name);
            [
                at_least(
                    &case,
                    "of a shared cache's hit rate",
                    hits / ideal,
                    0.8,
                    format!("{hits:.3} against {ideal:.3}; least-loaded {blind_hits:.3}"),
                ),
                at_least(
                    &case,
                    "of least-loaded goodput",
                    goodput / blind,
                    1.0,
                    format!("{goodput:.3} against {blind:.3}"),
                ),
            ]
        };
        [1.0, 2.0].into_iter().flat_map(findings).collect()
    }

    /// Three tenants of equal weight with 70, 20 and 10% of the traffic, each at its own gateway.
    pub(super) fn replicas(&self) -> Vec<Finding> {
        let end = WARM_UP + self.effort.seconds;
        let distance = |scorer: &Scorer, samples: &[Sample]| {
            let tenants = [0, 1, 2].map(|client| {
                scorer.summarize(samples.iter().filter(|sample| sample.planned.client == client))
            });
            unfairness(&tenants.map(|tenant| (tenant.offered_load, tenant.served_load)))
        };
        let findings = |trace: &'a Trace| {
            let one = Trial::new(vec![engine()], WARM_UP..end, move |seed| {
                Schedule::new(seed)
                    .add(
                        trace,
                        Timing::Poisson(2.0 * trace.capacity(&engine())),
                        0.0..end + TAIL,
                        &[7.0, 2.0, 1.0],
                    )
                    .build()
            });
            let three = one.with(|setup| setup.gateways = 3);
            let [alone, together] = [&one, &three].map(|trial| trial.goodput(self.effort.seeds));
            let [[own], [value]] =
                [&one, &three].map(|trial| trial.medians(self.effort.seeds, [&distance]));
            let case = format!("{} at 2x through 3 gateways", trace.name);
            [
                at_least(
                    &case,
                    "of one gateway's goodput",
                    together / alone,
                    0.93,
                    format!("{together:.3} against {alone:.3}"),
                ),
                Finding {
                    case,
                    measure: "from max-min shares",
                    value,
                    target: Target::AtMost(0.1),
                    detail: format!("one gateway: {own:.3}"),
                },
            ]
        };
        self.traces.iter().flat_map(findings).collect()
    }

    /// Goodput at twice capacity against the fixed cap, beside pacing, as SVG.
    pub fn plot(&self) -> String {
        let caps: Vec<u32> = self.effort.caps.iter().copied().filter(|&cap| cap <= 256).collect();
        let trials = self.traces.each_ref().map(|trace| (&trace.name, self.steady(trace, 2.0)));
        let fixed = trials.iter().map(|(name, trial)| Series {
            name: name.to_string(),
            points: caps
                .iter()
                .map(|&cap| (cap.into(), trial.capped(cap).goodput(self.effort.seeds)))
                .collect(),
        });
        let worst = trials
            .iter()
            .map(|(_, trial)| trial.goodput(self.effort.seeds))
            .fold(f64::INFINITY, f64::min);
        let paced = Series {
            name: "paced, the worst of the three".to_owned(),
            points: vec![(0.0, worst), (256.0, worst)],
        };
        let series: Vec<Series> = fixed.chain([paced]).collect();
        plot::lines(
            "Goodput at twice capacity (simulated engine)",
            ["fixed concurrency cap", "goodput"],
            &series,
            None,
        )
    }
}
