//! Three models that share a cluster too small for their peaks together.

use anteroom_admission::Seconds;
use anyhow::Context;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rayon::prelude::*;

use super::fleet::{self, Model, Policy, RunResult};
use super::scenario::{Engine, PEAK, Scenario};
use super::{Study, spread};
use crate::engine::{EngineSpec, Profile};
use crate::report::table;
use crate::traffic::{Kind, Trace};

const GPUS: u32 = 12;
/// The traffic of each shipped table.
const TRAFFIC: [Kind; 3] = [Kind::Code, Kind::Chat, Kind::Chat];
/// A run lasts this many start-ups, within these bounds in seconds.
const STARTUPS: f64 = 30.0;
const LENGTH: (Seconds, Seconds) = (300.0, 7200.0);
/// A model's load rises from this many replicas to [`PEAK`] in this part of the run, and falls back.
const FLOOR: f64 = 1.5;
const RISE: f64 = 0.3;
/// A steady load is this many replicas, so that three are often more than there are GPUs.
const STEADY_LOAD: std::ops::Range<f64> = 3.0..5.5;
/// A GPU flaps if it changes hands twice in this many start-ups.
const FLAP_STARTUPS: f64 = 10.0;

struct Models(Vec<(Trace, Engine)>);

/// The model that has the higher priority. It differs by seed, so that no result rests on one.
fn top(seed: u64) -> usize {
    (seed % 3) as usize
}

fn with_priorities(scenarios: &[Scenario], seed: u64) -> Vec<Model<'_>> {
    let all = scenarios.iter().enumerate();
    all.map(|(at, scenario)| Model { scenario, priority: (at == top(seed)).into() }).collect()
}

impl Models {
    fn new() -> anyhow::Result<Self> {
        let measure = |(spec, kind): (EngineSpec, Kind)| {
            let trace = kind.generate(1);
            let engine = Engine::new(Profile { prefix_cache: false, ..spec.profile()? }, &trace);
            Ok((trace, engine))
        };
        EngineSpec::shipped()
            .into_iter()
            .zip(TRAFFIC)
            .map(measure)
            .collect::<anyhow::Result<_>>()
            .map(Self)
    }

    /// `load` is given a model and the part of the run that has passed.
    fn scenarios(
        &self,
        startup: Seconds,
        seed: u64,
        load: impl Fn(usize, f64) -> f64,
    ) -> Vec<Scenario> {
        let length = (STARTUPS * startup).clamp(LENGTH.0, LENGTH.1);
        let one = |(at, (trace, engine)): (usize, &(Trace, Engine))| {
            Scenario::shaped(trace, engine, length, crate::stable_hash((seed, at)), |part| {
                load(at, part)
            })
        };
        self.0.iter().enumerate().map(one).collect()
    }

    /// The peaks come a quarter, a half and three quarters of the way through.
    fn peaks(&self, startup: Seconds, seed: u64) -> Vec<Scenario> {
        self.scenarios(startup, seed, |at, part| {
            let height = 1.0 - (part - (at + 1) as f64 / 4.0).abs() / RISE;
            FLOOR + (f64::from(PEAK) - FLOOR) * height.max(0.0)
        })
    }

    fn steady(&self, startup: Seconds, seed: u64) -> RunResult {
        let mut random = StdRng::seed_from_u64(seed);
        let loads = [(); 3].map(|()| random.random_range(STEADY_LOAD));
        let scenarios = self.scenarios(startup, seed, |at, _| loads[at]);
        fleet::run(&with_priorities(&scenarios, seed), GPUS, Policy::Anteroom, startup)
    }
}

fn flaps(run: &RunResult, startup: Seconds) -> usize {
    run.handovers.iter().filter(|&&since| since < FLAP_STARTUPS * startup).count()
}

/// The HPAs get the target that refuses the fewest requests on a seed of their own.
pub fn peaks(study: &Study) -> anyhow::Result<String> {
    let (models, startup) = (Models::new()?, study.startup);
    let practice = models.peaks(startup, study.seeds.end);
    let practise =
        |policy| fleet::run(&with_priorities(&practice, study.seeds.end), GPUS, policy, startup);
    let tried: Vec<_> = study.hpas().into_par_iter().map(practise).collect();
    let hpa =
        tried.iter().min_by(|a, b| a.refused().total_cmp(&b.refused())).context("no HPA")?.policy;
    let one = |seed| {
        let scenarios = models.peaks(startup, seed);
        let all = with_priorities(&scenarios, seed);
        let alone = fleet::run(&[all[top(seed)]], GPUS, Policy::Anteroom, startup);
        let shared = [Policy::Anteroom, Policy::Fixed, hpa]
            .map(|policy| fleet::run(&all, GPUS, policy, startup));
        (top(seed), shared, alone)
    };
    let seeds: Vec<_> = study.seeds.clone().into_par_iter().map(one).collect();

    let header = ["Policy", "Top priority in time", "All in time", "All refused", "GPU-hours"];
    let mut rows = vec![header.map(str::to_owned).to_vec()];
    for (at, policy) in [Policy::Anteroom, Policy::Fixed, hpa].into_iter().enumerate() {
        let runs = seeds.iter().map(|(_, shared, _)| &shared[at]);
        rows.push(vec![
            policy.to_string(),
            spread(seeds.iter().map(|(top, shared, _)| shared[at].summaries[*top].success_rate())),
            spread(runs.clone().map(RunResult::attainment)),
            spread(runs.clone().map(RunResult::refused)),
            format!("{:.2}", runs.map(|run| run.gpu_hours).sum::<f64>() / seeds.len() as f64),
        ]);
    }
    let alone = spread(seeds.iter().map(|(.., alone)| alone.attainment()));
    let cost =
        spread(seeds.iter().map(|(top, shared, alone)| {
            alone.attainment() - shared[0].summaries[*top].success_rate()
        }));
    let tried = Vec::from_iter(
        tried.iter().map(|run| format!("{}: {:.2}%", run.policy, 100.0 * run.refused())),
    );
    Ok(format!(
        "{}\n\nWith the {GPUS} GPUs to itself, the top priority has {alone} in time, so sharing costs it {cost}.\n\
         Refused while the HPAs were tuned: {}.",
        table(&rows),
        tried.join("; "),
    ))
}

pub fn steady(study: &Study) -> anyhow::Result<String> {
    let models = Models::new()?;
    let row = |seed: u64| {
        let run = models.steady(study.startup, seed);
        let counts = [seed as usize, run.handovers.len(), flaps(&run, study.startup)];
        counts
            .map(|count| count.to_string())
            .into_iter()
            .chain([format!("{:.2}%", 100.0 * run.refused())])
            .collect()
    };
    let header =
        ["Seed", "GPUs that changed hands", "Within ten start-ups of the last time", "Refused"];
    let mut rows = vec![header.map(str::to_owned).to_vec()];
    rows.par_extend(study.seeds.clone().into_par_iter().map(row));
    Ok(table(&rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sharing_serves_the_top_priority_better_and_refuses_less_than_a_fixed_split() {
        let (seed, startup) = (103, 30.0);
        let scenarios = Models::new().unwrap().peaks(startup, seed);
        let all = with_priorities(&scenarios, seed);
        let [ours, fixed] =
            [Policy::Anteroom, Policy::Fixed].map(|policy| fleet::run(&all, GPUS, policy, startup));
        let [shared, split] = [&ours, &fixed].map(|run| run.summaries[top(seed)].success_rate());
        assert!(shared > split, "{shared} {split}");
        assert!(ours.refused() < fixed.refused(), "{} {}", ours.refused(), fixed.refused());
    }
}
