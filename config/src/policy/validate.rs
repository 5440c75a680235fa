//! The mistakes in a policy that its types cannot rule out.

use super::{Policy, RULES};
use crate::Problem;
use crate::resource::Spec;

impl Spec for Policy {
    const KIND: &'static str = "GpuPolicy";
    const PLURAL: &'static str = "gpupolicies";

    fn absent() -> Option<Self> {
        Some(Self::default())
    }

    fn check(&mut self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut require = |holds: bool, field: &str, message: &str| {
            problems.extend((!holds).then(|| Problem::new(format!("spec.{field}"), message)))
        };
        for (name, model) in &mut self.models {
            match model.work_out_shape() {
                Ok(shape) => model.shape = shape,
                Err(message) => require(false, &format!("models.{name}"), &message),
            }
        }
        for rule in self.rule_modes.keys() {
            require(
                RULES.contains(&rule.as_str()),
                &format!("ruleModes.{rule}"),
                &format!("is none of {}", RULES.join(", ")),
            );
        }
        let mut amounts = vec![
            ("maxGpusPerPod".to_owned(), self.max_gpus_per_pod),
            ("clusterGpuCap".to_owned(), self.cluster_gpu_cap),
            (
                "batch.minFreeGpus".to_owned(),
                self.batch.as_ref().and_then(|batch| batch.min_free_gpus),
            ),
            ("budget.pricePerGpuHour".to_owned(), self.budget.price_per_gpu_hour),
        ];
        let maps = [
            ("maxGpusPerPodByOwner", &self.max_gpus_per_pod_by_owner),
            ("budget.prices", &self.budget.prices),
            ("inventory.resources", &self.inventory.resources),
        ];
        amounts.extend(maps.iter().flat_map(|(field, map)| {
            map.iter().map(move |(name, amount)| (format!("{field}.{name}"), Some(*amount)))
        }));
        for (name, own) in &self.namespaces {
            let fields = [
                ("gpuQuota", own.gpu_quota),
                ("maxGpusPerPod", own.max_gpus_per_pod),
                ("monthlyBudget", own.monthly_budget),
            ];
            amounts.extend(
                fields.map(|(field, amount)| (format!("namespaces.{name}.{field}"), amount)),
            );
            let is_priced =
                own.monthly_budget.is_none() || self.budget.price_per_gpu_hour.is_some();
            require(
                is_priced,
                &format!("namespaces.{name}.monthlyBudget"),
                "needs `budget.pricePerGpuHour`",
            );
        }
        for (field, amount) in amounts {
            require(amount.is_none_or(|amount| amount >= 0.0), &field, "must not be negative");
        }
        for (field, part) in [
            ("sharedMemoryThreshold", self.shared_memory_threshold),
            ("scarcityThreshold", self.scarcity_threshold),
        ] {
            require(
                part.is_none_or(|part| (0.0..=1.0).contains(&part)),
                field,
                "must be a fraction such as 0.85",
            );
        }
        require(
            self.mutations.mig_right_sizing_percent.is_none_or(|percent| percent <= 100),
            "mutations.migRightSizingPercent",
            "must be 0 to 100",
        );
        let needs_models = self.vram_fit
            || self.scarcity_threshold.is_some()
            || self.mutations.mig_right_sizing_percent.is_some();
        require(
            !needs_models || !self.models.is_empty(),
            "models",
            "is empty, but a rule that sizes models is on",
        );
        problems
    }
}
