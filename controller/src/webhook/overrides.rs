//! Records who sets or removes the budget's override on a workload.

use chrono::Utc;
use serde_json::Value;

use super::Review;
use crate::inventory::Pod;
use crate::inventory::pod::workload::workload_key;
use crate::kube::{Cluster, spend};
use crate::policy::spend::{OVERRIDE, Override};

/// The annotation counts on a workload of these kinds, or on its template. The pods of any other
/// kind count as annotated by whoever creates them.
const KINDS: [&str; 5] = ["Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"];

fn reason(object: &Value) -> Option<&str> {
    let places = ["", "/spec/template", "/spec/jobTemplate/spec/template"].into_iter();
    places
        .filter_map(|at| object.pointer(at))
        .find_map(|part| part["metadata"]["annotations"][OVERRIDE].as_str())
}

/// The workload that the reviewed object speaks for.
fn workload(review: &Review) -> Option<String> {
    let object = &review.object;
    if review.is_pod_creation() {
        let pod = reason(object).and(Pod::read(object).ok())?;
        return pod
            .membership()
            .filter(|_| pod.owner_kind().is_some_and(|kind| !KINDS.contains(&kind)))
            .map(|own| own.key);
    }
    // A CronJob's override covers its Jobs, which copy the annotation.
    let is_from_cron_job = object["metadata"]["ownerReferences"][0]["kind"] == "CronJob";
    let kind = object["kind"].as_str().filter(|kind| KINDS.contains(kind) && !is_from_cron_job)?;
    Some(workload_key(&review.namespace, kind, object["metadata"]["name"].as_str()?))
}

/// Call it for a request that is allowed. Returns a warning if an override will not be honoured.
pub async fn record(cluster: &Cluster, review: &Review) -> Option<String> {
    let (new, old, now) = (reason(&review.object), review.old_object(), Utc::now());
    let key = workload(review).filter(|_| review.is_in_scope(cluster))?;
    let (groups, is_budgeted, is_recorded) = cluster.with_context(|context| {
        let listed = context.policies.values().flat_map(|policy| &policy.budget.override_groups);
        let groups: Vec<String> =
            listed.filter(|group| review.groups().contains(group)).cloned().collect();
        let mut budgets = context
            .policies
            .values()
            .map(|policy| policy.namespace(&review.namespace).monthly_budget);
        (
            groups,
            budgets.any(|budget| budget.is_some()),
            context.spend.override_of(&key, now).is_some(),
        )
    });
    // A new workload does not inherit the override of a deleted one of its name.
    if !is_budgeted || (new == reason(old) && !(old.is_null() && is_recorded)) {
        return None;
    }
    let granted =
        new.filter(|_| !groups.is_empty()).map(|reason| Override::new(reason, groups, now));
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
