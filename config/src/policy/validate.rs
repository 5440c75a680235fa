//! The mistakes in a policy that its types cannot rule out.

use super::{GpuPolicy, Policy, RULES};
use crate::resource::Validated;
use crate::{ByteSize, Problem};

/// A smaller size is taken for one with the wrong unit, or none.
const LEAST_MEMORY_LIMIT: ByteSize = ByteSize::mebibytes(256);
const LEAST_HEADROOM: ByteSize = ByteSize::mebibytes(64);
const OWNER_KINDS: [&str; 5] = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"];

impl Policy {
    /// The settings that are valid, and almost certainly not what was meant.
    pub fn warnings(&self) -> Vec<Problem> {
        let mut warnings = Vec::new();
        let mut warn = |field: String, message: String| {
            warnings.push(Problem::new(format!("spec.{field}"), message))
        };
        let limit = self.mutations.default_memory_limit;
        let mut sizes =
            vec![("mutations.defaultMemoryLimit".to_owned(), limit, LEAST_MEMORY_LIMIT)];
        sizes.extend(self.models.iter().map(|(name, model)| {
            (format!("models.{name}.minHeadroom"), model.min_headroom, LEAST_HEADROOM)
        }));
        sizes.extend(self.namespaces.iter().map(|(name, own)| {
            (format!("namespaces.{name}.reservedHeadroom"), own.reserved_headroom, LEAST_HEADROOM)
        }));
        for (field, size, least) in sizes {
            if let Some(ByteSize(bytes)) = size.filter(|size| (1..least.0).contains(&size.0)) {
                warn(field, format!("is only {bytes} bytes; write gibibytes as in `32Gi`"));
            }
        }
        let listed = self.namespaces.keys().map(|name| (format!("namespaces.{name}"), name));
        let exempt =
            self.exempt_namespaces.iter().map(|name| ("exemptNamespaces".to_owned(), name));
        for (field, name) in listed.chain(exempt) {
            if !name.chars().all(|letter| matches!(letter, 'a'..='z' | '0'..='9' | '-')) {
                warn(
                    field,
                    format!("no namespace can be called `{name}`; list each by its exact name"),
                );
            }
        }
        for kind in self.max_gpus_per_pod_by_owner.keys() {
            let is_meant = |known: &&str| known.eq_ignore_ascii_case(kind.trim_end_matches('s'));
            let meant = match OWNER_KINDS.into_iter().find(is_meant) {
                _ if kind == "CronJob" => "Job",
                Some(known) if known != kind => known,
                None if !kind.starts_with(char::is_uppercase) => "Job",
                _ => continue,
            };
            let message = format!("no pod has an owner of this kind; write one such as `{meant}`");
            warn(format!("maxGpusPerPodByOwner.{kind}"), message);
        }
        warnings
    }
}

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
