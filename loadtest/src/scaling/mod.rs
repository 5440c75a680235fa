//! The autoscaler's own decision function in virtual time, beside a fixed fleet and HPAs.

mod fleet;
mod hpa;
mod scenario;

use anteroom_admission::Seconds;
use rayon::prelude::*;

use self::fleet::{Policy, RunResult};
use self::scenario::Scenario;
use crate::report::plot::{self, Series};
use crate::report::table;
use crate::traffic::Trace;

const GPU_USE_TARGETS: [f64; 7] = [0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0];
const QUEUE_TARGETS: [f64; 9] = [0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0];

pub struct Study {
    /// The ramp is last.
    scenarios: Vec<Scenario>,
    policies: Vec<Policy>,
    startup: Seconds,
}

pub struct Results<'a> {
    /// The outcomes are in the order of the policies.
    cases: Vec<(&'a Scenario, Vec<RunResult>)>,
}

impl Study {
    /// The ramp is made of the first trace's requests.
    pub fn new(traces: &[Trace], startup: Seconds, is_quick: bool) -> anyhow::Result<Self> {
        let mut scenarios =
            traces.par_iter().map(Scenario::recorded).collect::<Result<Vec<_>, _>>()?;
        scenarios.extend(traces.first().map(|trace| Scenario::ramp(trace, 3600.0)));
        let hpas = GPU_USE_TARGETS
            .map(Policy::GpuUse)
            .into_iter()
            .chain(QUEUE_TARGETS.map(Policy::QueueDepth));
        let hpas = hpas.skip(2 * usize::from(is_quick)).step_by(if is_quick { 4 } else { 1 });
        let policies = [Policy::Anteroom, Policy::Fixed].into_iter().chain(hpas).collect();
        Ok(Self { scenarios, policies, startup })
    }

    pub fn runs(&self) -> usize {
        self.scenarios.len() * self.policies.len()
    }

    /// `done` is called after each run.
    pub fn run(&self, done: impl Fn() + Sync) -> Results<'_> {
        let all = |scenario| {
            let outcomes =
                self.policies.par_iter().map(|&policy| fleet::run(scenario, policy, self.startup));
            (scenario, outcomes.inspect(|_| done()).collect())
        };
        Results { cases: self.scenarios.iter().map(all).collect() }
    }
}

/// For each kind of HPA, the cheapest run that matches Anteroom's attainment. If none does, the
/// run with the highest attainment.
fn best_hpas(outcomes: &[RunResult]) -> impl Iterator<Item = &RunResult> {
    [Policy::GpuUse(0.0), Policy::QueueDepth(0.0)].into_iter().filter_map(move |kind| {
        let kind = std::mem::discriminant(&kind);
        let runs = outcomes.iter().filter(|run| std::mem::discriminant(&run.policy) == kind);
        let matching = runs.clone().filter(|run| run.attainment >= outcomes[0].attainment);
        let best = runs.max_by(|a, b| a.attainment.total_cmp(&b.attainment));
        matching.min_by(|a, b| a.gpu_hours.total_cmp(&b.gpu_hours)).or(best)
    })
}

impl Results<'_> {
    /// The comparison, then every run.
    pub fn tables(&self) -> String {
        let percent = |run: &RunResult| format!("{:.2}%", run.attainment * 100.0);
        let header =
            ["Traffic", "Policy", "Met the objectives", "GPU-hours", "Of the fixed fleet's"];
        let mut summary = vec![header.map(str::to_owned).to_vec()];
        for (scenario, outcomes) in &self.cases {
            summary.extend(outcomes[..2].iter().chain(best_hpas(outcomes)).map(|run| {
                let part = run.gpu_hours / outcomes[1].gpu_hours;
                let (hours, part) =
                    (format!("{:.2}", run.gpu_hours), format!("{:.0}%", part * 100.0));
                vec![scenario.name.clone(), run.policy.to_string(), percent(run), hours, part]
            }));
        }
        let names = self.cases.iter().map(|case| case.0.name.clone());
        let mut sweep = vec![["Policy".to_owned()].into_iter().chain(names).collect()];
        for (at, run) in self.cases.iter().take(1).flat_map(|case| &case.1).enumerate() {
            let cells = self.cases.iter().map(|case| &case.1[at]);
            let cells = cells.map(|run| format!("{} on {:.2}", percent(run), run.gpu_hours));
            sweep.push([run.policy.to_string()].into_iter().chain(cells).collect());
        }
        format!("{}\n\n{}", table(&summary), table(&sweep))
    }

    /// Replicas on the ramp.
    pub fn plot(&self) -> String {
        let series = |name: String, values: &mut dyn Iterator<Item = f64>| {
            let points = values
                .zip(0..)
                .step_by(20)
                .map(|(value, second)| (f64::from(second) / 60.0, value));
            Series { name, points: points.collect() }
        };
        let mut lines = Vec::new();
        if let Some((ramp, outcomes)) = self.cases.last() {
            lines.extend(outcomes[..1].iter().chain(best_hpas(outcomes)).map(|run| {
                series(run.policy.to_string(), &mut run.replicas.iter().copied().map(f64::from))
            }));
            lines.push(series("Needed".to_owned(), &mut ramp.need.iter().copied()));
        }
        plot::lines("Replicas on the ramp (simulated engines)", ["Minutes", "Replicas"], &lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Kind;

    #[test]
    fn on_a_short_ramp_it_keeps_the_objectives_on_fewer_gpus_than_an_hpa_on_gpu_use() {
        let ramp = Scenario::ramp(&Kind::Code.generate(1), 900.0);
        let [ours, fixed, hpa] = [Policy::Anteroom, Policy::Fixed, Policy::GpuUse(0.7)]
            .map(|policy| fleet::run(&ramp, policy, 25.0));
        assert!(
            ours.attainment > fixed.attainment - 0.03,
            "{} {}",
            ours.attainment,
            fixed.attainment
        );
        assert!(ours.gpu_hours < 0.85 * fixed.gpu_hours, "{}", ours.gpu_hours);
        assert!(ours.gpu_hours < hpa.gpu_hours, "{} {}", ours.gpu_hours, hpa.gpu_hours);
    }
}
