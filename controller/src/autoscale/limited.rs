//! An autoscaler's `Limited` condition, and whom it has given way to.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::arbiter::Obstacle;
use crate::kube::condition::Condition;

/// `Limited` stays true for this long after a limit last applied, so that it does not flap.
const HOLD_TIME: Duration = Duration::from_secs(30);
const MAX_TAKERS: usize = 10;

#[derive(Clone, Deserialize, Serialize)]
pub struct GaveWay {
    /// The other one's namespace and name.
    autoscaler: String,
    /// The replicas that this one had before.
    from: u32,
}

pub struct Limited {
    /// Also when the worker began, so that the condition outlasts a change of leader.
    last_limited: Instant,
    /// Each is kept until the replicas are back, or no longer needed.
    pub gave_way_to: Vec<GaveWay>,
}

/// Such as "`team-a/llama` and `team-b/qwen`".
pub fn names<'a>(autoscalers: impl Iterator<Item = &'a String>) -> String {
    autoscalers.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(" and ")
}

impl Limited {
    pub fn new(status: &Value) -> Self {
        Self {
            last_limited: Instant::now(),
            gave_way_to: Vec::deserialize(&status["gaveWayTo"]).unwrap_or_default(),
        }
    }

    pub fn gave_way(&mut self, takers: &[String], from: u32) {
        for taker in takers {
            if !self.gave_way_to.iter().any(|known| known.autoscaler == *taker) {
                self.gave_way_to.truncate(MAX_TAKERS - 1);
                self.gave_way_to.insert(0, GaveWay { autoscaler: taker.clone(), from });
            }
        }
    }

    /// `None` leaves the condition as it is.
    pub fn condition(
        &mut self,
        obstacle: Option<&Obstacle>,
        replicas: u32,
        needed: u32,
    ) -> Option<Condition> {
        self.gave_way_to.retain(|it| replicas < it.from);
        let Some(Obstacle { reason, message }) = obstacle else {
            return (self.last_limited.elapsed() >= HOLD_TIME).then(|| {
                self.gave_way_to.clear();
                let message = "nothing holds it back".to_owned();
                Condition { kind: "Limited", holds: false, reason: "WithinLimits", message }
            });
        };
        self.last_limited = Instant::now();
        let takers = names(self.gave_way_to.iter().map(|it| &it.autoscaler));
        let (reason, cause) = match *reason {
            "FreeGpus" | "NodeResources" | "Quota" if !takers.is_empty() => {
                ("GaveWay", format!("it gave way to {takers}"))
            }
            other => (other, message.clone()),
        };
        Some(Condition {
            kind: "Limited",
            holds: true,
            reason,
            message: format!("it needs {needed} replicas, but {cause}"),
        })
    }
}
