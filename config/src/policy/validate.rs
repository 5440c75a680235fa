//! The mistakes in a policy that its types cannot rule out.

use super::{GpuPolicy, Policy, RULES};
use crate::Problem;
use crate::resource::Validated;

impl Validated for GpuPolicy {
    fn default_spec() -> Option<Policy> {
        Some(Policy::default())
    }

    fn check(spec: &mut Policy) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut require = |holds: bool, field: &str, message: &str| {
            problems.extend((!holds).then(|| Problem::new(format!("spec.{field}"), message)))
        };
        for (name, model) in &mut spec.models {
            match model.resolve_shape() {
                Ok(shape) => model.shape = shape,
                Err(message) => require(false, &format!("models.{name}"), &message),
            }
        }
        for rule in spec.rule_modes.keys() {
            let message = format!("is none of {}", RULES.join(", "));
            require(RULES.contains(&rule.as_str()), &format!("ruleModes.{rule}"), &message);
        }
        let min_free_gpus = spec.batch.as_ref().and_then(|batch| batch.min_free_gpus);
        let mut amounts = vec![
            ("maxGpusPerPod".to_owned(), spec.max_gpus_per_pod),
            ("clusterGpuCap".to_owned(), spec.cluster_gpu_cap),
            ("batch.minFreeGpus".to_owned(), min_free_gpus),
            ("budget.pricePerGpuHour".to_owned(), spec.budget.price_per_gpu_hour),
        ];
        let maps = [
            ("maxGpusPerPodByOwner", &spec.max_gpus_per_pod_by_owner),
            ("budget.prices", &spec.budget.prices),
            ("inventory.resources", &spec.inventory.resources),
        ];
        amounts.extend(maps.iter().flat_map(|(field, map)| {
            map.iter().map(move |(name, amount)| (format!("{field}.{name}"), Some(*amount)))
        }));
        for (name, own) in &spec.namespaces {
            let fields = [
                ("gpuQuota", own.gpu_quota),
                ("rolloutGpus", own.rollout_gpus),
                ("maxGpusPerPod", own.max_gpus_per_pod),
                ("monthlyBudget", own.monthly_budget),
            ];
            let path = |field| format!("namespaces.{name}.{field}");
            amounts.extend(fields.map(|(field, amount)| (path(field), amount)));
            let is_priced =
                own.monthly_budget.is_none() || spec.budget.price_per_gpu_hour.is_some();
            require(is_priced, &path("monthlyBudget"), "needs `budget.pricePerGpuHour`");
        }
        for (field, amount) in amounts {
            require(amount.is_none_or(|amount| amount >= 0.0), &field, "must not be negative");
        }
        for (field, part) in [
            ("sharedMemoryThreshold", spec.shared_memory_threshold),
            ("scarcityThreshold", spec.scarcity_threshold),
        ] {
            let is_valid = part.is_none_or(|part| (0.0..=1.0).contains(&part));
            require(is_valid, field, "must be a fraction such as 0.85");
        }
        let percent = spec.mutations.mig_right_sizing_percent;
        require(percent <= Some(100), "mutations.migRightSizingPercent", "must be 0 to 100");
        if spec.vram_fit || spec.scarcity_threshold.is_some() || percent.is_some() {
            require(
                !spec.models.is_empty(),
                "models",
                "is empty, but a rule that sizes models is on",
            );
        }
        problems
    }
}
