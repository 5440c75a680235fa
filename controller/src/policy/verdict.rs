//! The result of judging a pod.

use anteroom_config::policy::Mode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::vram::VramEstimate;
use crate::inventory::load::Load;
use crate::inventory::pod::workload::Membership;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub policy: String,
    pub rule: &'static str,
    pub mode: Mode,
    pub message: String,
    /// Set if waiting can mend it.
    #[serde(skip)]
    pub wait: Option<Wait>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    /// What the pod waits for. It is written on the pod, and so has no figure that changes.
    pub awaited: String,
    /// Whether the pod's wait ends sooner if the room that appears under this rule is kept for it.
    pub keeps_room: bool,
}

impl Wait {
    pub fn until(awaited: impl Into<String>) -> Self {
        Self { awaited: awaited.into(), keeps_room: false }
    }
}

impl Finding {
    /// Why a pod is held for it.
    pub fn reason(&self) -> String {
        match &self.wait {
            Some(wait) => format!("{}: waiting for {}", self.rule, wait.awaited),
            None => format!("{}: {}", self.rule, self.message),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub violations: Vec<Finding>,
    /// The violations for which a new pod is held and not refused.
    pub waits: Vec<Finding>,
    /// The mutations that would change the pod. Only those in `Enforce` mode are applied.
    pub changes: Vec<Finding>,
    /// Rules that are on and could not be judged in full, with why.
    pub unjudged: Vec<Finding>,
    /// Notes for the log, such as an honoured override.
    pub notes: Vec<String>,
    /// For the user, about a workload that is admitted.
    pub warnings: Vec<String>,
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

/// GPUs reserved for a pod that has been admitted or released, until watches show it so.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub namespace: String,
    pub gpus: f64,
    pub priority: i32,
    pub model: Option<String>,
    pub expires: DateTime<Utc>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<Membership>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
}

/// The node that a pod is expected on, and what it takes there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub node: String,
    pub units: f64,
    pub utilization: f64,
    pub load: Load,
}
