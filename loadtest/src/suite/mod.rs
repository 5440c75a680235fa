//! The experiments by which pacing is judged, each against its target.

#[cfg(test)]
mod dry_run;
mod experiments;
#[cfg(test)]
mod tests;
pub(crate) mod trial;

pub use self::trial::Effort;
use crate::engine::{Formula, Profile};
use crate::traffic::Trace;

/// The engine of these experiments: the linear formula, with no prefix cache.
pub(crate) fn engine() -> Profile {
    Profile { prefix_cache: false, ..Formula::DEFAULT.into() }
}

/// One measured figure and the bound that it should keep.
#[derive(Clone, Debug)]
pub struct Finding {
    pub case: String,
    pub measure: &'static str,
    pub value: f64,
    pub target: Target,
    /// The figures behind it.
    pub detail: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Finding {
    pub fn is_met(&self) -> bool {
        match self.target {
            Target::AtLeast(bound) => self.value >= bound,
            Target::AtMost(bound) => self.value <= bound,
        }
    }
}

pub struct Suite<'a> {
    /// A conversation trace, a code trace, and one whose prompts share prefixes.
    pub traces: &'a [Trace; 3],
    pub effort: Effort,
}

pub type Experiment = fn(&Suite) -> Vec<Finding>;

pub const EXPERIMENTS: [(&str, Experiment); 10] = [
    ("overload", |suite| suite.overload()),
    ("in-turn", |suite| suite.in_turn()),
    ("light", |suite| suite.light()),
    ("other-engines", |suite| suite.other_engines()),
    ("unstreamed", |suite| suite.unstreamed()),
    ("flood", |suite| suite.flood()),
    ("refusals", |suite| suite.refusals()),
    ("burst", |suite| suite.burst()),
    ("prefixes", |suite| suite.prefixes()),
    ("replicas", |suite| suite.replicas()),
];

/// The findings as rows for [`crate::report::table`].
pub fn rows(findings: &[Finding]) -> Vec<Vec<String>> {
    let row = |finding: &Finding| {
        let target = match finding.target {
            Target::AtLeast(bound) => format!(">= {bound}"),
            Target::AtMost(bound) => format!("<= {bound}"),
        };
        let verdict = if finding.is_met() { "" } else { " MISSED" };
        vec![
            finding.case.clone(),
            format!("{:.3} {}", finding.value, finding.measure),
            target + verdict,
            finding.detail.clone(),
        ]
    };
    let header = ["Case", "Measured", "Target", "Detail"].map(str::to_owned).to_vec();
    std::iter::once(header).chain(findings.iter().map(row)).collect()
}
