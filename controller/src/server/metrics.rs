//! The body of `/metrics`. Labels name nodes, namespaces and autoscalers that exist now.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use chrono::Utc;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::Value;

use crate::inventory::EngineArgs;
use crate::kube::condition::stored;
use crate::kube::{Cache, Cluster};
use crate::policy::isolation;
use crate::policy::vram::VramEstimate;
use crate::webhook::{DecisionLog, MetricLabels};

struct Metrics(Registry);

fn by(label: &'static str, name: &str, value: f64) -> (MetricLabels, f64) {
    (vec![(label, name.to_owned())], value)
}

impl Metrics {
    fn gauge(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (MetricLabels, f64)>,
    ) {
        let family = Family::<MetricLabels, Gauge<f64, AtomicU64>>::default();
        series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        self.0.register(name, help, family);
    }

    fn inventory(&mut self, cache: &Cache) {
        let inventory = &cache.inventory;
        self.gauge("gpus", "Physical GPUs on schedulable nodes", [(vec![], inventory.gpus())]);
        let held = inventory.usage.namespaces().map(|(name, gpus)| by("namespace", name, gpus));
        self.gauge("gpus_held", "Physical GPUs held or awaited by pods", held);

        let headrooms = inventory.nodes.iter().filter_map(|(name, node)| {
            let each = node.allocatable.keys().filter_map(|resource| node.headroom(resource));
            Some(by("node", name, each.reduce(f64::max)?))
        });
        let headrooms: Vec<_> = headrooms.collect();
        let most = headrooms.iter().map(|node| node.1).fold(0.0, f64::max);
        let help = "The most GPU memory that one more pod could have";
        self.gauge("node_headroom_bytes", help, headrooms);
        let models = cache.policies.values().flat_map(|policy| &policy.models);
        let needs = models.filter_map(|(name, model)| {
            let estimate = VramEstimate::new(model.shape()?, &EngineArgs::default(), 1).ok()?;
            Some(by("model", name, estimate.likely?))
        });
        let largest = needs.filter(|model| model.1 <= most).max_by(|a, b| a.1.total_cmp(&b.1));
        let help = "The largest catalogued model that fits one free device";
        self.gauge("largest_fitting_model_bytes", help, largest);

        let oom_kills = Family::<MetricLabels, Counter>::default();
        // Each series starts at 0, so that `increase()` counts its first event.
        let at_zero = inventory.usage.namespaces().map(|(name, _)| (name, 0));
        for (name, kills) in
            at_zero.chain(inventory.oom_kills.iter().map(|(name, kills)| (name.as_str(), *kills)))
        {
            oom_kills.get_or_create(&vec![("namespace", name.to_owned())]).inc_by(kills);
        }
        self.0.register("gpu_pod_oom_kills", "Containers of GPU pods killed for memory", oom_kills);
    }

    fn policies(&mut self, cache: &Cache) {
        let (inventory, now) = (&cache.inventory, Utc::now());
        let spend = cache.spend.this_month(now);
        self.gauge(
            "month_spend",
            "This month's spend",
            spend.iter().map(|(name, spent)| by("namespace", name, *spent)),
        );
        let mut budgets = BTreeMap::<&str, f64>::new();
        for (name, own) in cache.policies.values().flat_map(|policy| &policy.namespaces) {
            if let Some(budget) = own.monthly_budget {
                budgets
                    .entry(name)
                    .and_modify(|lowest| *lowest = lowest.min(budget))
                    .or_insert(budget);
            }
        }
        self.gauge(
            "month_budget",
            "The lowest monthly budget",
            budgets.into_iter().map(|(name, one)| by("namespace", name, one)),
        );

        let mut held: BTreeMap<&str, (f64, f64)> =
            inventory.usage.namespaces().map(|(name, _)| (name, (0.0, 0.0))).collect();
        for one in inventory.held.values().filter(|one| one.pod.foreign_gate().is_none()) {
            let (pods, wait) = held.entry(&one.pod.metadata.namespace).or_default();
            (*pods, *wait) = (*pods + 1.0, wait.max((now - one.created).as_seconds_f64()));
        }
        self.gauge(
            "held_pods",
            "Pods that wait for room",
            held.iter().map(|(name, all)| by("namespace", name, all.0)),
        );
        let waits = held.iter().map(|(name, all)| by("namespace", name, all.1));
        self.gauge("held_pod_age_seconds", "The age of the oldest pod that waits for room", waits);

        let isolating = cache.policies.values().find(|policy| policy.tenant_isolation);
        let breached = inventory
            .nodes
            .values()
            .filter(|node| isolating.is_some_and(|one| isolation::is_breached(one, node)));
        self.gauge(
            "tenant_breaches",
            "Nodes whose pods are not their only tenant's",
            [(vec![], breached.count() as f64)],
        );
        self.gauge(
            "watch_failing",
            "1 for each kind that cannot be read",
            cache.failing().map(|name| by("kind", name, 1.0)),
        );
    }

    fn autoscalers(&mut self, cache: &Cache) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let all = cache.autoscalers.values().map(|object| {
            let [namespace, name] = ["namespace", "name"].map(|at| text(&object["metadata"][at]));
            (vec![("namespace", namespace), ("autoscaler", name)], &object["status"])
        });
        let counts = [
            ("autoscaler_recommended_replicas", "What it has set, or would", "recommendedReplicas"),
            ("autoscaler_ready_replicas", "The target's ready pods", "readyReplicas"),
        ];
        for (name, help, field) in counts {
            let series = all.clone().filter_map(|(id, status)| Some((id, status[field].as_f64()?)));
            self.gauge(name, help, series);
        }
        let conditions = [
            ("autoscaler_active", "1 while it has signals and a target", "Active"),
            ("autoscaler_limited", "1 while it needs more replicas than it may have", "Limited"),
        ];
        for (name, help, kind) in conditions {
            let series = all.clone().filter_map(|(mut labels, status)| {
                let condition = stored(status, kind);
                labels.push(("reason", condition["reason"].as_str()?.to_owned()));
                Some((labels, u8::from(condition["status"] == "True").into()))
            });
            self.gauge(name, help, series);
        }
    }
}

pub fn render(cluster: &Cluster, log: &DecisionLog) -> Result<String, std::fmt::Error> {
    let mut metrics = Metrics(Registry::with_prefix("anteroom"));
    log.register(&mut metrics.0);
    let stale = [(vec![], u8::from(cluster.is_stale()).into())];
    metrics.gauge(
        "inventory_stale",
        "1 while the API server is out of reach or a watch fails",
        stale,
    );
    let cache = cluster.cache.read();
    metrics.inventory(&cache);
    metrics.policies(&cache);
    metrics.autoscalers(&cache);
    drop(cache);
    let mut text = String::new();
    encode(&mut text, &metrics.0).map(|()| text)
}
