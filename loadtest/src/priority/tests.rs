//! Batch work of every awkward kind, started on idle engines, and then interactive traffic.

use super::*;
use crate::engine::EngineSpec;
use crate::score::{Outcome, Summary};
use crate::sim::Delivery;
use crate::traffic::Row;

/// When interactive requests arrive.
const CHAT: Range<Seconds> = 5.0..45.0;

#[derive(Clone)]
struct Case {
    engine: Profile,
    engines: usize,
    /// Interactive requests a second.
    rate: f64,
    /// The batch requests: how many, their prompt and output, and the time that they arrive over.
    batch: (usize, u32, u32),
    arrivals: Range<Seconds>,
}

impl Case {
    fn new(count: usize, prompt: u32, output: u32) -> Self {
        let engine = Profile { prefix_cache: false, ..EngineSpec::shipped()[0].profile().unwrap() };
        Self { engine, engines: 1, rate: 8.0, batch: (count, prompt, output), arrivals: 0.0..1.0 }
    }

    fn with_engine(mut self, change: impl FnOnce(&mut Profile)) -> Self {
        change(&mut self.engine);
        self
    }

    /// Checks that interactive traffic does as well as alone, and that no batch request is lost or
    /// cut often, with each of the `changes` to the setup. Returns the figures of the first.
    #[track_caller]
    fn holds(&self, changes: &[Change]) -> Figures {
        let (chat, (count, prompt, output)) = (Kind::Chat.generate(1), self.batch);
        let Range { start, end } = self.arrivals;
        let at = |index: usize| (end - start) * index as f64 / count as f64;
        let rows = (0..count).map(|index| Row { at: at(index), prompt, output, blocks: [].into() });
        let jobs = Trace::new("jobs", rows.collect()).unwrap();
        let with_batch = |until: Seconds| {
            let (chat, jobs) = (&chat, &jobs);
            trial(vec![self.engine.clone(); self.engines], 0.0..CHAT.end, move |seed| {
                let schedule =
                    Schedule::new(seed).add(chat, Timing::Poisson(self.rate), CHAT, &INTERACTIVE);
                schedule.add(jobs, Timing::Recorded(1.0), start..until, &BATCH).build()
            })
        };
        let runs = changes.iter().map(|(name, change)| {
            let [alone, mixed] = [start, start + jobs.span() + 1e-6]
                .map(|until| measure(&change(with_batch(until)), 1));
            println!("{name}: alone {}, {mixed:?}", alone.attainment);
            let is_unharmed =
                alone.attainment > 0.9 && mixed.attainment >= alone.attainment - TOLERANCE;
            let is_served =
                mixed.completed > 0.0 && mixed.lost == 0.0 && mixed.most_preemptions <= 8.0;
            (mixed, is_unharmed && is_served)
        });
        let runs: Vec<_> = runs.collect();
        assert!(runs.iter().all(|run| run.1));
        runs[0].0
    }
}

type Change = (&'static str, fn(Trial) -> Trial);

const PACED: Change = ("paced", |trial| trial);
const NO_OBJECTIVES: Change =
    ("no objectives", |trial| trial.with_pool(|pool| pool.objectives = Default::default()));
const NO_METRICS: Change = ("no metrics", |trial| trial.with_pool(|it| it.engine_metrics = false));
const CAPPED: Change = ("capped", |trial| trial.capped(trial.setup.servers[0].max_num_seqs));
const TWO_GATEWAYS: Change = ("two gateways", |trial| trial.with(|setup| setup.gateways = 2));
const ALL: [Change; 5] = [PACED, NO_OBJECTIVES, NO_METRICS, CAPPED, TWO_GATEWAYS];

#[test]
fn streams_that_filled_an_idle_engine_give_way() {
    let case = Case::new(150, 2000, 1500).with_engine(|engine| engine.step_times.scale = 1.5);
    let run = case.holds(&ALL);
    assert!(run.preemptions > 0.0 && run.completed == 150.0);
}

#[test]
fn long_replies_give_back_slots() {
    let run = Case::new(100, 50, 4000).with_engine(|engine| engine.max_num_seqs = 64).holds(&ALL);
    assert!(run.preemptions > 0.0 && run.completed == 100.0);
}

#[test]
fn long_replies_give_back_the_kv_cache_and_take_turns_in_it() {
    let case = Case::new(200, 50, 4000).with_engine(|engine| engine.kv_tokens = 100_000);
    let run = case.holds(&[PACED, NO_OBJECTIVES, NO_METRICS, TWO_GATEWAYS]);
    assert!(run.preemptions > 0.0 && run.completed == 200.0);
}

#[test]
fn whole_replies_give_back_slots_and_start_again() {
    fn whole(trial: Trial) -> Trial {
        trial.with(|setup| setup.deliveries = vec![Delivery::Whole; 2])
    }
    let case = Case { rate: 2.0, ..Case::new(64, 50, 1000) }.with_engine(|it| it.max_num_seqs = 8);
    let run = case.holds(&[
        ("paced", whole),
        ("capped", |trial| whole(trial).capped(8)),
        ("assembled", |trial| trial.with(|setup| setup.streamed = false)),
    ]);
    assert!(run.preemptions > 0.0 && run.recomputed > 0.0);
}

#[test]
fn a_prompt_that_does_not_fit_yet_blocks_nobody() {
    let case = Case { arrivals: 10.0..11.0, rate: 16.0, ..Case::new(1, 80_000, 100) };
    case.clone().with_engine(|engine| engine.kv_tokens = 90_000).holds(&ALL);
    case.holds(&ALL);
}

#[test]
fn long_prompts_get_an_engine_of_their_own() {
    let case = Case { engines: 4, rate: 24.0, arrivals: 8.0..40.0, ..Case::new(8, 120_000, 100) };
    assert_eq!(case.holds(&ALL).completed, 8.0);
}

#[test]
fn long_prompts_that_started_on_idle_engines_give_way() {
    let case = Case { engines: 4, rate: 24.0, arrivals: 4.0..5.0, ..Case::new(8, 120_000, 100) };
    assert!(case.holds(&ALL).preemptions > 0.0);
}

#[test]
fn a_large_call_for_embeddings_lets_others_pass() {
    Case { arrivals: 10.0..11.0, ..Case::new(1, 512_000, 0) }.holds(&ALL);
}

#[test]
fn work_that_cannot_be_cut_leaves_the_room_that_was_lately_needed() {
    let case = Case { arrivals: 15.0..16.0, ..Case::new(100, 50, 2000) };
    let run = case.with_engine(|engine| engine.max_num_seqs = 64).holds(&[("capped", |trial| {
        let deliveries = vec![Delivery::Resumable, Delivery::Unresumable];
        trial.capped(64).with(|setup| setup.deliveries = deliveries)
    })]);
    assert_eq!(run.completed, 100.0);
}

#[test]
fn when_chat_comes_and_goes_batch_fills_the_rest() {
    let profile = Profile { prefix_cache: false, ..EngineSpec::shipped()[1].profile().unwrap() };
    let result = Comparison::new(&profile, 1);
    let (run, text) = (result.preempting, report(std::slice::from_ref(&result)));
    assert!(run.attainment >= result.alone - TOLERANCE && run.lost == 0.0, "{text}");
    assert!(result.gain() >= 0.9, "{text}");
}

#[test]
fn under_endless_overload_batch_completes_its_minimum_share_and_no_more() {
    let (chat, engine) = (Kind::Chat.generate(1), Case::new(0, 0, 0).engine);
    let rate = Timing::Poisson(2.0 * chat.capacity(&engine));
    let paced = trial(vec![engine], 20.0..80.0, |seed| {
        Schedule::new(seed).add(&chat, rate, 0.0..80.0, &[0.8, 0.2]).build()
    });
    for trial in [paced.capped(16), paced] {
        let [share] = trial.median_by(1, |scorer, samples| {
            let work = |client| {
                let done = samples.iter().filter(|it| {
                    let is_served = it.record.outcome == Outcome::Served;
                    is_served && it.record.ended.is_some_and(|at| scorer.window.contains(&at))
                });
                let done = done.map(|it| it.planned).filter(|it| it.client == client);
                done.map(|it| f64::from(it.prompt + 2 * it.output)).sum::<f64>()
            };
            [work(1) / (work(0) + work(1))]
        });
        println!("{share}");
        assert!((0.04..0.07).contains(&share), "{share}");
    }
}

#[test]
fn a_rolling_restart_cuts_no_answer() {
    let (chat, engine) = (Kind::Chat.generate(1), Case::new(0, 0, 0).engine);
    let trial = Trial::steady(&chat, vec![engine; 3], 0.2, 0.0..60.0)
        .with(|setup| setup.restart_every = Some(15.0));
    let picks: [fn(&Summary) -> f64; 2] =
        [|run| run.continuations as f64, |run| run.failed.values().sum::<usize>() as f64];
    let [continued, failed] = trial.figures(1, picks);
    assert!(continued > 0.0 && failed == 0.0, "{continued} {failed}");
    let [_, failed] = trial.with_pool(|pool| pool.continue_streams = false).figures(1, picks);
    assert!(failed > 0.0);
}
