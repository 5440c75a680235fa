//! The record of the webhook's decisions: a log, counters, and the recent denials.

use std::collections::VecDeque;

use anteroom_config::policy::Mode;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use super::Review;
use crate::policy::{Verdict, round_gpus};

const MAX_RECENT: usize = 200;

pub type MetricLabels = Vec<(&'static str, String)>;

/// Label values are names of rules, modes and catalogued models.
#[derive(Default)]
pub struct DecisionLog {
    decisions: Family<MetricLabels, Counter>,
    findings: Family<MetricLabels, Counter>,
    /// Newest first. Includes what Audit and Warn let through.
    pub recent: Mutex<VecDeque<Value>>,
}

impl DecisionLog {
    pub(super) fn record(&self, review: &Review, verdict: &Verdict, is_denied: bool) {
        let lists = [
            ("violation", &verdict.violations),
            ("patch", &verdict.changes),
            ("unjudged", &verdict.unjudged),
        ];
        if verdict.gpus == 0.0 && lists.iter().all(|list| list.1.is_empty()) {
            return;
        }
        for (kind, findings) in lists {
            for finding in findings {
                let labels = vec![
                    ("kind", kind.into()),
                    ("rule", finding.rule.into()),
                    ("mode", format!("{:?}", finding.mode)),
                    ("model", verdict.model.clone().unwrap_or_default()),
                ];
                self.findings.get_or_create(&labels).inc();
            }
        }
        let result = match verdict.changes.iter().map(|change| change.mode).max() {
            _ if is_denied => "denied",
            Some(Mode::Enforce) => "patched",
            Some(_) => "unpatched",
            None => "allowed",
        };
        self.decisions.get_or_create(&vec![("result", result.into())]).inc();
        let Review { request, namespace, object } = review;
        let meta = &object["metadata"];
        let decision = json!({
            "time": chrono::Utc::now(), "result": result, "user": request.user_info.username.as_deref().unwrap_or_default(), "operation": request.operation,
            "kind": object["kind"], "namespace": namespace, "name": meta.get("name").unwrap_or(&meta["generateName"]),
            "dryRun": request.dry_run, "gpus": round_gpus(verdict.gpus), "model": verdict.model,
            "violations": verdict.violations, "patches": verdict.changes, "unjudged": verdict.unjudged, "remarks": verdict.notes,
        });
        let _ =
            std::io::Write::write_all(&mut std::io::stdout(), format!("{decision}\n").as_bytes());
        if is_denied || !verdict.violations.is_empty() {
            let mut recent = self.recent.lock();
            recent.truncate(MAX_RECENT - 1);
            recent.push_front(decision);
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        // Start the series at 0, so that Prometheus sees the first denials as an increase.
        self.decisions.get_or_create(&vec![("result", "denied".into())]).inc_by(0);
        let help = "Decisions on GPU pods and workloads";
        registry.register("admission_decisions", help, self.decisions.clone());
        let help = "Violations, patches and unjudged rules";
        registry.register("admission_findings", help, self.findings.clone());
    }
}
