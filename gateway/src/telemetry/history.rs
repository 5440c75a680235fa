//! The latest requests, so that an operator can ask what became of one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anteroom_admission::{Bottleneck, Limit};
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::record::{RequestId, Step};
use super::{Identity, Outcome, Record};

/// Of requests that ran at once and were served, and apart of all others, which a flood of the first kind
/// must not push out. Together they take about 3 MB.
const MAX_REQUESTS: usize = 5000;

struct Entry {
    id: RequestId,
    client_id: Option<String>,
    ended: SystemTime,
    took: Duration,
    route: &'static str,
    caller: Option<Arc<Identity>>,
    /// Its class, its pool, its model, and the name that it asked for.
    names: [Option<Arc<str>>; 4],
    status: Option<u16>,
    outcome: Outcome,
    dry_run: Option<Outcome>,
    bottleneck: Option<Bottleneck>,
    limit: Option<Limit>,
    tokens: [u64; 2],
    steps: Vec<Step>,
}

#[derive(Default)]
pub struct History([Mutex<VecDeque<Entry>>; 2]);

impl History {
    /// Takes the record's names and steps, so call it last.
    pub fn add(&self, record: &mut Record, outcome: Outcome) {
        let is_plain =
            outcome == Outcome::OK && record.steps.len() <= 1 && record.dry_run.is_none();
        let entry = Entry {
            id: record.id,
            client_id: record.client_id.take(),
            ended: SystemTime::now(),
            took: record.began.elapsed(),
            route: record.route,
            caller: record.caller.take(),
            names: [
                &mut record.class,
                &mut record.pool,
                &mut record.model,
                &mut record.requested_model,
            ]
            .map(Option::take),
            status: record.status.map(|status| status.as_u16()),
            outcome,
            dry_run: record.dry_run,
            bottleneck: record.bottleneck,
            limit: record.limit,
            tokens: [record.settlement.prompt, record.settlement.output],
            steps: std::mem::take(&mut record.steps),
        };
        let mut entries = self.0[usize::from(is_plain)].lock();
        if entries.len() >= MAX_REQUESTS {
            entries.pop_front();
        }
        entries.push_back(entry);
    }

    /// By the gateway's id, or else the latest with this as its client's own.
    pub fn find(&self, id: &str) -> Option<Value> {
        let found = self.0.iter().filter_map(|entries| {
            let entries = entries.lock();
            let entry = entries
                .iter()
                .rfind(|it| it.id.as_str() == id || it.client_id.as_deref() == Some(id))?;
            Some((entry.ended, entry.describe()))
        });
        found.max_by_key(|(ended, _)| *ended).map(|(_, entry)| entry)
    }
}

impl Entry {
    fn describe(&self) -> Value {
        let step = |Step { backend, reason, began, took, result }: &Step| {
            json!({
                "kind": if backend.is_some() { "attempt" } else { "wait" }, "backend": backend,
                "reason": Some(reason).filter(|it| !it.is_empty()),
                "after": began.as_secs_f64(), "seconds": took.as_secs_f64(), "result": result,
            })
        };
        let ([class, pool, model, requested_model], caller) = (&self.names, self.caller.as_ref());
        json!({
            "request_id": self.id.as_str(), "client_request_id": self.client_id, "route": self.route,
            "time": DateTime::<Utc>::from(self.ended), "seconds": self.took.as_secs_f64(),
            "tenant": caller.map(|it| &it.tenant), "key": caller.map(|it| &it.key),
            "class": class, "pool": pool, "model": model, "requested_model": requested_model,
            "status": self.status, "outcome": self.outcome.0, "dry_run": self.dry_run.map(|it| it.0),
            "bottleneck": self.bottleneck, "limit": self.limit,
            "prompt_tokens": self.tokens[0], "output_tokens": self.tokens[1],
            "steps": self.steps.iter().map(step).collect::<Value>(),
        })
    }
}
