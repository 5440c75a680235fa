//! Interactive load that comes and goes beside endless batch work: preemption against the best
//! fixed cap on the batch tenant.

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::Path;

use anteroom_admission::Seconds;
use anteroom_config::{Config, Span};

use crate::engine::Profile;
use crate::matrix::inter_token_objective;
use crate::report::{percent, table};
use crate::score::{Sample, Scorer, quantile, sorted};
use crate::sim::config_from;
use crate::suite::trial::{TAIL, Trial};
use crate::traffic::{Client, Kind, Planned, Schedule, Timing, Trace};

/// The default classes, with a tenant in the highest and one in the lowest.
const CONFIG: &str = "
pools: [{name: pool, backends: ['http://engine'], objectives: {ttft: 3s, inter_token: 50ms}}]
tenants:
  - {name: chat, class: interactive, keys: [{name: a, env: A}]}
  - {name: jobs, class: batch, keys: [{name: b, env: B}]}
";
const INTERACTIVE: [f64; 2] = [1.0, 0.0];
const BATCH: [f64; 2] = [0.0, 1.0];
/// Interactive load takes these turns, as parts of what the gateway can serve within the objectives.
const LOADS: [f64; 2] = [0.1, 0.8];
const TURN: Seconds = 60.0;
const WINDOW: Range<Seconds> = 2.0 * TURN..10.0 * TURN;
/// How far interactive attainment may fall below what it is alone.
const TOLERANCE: f64 = 0.03;

/// How the two classes fared in a run.
#[derive(Clone, Copy, Debug)]
pub struct Figures {
    /// Of all interactive requests, refused ones too, the part that met both objectives.
    pub attainment: f64,
    /// The batch work done per second and engine, for requests that completed.
    pub throughput: f64,
    /// Batch requests that completed, and that were started and did not.
    pub completed: f64,
    pub lost: f64,
    pub preemptions: f64,
    /// The most preemptions of any one request.
    pub most_preemptions: f64,
    /// Tokens computed again, against the prompts and outputs of the completed batch requests.
    pub recomputed: f64,
}

pub struct Comparison {
    pub engine: String,
    pub alone: f64,
    pub preempting: Figures,
    /// The highest cap on the batch tenant that keeps attainment within the tolerance, and its
    /// throughput.
    pub best_cap: (u32, f64),
}

fn trial<'a>(
    servers: Vec<Profile>,
    window: Range<Seconds>,
    traffic: impl Fn(u64) -> Vec<Planned> + Send + Sync + 'a,
) -> Trial<'a> {
    let objective = inter_token_objective(&servers[0]);
    let trial = Trial::new(servers, window, traffic).with(|setup| {
        setup.config = config_from(CONFIG, Path::new("priority")).ok();
        setup.clients = ["chat", "jobs"].map(|name| Client::new(name, 1.0)).into();
    });
    trial.with_inter_token(objective)
}

/// Each figure is the median over the seeds, except that the worst counts for `lost`.
fn measure(trial: &Trial, seeds: u64) -> Figures {
    let runs = trial.runs(seeds, |scorer, samples| {
        let of = |client| samples.iter().filter(move |it: &&Sample| it.planned.client == client);
        let patient = Scorer { ttft: f64::INFINITY, inter_token: f64::INFINITY, ..scorer.clone() };
        let batch = patient.summarize(of(1));
        Figures {
            attainment: scorer.summarize(of(0)).success_rate(),
            throughput: batch.goodput,
            completed: batch.met_objectives as f64,
            lost: (batch.admitted - batch.met_objectives + batch.failed.values().sum::<usize>())
                as f64,
            preemptions: batch.preemptions as f64,
            most_preemptions: of(1).map(|it| it.record.preemptions).max().unwrap_or(0).into(),
            recomputed: batch.recomputed_share,
        }
    });
    let at = |part, pick: fn(&Figures) -> f64| quantile(&sorted(runs.iter().map(pick)), part);
    Figures {
        attainment: at(0.5, |run| run.attainment),
        throughput: at(0.5, |run| run.throughput),
        completed: at(0.5, |run| run.completed),
        lost: at(1.0, |run| run.lost),
        preemptions: at(0.5, |run| run.preemptions),
        most_preemptions: at(1.0, |run| run.most_preemptions),
        recomputed: at(0.5, |run| run.recomputed),
    }
}

/// Makes batch an ordinary lowest class, which only waits its turn, and caps its tenant.
fn cap_batch(config: &mut Config, cap: u32) {
    config.tenants[1].limits.max_concurrency = Some(cap);
    for class in config.classes.iter_mut().filter(|class| class.best_effort) {
        (class.best_effort, class.min_share) = (false, 0.0);
        class.objectives.ttft = Some(Span::from_secs(3600));
    }
}

/// The traffic of the comparison on one engine.
struct Scenario {
    profile: Profile,
    chat: Trace,
    jobs: Trace,
    /// The chat requests a second that the gateway can serve within the objectives.
    chat_rate: f64,
}

impl Scenario {
    fn new(profile: &Profile) -> Self {
        let (chat, mut jobs) = (Kind::Chat.generate(1), Kind::Reasoning.generate(1));
        jobs.rows.iter_mut().for_each(|row| row.output = row.output.div_ceil(2));
        let (capacity, end) = (chat.capacity(profile), 3.0 * TURN);
        let flood = |seed| {
            Schedule::new(seed)
                .add(&chat, Timing::Poisson(2.0 * capacity), 0.0..end + TAIL, &INTERACTIVE)
                .build()
        };
        let chat_rate = capacity * trial(vec![profile.clone()], TURN..end, flood).goodput(1);
        Self { profile: profile.clone(), chat, jobs, chat_rate }
    }

    /// With batch work offered at `batch_load` times the engine's capacity.
    fn trial(&self, window: Range<Seconds>, batch_load: f64) -> Trial<'_> {
        let (end, batch_rate) = (window.end + TAIL, batch_load * self.jobs.capacity(&self.profile));
        trial(vec![self.profile.clone()], window, move |seed| {
            let turns = (0..).map(|turn| f64::from(turn) * TURN).take_while(|&start| start < end);
            let chat = turns.zip(LOADS.iter().cycle()).fold(
                Schedule::new(seed),
                |schedule, (start, load)| {
                    let timing = Timing::Poisson(load * self.chat_rate);
                    schedule.add(&self.chat, timing, start..end.min(start + TURN), &INTERACTIVE)
                },
            );
            chat.add(&self.jobs, Timing::Poisson(batch_rate), 0.0..end, &BATCH).build()
        })
    }
}

impl Comparison {
    pub fn new(profile: &Profile, seeds: u64) -> Self {
        let scenario = Scenario::new(profile);
        let (mixed, alone) = (scenario.trial(WINDOW, 1.0), scenario.trial(WINDOW, 0.0));
        let alone = measure(&alone, seeds).attainment;
        // Throughput rises with the cap and attainment falls, so a bisection sweeps it.
        let (mut best_cap, mut too_high) = ((0, 0.0), profile.max_num_seqs + 1);
        while best_cap.0 + 1 + best_cap.0 / 32 < too_high {
            let cap = best_cap.0.midpoint(too_high);
            let capped =
                mixed.with(|setup| setup.config.iter_mut().for_each(|it| cap_batch(it, cap)));
            match measure(&capped, seeds) {
                run if run.attainment >= alone - TOLERANCE => best_cap = (cap, run.throughput),
                _ => too_high = cap,
            }
        }
        Self { engine: profile.name.clone(), alone, preempting: measure(&mixed, seeds), best_cap }
    }

    fn gain(&self) -> f64 {
        self.preempting.throughput / self.best_cap.1
    }
}

/// A row for each engine, and the median gain.
pub fn report(results: &[Comparison]) -> String {
    let header = [
        "Engine",
        "Interactive alone",
        "Beside batch",
        "Batch throughput",
        "Best cap's",
        "Ratio",
        "Cuts a request, most",
        "Recomputed",
        "Batch lost",
    ];
    let rows = results.iter().map(|result| {
        let (run, (cap, capped)) = (result.preempting, result.best_cap);
        vec![
            result.engine.clone(),
            percent(result.alone),
            percent(run.attainment),
            format!("{:.3}", run.throughput),
            format!("{capped:.3} at {cap}"),
            format!("{:.3}", result.gain()),
            format!("{:.2}, {}", run.preemptions / run.completed.max(1.0), run.most_preemptions),
            percent(run.recomputed),
            run.lost.to_string(),
        ]
    });
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned).to_vec()).chain(rows).collect();
    let gains = sorted(results.iter().map(Comparison::gain));
    let median = gains[(gains.len() - 1) / 2].midpoint(gains[gains.len() / 2]);
    format!("{}\n\nThe median ratio is {median:.3}.", table(&rows))
}
