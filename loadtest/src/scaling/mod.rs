//! The autoscaler's own decision functions in virtual time, beside fixed fleets and HPAs.

mod deployment;
mod fleet;
mod gpus;
mod hpa;
mod scenario;
mod sharing;
mod single;

use std::ops::Range;

use anteroom_admission::Seconds;

use self::fleet::Policy;
use crate::traffic::Trace;

const GPU_USE_TARGETS: [f64; 7] = [0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0];
const QUEUE_TARGETS: [f64; 9] = [0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0];
const QUICK_HPAS: [Policy; 4] = [
    Policy::GpuUse(0.9),
    Policy::QueueDepth(0.25),
    Policy::QueueDepth(1.0),
    Policy::QueueDepth(4.0),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Experiment {
    /// One model on each trace at its recorded timing and on a ramp, beside HPAs, with one seed
    Traces,
    /// One model on the ramp, with each seed
    Ramp,
    /// Three models whose peaks differ share 12 GPUs
    Sharing,
    /// The same models under steady loads, counting the GPUs that change hands
    Steady,
}

pub struct Study<'a> {
    /// For the experiments with one model. The ramp is made of the first one's requests.
    pub traces: &'a [Trace],
    pub startup: Seconds,
    pub seeds: Range<u64>,
    /// Tries fewer targets for the HPAs.
    pub is_quick: bool,
}

pub struct Report {
    pub text: String,
    /// Replicas on the ramp, as SVG.
    pub plot: Option<String>,
}

impl Study<'_> {
    pub fn run(&self, experiment: Experiment) -> anyhow::Result<Report> {
        match experiment {
            Experiment::Traces => single::on_traces(self),
            Experiment::Ramp => single::on_ramps(self),
            Experiment::Sharing => Ok(Report { text: sharing::peaks(self)?, plot: None }),
            Experiment::Steady => Ok(Report { text: sharing::steady(self)?, plot: None }),
        }
    }

    fn hpas(&self) -> Vec<Policy> {
        let all = GPU_USE_TARGETS
            .map(Policy::GpuUse)
            .into_iter()
            .chain(QUEUE_TARGETS.map(Policy::QueueDepth));
        if self.is_quick { QUICK_HPAS.into() } else { all.collect() }
    }
}

/// The mean of some fractions in percent, and their range.
fn spread(fractions: impl Iterator<Item = f64>) -> String {
    let all = crate::score::sorted(fractions.map(|fraction| 100.0 * fraction));
    let mean = all.iter().sum::<f64>() / all.len() as f64;
    match all[..] {
        [least, .., most] => format!("{mean:.2}% ({least:.2} to {most:.2})"),
        _ => format!("{mean:.2}%"),
    }
}
