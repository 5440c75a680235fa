//! The record of the webhook's decisions: a log, counters, and what was lately denied or not judged.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::LazyLock;

use anteroom_admin::{Output, STDERR};
use anteroom_config::policy::Mode;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use super::Review;
use crate::inventory::Pod;
use crate::policy::{Finding, Verdict, round_gpus};

const MAX_RECENT: usize = 200;

static STDOUT: LazyLock<Output> = LazyLock::new(|| Output::start("decisions", io::stdout()));

pub type MetricLabels = Vec<(&'static str, String)>;

/// Label values are names of rules, modes and catalogued models.
#[derive(Default)]
pub struct DecisionLog {
    decisions: Family<MetricLabels, Counter>,
    findings: Family<MetricLabels, Counter>,
    /// Includes what Audit and Warn let through.
    pub denials: Recent,
    pub unjudged: Recent,
}

/// The last decision of each group that repeats one, newest first, with its group's key.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<(String, Value)>>);

impl Recent {
    fn add(&self, key: String, mut decision: Value) {
        let mut all = self.0.lock();
        let earlier = all.iter().position(|(other, _)| *other == key).and_then(|at| all.remove(at));
        let (count, first) = match &earlier {
            Some((_, one)) => (one["count"].as_u64().unwrap_or(0), one["firstTime"].clone()),
            None => (0, decision["time"].clone()),
        };
        (decision["count"], decision["firstTime"]) = ((count + 1).into(), first);
        all.truncate(MAX_RECENT - 1);
        all.push_front((key, decision));
    }

    pub fn list(&self) -> Value {
        self.0.lock().iter().map(|(_, decision)| decision.clone()).collect()
    }
}

impl DecisionLog {
    pub(super) fn record(&self, review: &Review, verdict: &Verdict, is_denied: bool) {
        let lists = [
            ("violation", &verdict.violations),
            ("wait", &verdict.waits),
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
            _ if !verdict.waits.is_empty() => "held",
            Some(Mode::Enforce) => "patched",
            Some(_) => "unpatched",
            None => "allowed",
        };
        self.decisions.get_or_create(&vec![("result", result.into())]).inc();
        let Review { request, namespace, object } = review;
        let meta = &object["metadata"];
        let name = meta.get("name").unwrap_or(&meta["generateName"]);
        let owner = Pod::read(&json!({"metadata": meta})).ok().filter(|_| object["kind"] == "Pod");
        let workload = match &owner {
            Some(pod) => {
                format!("{} {namespace}/{}", pod.owner_kind().unwrap_or("Pod"), pod.workload())
            }
            None => [&object["kind"], name]
                .map(|text| text.as_str().unwrap_or_default())
                .join(&format!(" {namespace}/")),
        };
        let decision = json!({
            "time": chrono::Utc::now(), "result": result, "user": request.user_info.username.as_deref().unwrap_or_default(), "operation": request.operation,
            "kind": object["kind"], "namespace": namespace, "name": name, "workload": workload,
            "dryRun": request.dry_run, "gpus": round_gpus(verdict.gpus), "model": verdict.model,
            "violations": verdict.violations, "waits": verdict.waits, "patches": verdict.changes, "unjudged": verdict.unjudged, "remarks": verdict.notes,
        });
        let _ = STDOUT.writer().write_all(format!("{decision}\n").as_bytes());
        let group = |findings: &[Finding]| {
            let rules: Vec<_> = findings.iter().map(|one| one.rule).collect();
            format!("{workload} {result} {} {rules:?}", request.dry_run)
        };
        if !verdict.unjudged.is_empty() {
            self.unjudged.add(group(&verdict.unjudged), decision.clone());
        }
        if is_denied || !verdict.violations.is_empty() {
            self.denials.add(group(&verdict.violations), decision);
        }
    }

    /// Writes out the lines that are still buffered.
    pub fn close(&self) {
        STDOUT.close();
    }

    pub fn register(&self, registry: &mut Registry) {
        // Start the series at 0, so that Prometheus sees the first denials as an increase.
        self.decisions.get_or_create(&vec![("result", "denied".into())]).inc_by(0);
        let help = "Decisions on GPU pods and workloads";
        registry.register("admission_decisions", help, self.decisions.clone());
        let help = "Violations, waits, patches and unjudged rules";
        registry.register("admission_findings", help, self.findings.clone());
        let dropped = ConstCounter::new(STDOUT.dropped_lines() + STDERR.dropped_lines());
        registry.register("log_dropped_lines", "Lines that the output did not take", dropped);
    }
}
