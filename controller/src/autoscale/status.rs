//! What an autoscaler says of itself, worked out apart from writing it.

use anteroom_admission::Seconds;
use anteroom_autoscaler::{Decision, Fleet, Why};
use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use crate::cluster::condition::{Condition, stored, timestamp};
use crate::room::Ceiling;

const DECISIONS_KEPT: usize = 5;

/// What one round found. What it leaves out stays as it was.
#[derive(Default)]
pub struct Findings {
    pub conditions: Vec<Condition>,
    pub fleet: Option<Fleet>,
    pub recommended: Option<u32>,
    pub startup: Option<Seconds>,
    pub change: Option<Change>,
}

pub struct Change {
    pub from: u32,
    pub to: u32,
    pub reason: &'static str,
    pub message: String,
}

pub struct Event {
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Change {
    pub fn new(from: u32, to: u32, decision: &Decision, ceiling: Option<&Ceiling>) -> Self {
        let (depth, ttft) = (decision.queue_depth, decision.ttft_p95.unwrap_or(0.0));
        let (reason, cause) = match decision.why {
            Why::Waking => ("Waking", "a request has come".to_owned()),
            Why::Shedding => (
                "Shedding",
                format!(
                    "{:.0}% of requests are refused",
                    (decision.refused_part * 100.0).min(100.0)
                ),
            ),
            Why::QueueGrowing => ("QueueGrowing", format!("the queue has grown to {depth}")),
            Why::QueueDeep => ("QueueDeep", format!("{depth} requests wait")),
            Why::SlowFirstTokens => {
                ("SlowFirstTokens", format!("p95 time to a first token is {ttft:.2} s"))
            }
            Why::Underused => {
                ("Underused", "no more were needed throughout the scale-down window".to_owned())
            }
            Why::Idle => ("Idle", "no request came throughout the scale-down window".to_owned()),
            Why::Bounds => ("Bounds", "to stay within minReplicas and maxReplicas".to_owned()),
            Why::Steady | Why::NoSignals | Why::NoBackends => {
                ("Room", "the room for its pods has changed".to_owned())
            }
        };
        let mut message = format!("{from} to {to}: {cause}");
        if let Some(demand) = decision.demand.filter(|demand| *demand >= 0.05) {
            message += &format!("; demand fills {demand:.1} replicas");
        }
        if let Some(ceiling) = ceiling {
            message += &format!("; it needs {}, but {}", decision.needed, ceiling.message);
        }
        Self { from, to, reason, message }
    }
}

impl Findings {
    /// The next status and the events that go with it, or `None` if it would say nothing new.
    /// Figures in messages move all the time, so a message alone is not news.
    pub fn after(
        &self,
        old: &Value,
        generation: &Value,
        now: DateTime<Utc>,
    ) -> Option<(Value, Vec<Event>)> {
        let mut status = if old.is_object() { old.clone() } else { json!({}) };
        let figures = [
            ("replicas", self.fleet.map(|fleet| fleet.replicas)),
            ("readyReplicas", self.fleet.map(|fleet| fleet.ready)),
            ("recommendedReplicas", self.recommended),
            ("startupSeconds", self.startup.map(|took| took.round() as u32)),
        ];
        for (name, figure) in figures {
            figure.into_iter().for_each(|figure| status[name] = figure.into());
        }
        status["observedGeneration"] = generation.clone();
        let turned =
            self.conditions.iter().filter(|new| stored(old, new.kind)["reason"] != new.reason);
        if status == *old && turned.clone().next().is_none() && self.change.is_none() {
            return None;
        }
        // `Active` is the one that is good when it holds.
        let bad = turned.filter(|new| new.holds != (new.kind == "Active"));
        let warning = |new: &Condition| Event {
            is_warning: true,
            reason: new.reason,
            message: new.message.clone(),
        };
        let mut events: Vec<Event> = bad.map(warning).collect();
        let condition = |kind: &str| {
            let (new, before) =
                (self.conditions.iter().find(|new| new.kind == kind), stored(old, kind));
            new.map_or(before.clone(), |new| new.after(before, generation, now))
        };
        let conditions = ["Active", "Limited", "Conflict"].map(condition);
        status["conditions"] = conditions.into_iter().filter(Value::is_object).collect();
        if let Some(Change { from, to, reason, message }) = &self.change {
            let latest = json!({"time": timestamp(now), "from": from, "to": to, "reason": reason, "message": message});
            let earlier = old["decisions"].as_array().into_iter().flatten().cloned();
            status["decisions"] =
                [latest].into_iter().chain(earlier).take(DECISIONS_KEPT).collect();
            events.push(Event { is_warning: false, reason, message: message.clone() });
        }
        Some((status, events))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_written_until_more_than_a_message_changes() {
        let limited = |reason, message: &str| Findings {
            conditions: vec![Condition {
                kind: "Limited",
                holds: true,
                reason,
                message: message.into(),
            }],
            recommended: Some(8),
            ..Findings::default()
        };
        let (one, now) = (json!(1), Utc::now());
        let (status, events) =
            limited("FreeGpus", "it needs 31").after(&Value::Null, &one, now).unwrap();
        assert!(events.len() == 1 && events[0].is_warning);
        assert!(limited("FreeGpus", "it needs 33").after(&status, &one, now).is_none());
        let later = now + chrono::TimeDelta::hours(1);
        let (next, _) = limited("Budget", "spent").after(&status, &one, later).unwrap();
        assert_eq!(next["conditions"][0]["message"], "spent");
        assert_eq!(next["conditions"][0]["lastTransitionTime"], timestamp(now));
    }
}
