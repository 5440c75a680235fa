//! One model that may have up to [`PEAK`] replicas.

use anteroom_admission::Seconds;
use anyhow::Context;
use rayon::prelude::*;

use super::fleet::{self, Model, Policy, RunResult};
use super::scenario::{Engine, PEAK, Scenario};
use super::{Report, Study, spread};
use crate::report::plot::{self, Series};
use crate::report::table;
use crate::suite::engine;

const RAMP_EACH_WAY: Seconds = 3600.0;

fn run(scenario: &Scenario, policy: Policy, startup: Seconds) -> RunResult {
    fleet::run(&[Model { scenario, priority: 0 }], PEAK, policy, startup)
}

/// For each kind of HPA, the cheapest run that matches Anteroom's attainment. If none does, the
/// run with the highest attainment.
fn best_hpas(outcomes: &[RunResult]) -> impl Iterator<Item = &RunResult> {
    [Policy::GpuUse(0.0), Policy::QueueDepth(0.0)].into_iter().filter_map(move |kind| {
        let kind = std::mem::discriminant(&kind);
        let runs = outcomes.iter().filter(|run| std::mem::discriminant(&run.policy) == kind);
        let matching = runs.clone().filter(|run| run.attainment() >= outcomes[0].attainment());
        let best = runs.max_by(|a, b| a.attainment().total_cmp(&b.attainment()));
        matching.min_by(|a, b| a.gpu_hours.total_cmp(&b.gpu_hours)).or(best)
    })
}

fn replicas_plot<'a>(ramp: &Scenario, runs: impl Iterator<Item = &'a RunResult>) -> String {
    let series = |name: String, values: &mut dyn Iterator<Item = f64>| {
        let points =
            values.zip(0..).step_by(20).map(|(value, second)| (f64::from(second) / 60.0, value));
        Series { name, points: points.collect() }
    };
    let of_run = |run: &RunResult| {
        series(run.policy.to_string(), &mut run.replicas.iter().copied().map(f64::from))
    };
    let mut lines: Vec<_> = runs.map(of_run).collect();
    lines.push(series("Needed".to_owned(), &mut ramp.need.iter().copied()));
    plot::lines("Replicas on the ramp (simulated engines)", ["Minutes", "Replicas"], &lines, None)
}

/// The comparison with a fixed fleet and the best HPAs, then every run.
pub fn on_traces(study: &Study) -> anyhow::Result<Report> {
    let engines: Vec<_> =
        study.traces.par_iter().map(|trace| Engine::new(engine(), trace)).collect();
    let mut cases = study.traces.iter().zip(&engines);
    let recorded = cases.clone().map(|(trace, engine)| Scenario::recorded(trace, engine));
    let mut scenarios = recorded.collect::<Result<Vec<_>, _>>()?;
    let (trace, engine) = cases.next().context("it needs a trace")?;
    scenarios.push(Scenario::ramp(trace, engine, RAMP_EACH_WAY, study.seeds.start));
    let policies = [vec![Policy::Anteroom, Policy::Fixed], study.hpas()].concat();
    let all = |scenario| {
        policies.par_iter().map(|&policy| run(scenario, policy, study.startup)).collect()
    };
    let results: Vec<Vec<RunResult>> = scenarios.iter().map(all).collect();

    let percent = |run: &RunResult| format!("{:.2}%", run.attainment() * 100.0);
    let header = ["Traffic", "Policy", "Met the objectives", "GPU-hours", "Of the fixed fleet's"];
    let mut summary = vec![header.map(str::to_owned).to_vec()];
    for (scenario, outcomes) in scenarios.iter().zip(&results) {
        summary.extend(outcomes[..2].iter().chain(best_hpas(outcomes)).map(|run| {
            let part = run.gpu_hours / outcomes[1].gpu_hours;
            let (hours, part) = (format!("{:.2}", run.gpu_hours), format!("{:.0}%", part * 100.0));
            vec![scenario.name.clone(), run.policy.to_string(), percent(run), hours, part]
        }));
    }
    let names = scenarios.iter().map(|scenario| scenario.name.clone());
    let mut sweep = vec![["Policy".to_owned()].into_iter().chain(names).collect()];
    for (at, policy) in policies.iter().enumerate() {
        let cells = results
            .iter()
            .map(|runs| format!("{} on {:.2}", percent(&runs[at]), runs[at].gpu_hours));
        sweep.push([policy.to_string()].into_iter().chain(cells).collect());
    }
    let plot = (scenarios.last().zip(results.last()))
        .map(|(ramp, runs)| replicas_plot(ramp, runs[..1].iter().chain(best_hpas(runs))));
    Ok(Report { text: format!("{}\n\n{}", table(&summary), table(&sweep)), plot })
}

pub fn on_ramps(study: &Study) -> anyhow::Result<Report> {
    let trace = study.traces.first().context("it needs a trace")?;
    let engine = Engine::new(engine(), trace);
    let one = |seed| {
        let ramp = Scenario::ramp(trace, &engine, RAMP_EACH_WAY, seed);
        let result = run(&ramp, Policy::Anteroom, study.startup);
        (replicas_plot(&ramp, [&result].into_iter()), result)
    };
    let (plots, runs): (Vec<_>, Vec<_>) = study.seeds.clone().into_par_iter().map(one).unzip();
    let fixed_hours = f64::from(PEAK) * 2.0 * RAMP_EACH_WAY / 3600.0;
    let text = format!(
        "On the ramp, {} of requests met the objectives, on {} of the GPU-hours of {PEAK} fixed replicas.",
        spread(runs.iter().map(RunResult::attainment)),
        spread(runs.iter().map(|run| run.gpu_hours / fixed_hours)),
    );
    Ok(Report { text, plot: plots.into_iter().next() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Kind;

    #[test]
    fn on_a_short_ramp_it_keeps_the_objectives_on_fewer_gpus_than_an_hpa_on_gpu_use() {
        let trace = Kind::Code.generate(1);
        let ramp = Scenario::ramp(&trace, &Engine::new(engine(), &trace), 900.0, 1);
        let [ours, fixed, hpa] = [Policy::Anteroom, Policy::Fixed, Policy::GpuUse(0.7)]
            .map(|policy| run(&ramp, policy, 25.0));
        assert!(
            ours.attainment() > fixed.attainment() - 0.03,
            "{} {}",
            ours.attainment(),
            fixed.attainment()
        );
        assert!(ours.gpu_hours < 0.85 * fixed.gpu_hours, "{}", ours.gpu_hours);
        assert!(ours.gpu_hours < hpa.gpu_hours, "{} {}", ours.gpu_hours, hpa.gpu_hours);
    }
}
