//! The CPU and memory that all pods ask of each node. A pod is sent to one particular node only if
//! it fits there in these too.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Pod, Quantity};

/// Keeps a node's sum from overflowing.
const MAX_AMOUNT: f64 = 1e14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    millicores: i64,
    bytes: i64,
}

impl Load {
    fn new(amount: impl Fn(&str) -> f64) -> Self {
        let [millicores, bytes] =
            [amount("cpu") * 1e3, amount("memory")].map(|one| one.min(MAX_AMOUNT).round() as i64);
        Self { millicores, bytes }
    }

    pub fn of(pod: &Pod) -> Self {
        Self::new(|name| pod.effective_request(name))
    }

    /// From a Node's `status.allocatable`. What it does not state is taken to be ample.
    pub fn offered(amounts: &Value) -> Self {
        Self::new(|name| Quantity::of(&amounts[name]).unwrap_or(MAX_AMOUNT))
    }

    /// In cores or bytes; `None` for any other resource.
    pub fn amount(self, resource: &str) -> Option<f64> {
        match resource {
            "cpu" => Some(self.millicores as f64 / 1e3),
            "memory" => Some(self.bytes as f64),
            _ => None,
        }
    }

    fn add(&mut self, other: Self, sign: i64) {
        self.millicores = self.millicores.saturating_add(sign * other.millicores);
        self.bytes = self.bytes.saturating_add(sign * other.bytes);
    }

    /// Whether all of `loads` together fit within this.
    pub fn holds(mut self, loads: impl Iterator<Item = Self>) -> bool {
        loads.for_each(|load| self.add(load, -1));
        self.millicores >= 0 && self.bytes >= 0
    }
}

#[derive(Default)]
pub struct Loads {
    /// By pod UID, with the pod's node.
    pub(super) by_pod: HashMap<String, (String, Load)>,
    by_node: HashMap<String, Load>,
}

impl Loads {
    pub(super) fn apply(&mut self, pod: &Pod) {
        self.remove(&pod.metadata.uid);
        if let Some(node) = pod.expected_node().filter(|_| !pod.has_ended() && !pod.is_gated()) {
            let load = Load::of(pod);
            self.by_node.entry(node.clone()).or_default().add(load, 1);
            self.by_pod.insert(pod.metadata.uid.clone(), (node, load));
        }
    }

    pub(super) fn remove(&mut self, uid: &str) {
        let Some((node, load)) = self.by_pod.remove(uid) else { return };
        let total = self.by_node.entry(node.clone()).or_default();
        total.add(load, -1);
        if *total == Load::default() {
            self.by_node.remove(&node);
        }
    }

    pub fn of(&self, uid: &str) -> Load {
        self.by_pod.get(uid).map(|(_, load)| *load).unwrap_or_default()
    }

    pub fn on(&self, node: &str) -> Load {
        self.by_node.get(node).copied().unwrap_or_default()
    }
}
