//! The record of the webhook's decisions: a log, counters, and the recent denials.

use std::collections::VecDeque;

use anteroom_config::policy::Mode;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use crate::judge::Verdict;
use crate::webhook::Request;

const MAX_RECENT: usize = 200;

pub type Labels = Vec<(&'static str, String)>;

/// Label values are names of rules, modes and catalogued models.
#[derive(Default)]
pub struct Observer {
    decisions: Family<Labels, Counter>,
    findings: Family<Labels, Counter>,
    /// Newest first. Includes what Audit and Warn let through.
    pub recent: Mutex<VecDeque<Value>>,
}

impl Observer {
    pub fn record(&self, request: &Request, verdict: &Verdict, denial: Option<&str>) {
        let lists = [
            ("violation", &verdict.violations),
            ("patch", &verdict.changes),
            ("unjudged", &verdict.unjudged),
        ];
        if verdict.gpus == 0.0 && lists.iter().all(|list| list.1.is_empty()) {
            return;
        }
        for (kind, finding) in
            lists.iter().flat_map(|(kind, list)| list.iter().map(move |finding| (kind, finding)))
        {
            let model = verdict.model.clone().unwrap_or_default();
            self.findings
                .get_or_create(&vec![
                    ("kind", (*kind).into()),
                    ("rule", finding.rule.into()),
                    ("mode", format!("{:?}", finding.mode)),
                    ("model", model),
                ])
                .inc();
        }
        let result = match (denial, verdict.changes.first()) {
            (Some(_), _) => "denied",
            (None, Some(_))
                if verdict.changes.iter().any(|change| change.mode == Mode::Enforce) =>
            {
                "patched"
            }
            (None, Some(_)) => "unpatched",
            (None, None) => "allowed",
        };
        self.decisions.get_or_create(&vec![("result", result.into())]).inc();
        let meta = &request.object["metadata"];
        let decision = json!({
            "time": chrono::Utc::now(), "result": result, "user": request.user_info.username, "operation": request.operation,
            "kind": request.object["kind"], "namespace": request.namespace, "name": meta.get("name").unwrap_or(&meta["generateName"]),
            "dryRun": request.dry_run == Some(true), "gpus": crate::count(verdict.gpus), "model": verdict.model,
            "violations": verdict.violations, "patches": verdict.changes, "unjudged": verdict.unjudged, "remarks": verdict.remarks,
        });
        let _ =
            std::io::Write::write_all(&mut std::io::stdout(), format!("{decision}\n").as_bytes());
        if denial.is_some() || !verdict.violations.is_empty() {
            let mut recent = self.recent.lock();
            recent.truncate(MAX_RECENT - 1);
            recent.push_front(decision);
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        // So that a first burst of denials shows as an increase.
        self.decisions.get_or_create(&vec![("result", "denied".into())]).inc_by(0);
        registry.register(
            "admission_decisions",
            "Decisions on GPU pods and workloads",
            self.decisions.clone(),
        );
        registry.register(
            "admission_findings",
            "Violations, patches and unjudged rules",
            self.findings.clone(),
        );
    }
}
