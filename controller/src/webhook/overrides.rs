//! Records who sets or removes the budget's override on a workload or a gated bare pod.

use chrono::Utc;
use serde_json::Value;

use super::Review;
use crate::inventory::Pod;
use crate::inventory::pod::workload::workload_key;
use crate::kube::{Cluster, spend};
use crate::policy::spend::{OVERRIDE, Override, override_key};
use crate::policy::templates::pods_of;

/// Kubernetes itself creates the pods of these kinds, so a pod's creator says nothing of its author.
const BUILT_IN: [&str; 4] = ["Deployment", "StatefulSet", "DaemonSet", "Job"];

/// The annotation counts on an object or on a pod template of it.
fn reason(object: &Value) -> Option<String> {
    let on = |part: &Value| part["metadata"]["annotations"][OVERRIDE].as_str().map(str::to_owned);
    on(object).or_else(|| pods_of(object, "").iter().find_map(|(_, pod)| on(pod)))
}

/// The workload, or the gated bare pod, that the reviewed object speaks for.
fn workload(review: &Review, is_member: bool) -> Option<String> {
    let object = &review.object;
    if object["kind"] == "Pod" {
        let pod = Pod::read(object).ok()?;
        let speaks = match pod.controller().and(pod.owner_kind()) {
            None => pod.is_gated(),
            // An operator that copies the annotation to its pods must not undo it for their workload.
            Some(kind) => {
                is_member
                    && review.is_pod_creation()
                    && !BUILT_IN.contains(&kind)
                    && reason(object).is_some()
            }
        };
        return speaks.then(|| override_key(&pod));
    }
    // A CronJob's override covers its Jobs, which copy the annotation.
    let is_from_cron_job = object["metadata"]["ownerReferences"][0]["kind"] == "CronJob";
    let kind = object["kind"].as_str().filter(|_| !is_from_cron_job)?;
    Some(workload_key(&review.namespace, kind, object["metadata"]["name"].as_str()?))
}

/// Call it for a request that is allowed. Returns a warning if an override will not be honoured.
pub async fn record(cluster: &Cluster, review: &Review) -> Option<String> {
    let (new, old, now) = (reason(&review.object), review.old_object(), Utc::now());
    let (groups, is_budgeted) = cluster.with_context(|context| {
        let listed = context.policies.values().flat_map(|policy| &policy.budget.override_groups);
        let groups: Vec<String> =
            listed.filter(|group| review.groups().contains(group)).cloned().collect();
        let mut budgets = context
            .policies
            .values()
            .map(|policy| policy.namespace(&review.namespace).monthly_budget);
        (groups, budgets.any(|budget| budget.is_some()))
    });
    if !is_budgeted || !review.is_in_scope(cluster) {
        return None;
    }
    let key = workload(review, !groups.is_empty())?;
    let is_recorded =
        cluster.with_context(|context| context.spend.override_of(&key, now).is_some());
    // A new workload does not inherit the override of a deleted one of its name.
    if new == reason(old) && !(old.is_null() && is_recorded) {
        return None;
    }
    let granted = new
        .as_deref()
        .filter(|_| !groups.is_empty())
        .map(|reason| Override::new(reason, groups, now));
    let is_refused = new.is_some() && granted.is_none();
    if !review.request.dry_run
        && let Err(error) = spend::set_override(cluster, &key, granted).await
    {
        return Some(format!(
            "the change of `{OVERRIDE}` was not recorded: {error:#}; set it again"
        ));
    }
    is_refused.then(|| {
        format!("`{OVERRIDE}` is not honoured, since you are in none of `budget.overrideGroups`")
    })
}
