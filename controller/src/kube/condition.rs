//! The conditions in a resource's status.

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub kind: &'static str,
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

pub fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

impl Condition {
    /// The JSON to store in place of `before`. `lastTransitionTime` moves only if the status flips.
    pub fn after(&self, before: &Value, generation: &Value, now: DateTime<Utc>) -> Value {
        let status = if self.holds { "True" } else { "False" };
        let since = match before["status"] == status {
            true => before["lastTransitionTime"].clone(),
            false => timestamp(now).into(),
        };
        json!({
            "type": self.kind, "status": status, "reason": self.reason, "message": self.message,
            "observedGeneration": generation, "lastTransitionTime": since,
        })
    }
}

/// The condition of this kind in a status, or null.
pub fn stored<'a>(status: &'a Value, kind: &str) -> &'a Value {
    let mut all = status["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}
