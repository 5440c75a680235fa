//! The log of decisions, the recent denials, and the metrics.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

use anteroom_config::policy::Mode;
use parking_lot::Mutex;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};

use crate::judge::Verdict;
use crate::state::View;
use crate::vram::{Estimate, Serving};
use crate::webhook::Request;

const MAX_RECENT: usize = 200;

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

/// Label values are names of rules, modes and catalogued models, and of nodes and namespaces
/// that hold GPUs now.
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

    pub fn render(&self, view: &View, is_stale: bool) -> Result<String, std::fmt::Error> {
        let mut registry = Registry::with_prefix("anteroom");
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
        let oom_kills = Family::<Labels, Counter>::default();
        view.inventory.oom_kills.iter().for_each(|(name, kills)| {
            _ = oom_kills.get_or_create(&vec![("namespace", name.clone())]).inc_by(*kills)
        });
        registry.register(
            "gpu_pod_oom_kills",
            "Containers of GPU pods killed for memory",
            oom_kills,
        );
        let mut gauges =
            |name: &str, help: &str, series: &mut dyn Iterator<Item = (Labels, f64)>| {
                let family = Gauges::default();
                series.for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
                registry.register(name, help, family);
            };
        let inventory = &view.inventory;
        let by =
            |label: &'static str, name: &str, value: f64| (vec![(label, name.to_owned())], value);
        let headrooms = inventory.nodes.iter().filter_map(|(name, node)| {
            Some((
                name,
                node.offers
                    .keys()
                    .filter_map(|resource| node.headroom(resource))
                    .reduce(f64::max)?,
            ))
        });
        let headrooms: Vec<_> = headrooms.collect();
        let most = headrooms.iter().map(|node| node.1).fold(0.0, f64::max);
        let shapes = view
            .policies
            .values()
            .flat_map(|policy| &policy.models)
            .filter_map(|(name, model)| Some((name, model.shape()?)));
        let needs = shapes.map(|(name, shape)| {
            (name, Estimate::new(shape, &Serving::default(), 1).least_device())
        });
        let largest = needs.filter(|model| model.1 <= most).max_by(|a, b| a.1.total_cmp(&b.1));
        gauges(
            "inventory_stale",
            "1 while the API server is out of reach",
            &mut [(vec![], u8::from(is_stale).into())].into_iter(),
        );
        gauges(
            "gpus",
            "Physical GPUs on schedulable nodes",
            &mut [(vec![], inventory.gpus())].into_iter(),
        );
        gauges(
            "gpus_held",
            "Physical GPUs held or awaited by pods",
            &mut inventory.tally.namespaces().map(|(name, gpus)| by("namespace", name, gpus)),
        );
        gauges(
            "node_headroom_bytes",
            "The most GPU memory that one more pod could have",
            &mut headrooms.iter().map(|(name, bytes)| by("node", name, *bytes)),
        );
        gauges(
            "largest_fitting_model_bytes",
            "The largest catalogued model that fits one free device",
            &mut largest.into_iter().map(|(name, bytes)| by("model", name, bytes)),
        );
        gauges(
            "month_spend",
            "This month's spend",
            &mut view.spend.iter().map(|(name, spent)| by("namespace", name, *spent)),
        );
        let mut page = String::new();
        encode(&mut page, &registry).map(|()| page)
    }
}
