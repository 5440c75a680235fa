//! Computes an autoscaler's status and Events. `writer` stores them.

use anteroom_admission::Seconds;
use anteroom_autoscaler::{Decision, Fleet, ScaleReason};
use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use super::arbiter::Grant;
use super::limited::{GaveWay, names};
use crate::kube::condition::{Condition, stored, timestamp};

const DECISIONS_KEPT: usize = 5;

/// What one round found. What it leaves out stays as it was.
#[derive(Default)]
pub struct StatusUpdate {
    pub conditions: Vec<Condition>,
    pub fleet: Option<Fleet>,
    pub recommended: Option<u32>,
    pub startup: Option<Seconds>,
    pub gave_way_to: Option<Vec<GaveWay>>,
    pub rescale: Option<Rescale>,
}

pub struct Rescale {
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

impl Rescale {
    pub fn new(from: u32, grant: &Grant, decision: &Decision) -> Self {
        let (to, takers) = (grant.replicas, names(grant.gave_way_to.iter()));
        let (depth, ttft) = (decision.queue_depth, decision.ttft_p95.unwrap_or(0.0));
        let refused = (decision.refused_fraction * 100.0).min(100.0);
        let (reason, cause) = match decision.reason {
            _ if !takers.is_empty() => ("GaveWay", format!("to make room for {takers}")),
            _ if to < from.min(decision.replicas) => {
                ("Room", "there is no room for the others".to_owned())
            }
            ScaleReason::Waking => ("Waking", "a request has come".to_owned()),
            ScaleReason::Shedding => ("Shedding", format!("{refused:.0}% of requests are refused")),
            ScaleReason::QueueGrowing => {
                ("QueueGrowing", format!("the queue has grown to {depth}"))
            }
            ScaleReason::QueueDeep => ("QueueDeep", format!("{depth} requests wait")),
            ScaleReason::SlowFirstTokens => {
                ("SlowFirstTokens", format!("p95 time to a first token is {ttft:.2} s"))
            }
            ScaleReason::Backlog => {
                ("Backlog", format!("{depth} requests wait, more than it can clear in a start-up"))
            }
            ScaleReason::Underused => {
                ("Underused", "no more were needed throughout the scale-down window".to_owned())
            }
            ScaleReason::Idle => {
                ("Idle", "no request came throughout the scale-down window".to_owned())
            }
            ScaleReason::Bounds => {
                ("Bounds", "to stay within minReplicas and maxReplicas".to_owned())
            }
            ScaleReason::Steady | ScaleReason::NoSignals | ScaleReason::NoBackends => {
                ("Room", "the room for its pods has changed".to_owned())
            }
        };
        let mut message = format!("{from} to {to}: {cause}");
        if let Some(demand) = decision.demand.filter(|demand| *demand >= 0.05) {
            message += &format!("; demand fills {demand:.1} replicas");
        }
        if let Some(limit) = grant.obstacle.as_ref().filter(|_| takers.is_empty()) {
            message += &format!("; it needs {}, but {}", decision.needed, limit.message);
        }
        Self { from, to, reason, message }
    }
}

impl StatusUpdate {
    /// The next status and the events that go with it, or `None` if nothing has changed.
    /// The figures in messages change constantly, so a new message alone is not a change.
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
        if let Some(takers) = &self.gave_way_to {
            status["gaveWayTo"] = json!(takers);
        }
        status["observedGeneration"] = generation.clone();
        let changed =
            self.conditions.iter().filter(|new| stored(old, new.kind)["reason"] != new.reason);
        if status == *old && changed.clone().next().is_none() && self.rescale.is_none() {
            return None;
        }
        // Warn when `Active` is false, or when `Limited` or `Conflict` is true.
        let bad = changed.filter(|new| new.holds != (new.kind == "Active"));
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
        if let Some(Rescale { from, to, reason, message }) = &self.rescale {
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
        let limited = |reason, message: &str| StatusUpdate {
            conditions: vec![Condition {
                kind: "Limited",
                holds: true,
                reason,
                message: message.into(),
            }],
            recommended: Some(8),
            ..StatusUpdate::default()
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
