//! The result of judging a pod.

use anteroom_config::policy::Mode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::vram::VramEstimate;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub policy: String,
    pub rule: &'static str,
    pub mode: Mode,
    pub message: String,
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub violations: Vec<Finding>,
    /// The mutations that would change the pod. Only those in `Enforce` mode are applied.
    pub changes: Vec<Finding>,
    /// Rules that are on and could not be judged, with why.
    pub unjudged: Vec<Finding>,
    /// Notes for the log, such as an honoured override.
    pub notes: Vec<String>,
    pub model: Option<String>,
    pub estimate: Option<VramEstimate>,
    pub gpus: f64,
    /// What to reserve, if an enforced rule counts pods. Its `expires` is the time of the verdict.
    pub reservation: Option<Reservation>,
    /// The rules that need the reservation. They become unjudged if it cannot be written.
    pub counting: Vec<Finding>,
}

impl Verdict {
    pub fn denials(&self) -> impl Iterator<Item = &Finding> {
        self.violations.iter().filter(|finding| finding.mode == Mode::Enforce)
    }
}

/// GPUs reserved for a pod that has been admitted and may not have been stored yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub namespace: String,
    pub gpus: f64,
    pub priority: i32,
    pub model: Option<String>,
    pub expires: DateTime<Utc>,
}
