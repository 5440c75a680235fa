//! Rules about a pod's own labels and spec.

use anteroom_config::policy::Window;
use chrono::{DateTime, Datelike, Utc};

use super::{EPSILON, Outcome, given};
use crate::inventory::Kind;
use crate::inventory::pod::Labels;
use crate::policy::{RuleInput, Wait, round_gpus};

/// On an update, a label is judged only if it differs from `before`.
pub fn required_labels(
    input: &RuleInput,
    before: Option<&Labels>,
) -> impl Iterator<Item = Outcome> {
    input.policy.required_labels.iter().filter_map(move |required| {
        let (key, value) = (&required.key, input.pod.metadata.labels.get(&required.key));
        let choices = required
            .allowed
            .as_ref()
            .map_or("a value".to_owned(), |allowed| format!("one of: {}", allowed.join(", ")));
        let message = match value {
            _ if before.is_some_and(|before| before.get(key) == value) => return None,
            None => format!("the label `{key}` is missing; give it {choices}"),
            Some(value)
                if required.allowed.as_ref().is_none_or(|allowed| allowed.contains(value)) =>
            {
                return None;
            }
            Some(value) => format!("the label `{key}` is `{value}`; give it {choices}"),
        };
        Some(Outcome::Violated(message))
    })
}

/// Where the namespace and the owner's kind each have an exception, the larger holds.
pub fn gpus_per_pod(input: &RuleInput) -> Option<Outcome> {
    let by_owner = &input.policy.max_gpus_per_pod_by_owner;
    let by_owner = input.pod.owner_kind().and_then(|kind| by_owner.get(kind).copied());
    let exceptions =
        input.policy.namespace(input.namespace).max_gpus_per_pod.into_iter().chain(by_owner);
    let (asked, limit) =
        (input.gpus(), exceptions.reduce(f64::max).or(input.policy.max_gpus_per_pod)?);
    (asked > limit + EPSILON).then(|| {
        Outcome::Violated(format!(
            "it asks for {} GPUs and the limit for one pod is {limit}; ask for {limit} or fewer",
            round_gpus(asked)
        ))
    })
}

pub fn priority_class(input: &RuleInput) -> Option<Outcome> {
    let own = input.policy.namespace(input.namespace).allowed_priority_classes.as_ref();
    let allowed = own.or(input.policy.allowed_priority_classes.as_ref())?;
    let named = &input.pod.spec.priority_class_name;
    // A template has not been given the cluster's default class yet.
    let default = input.context.inventory.default_priority_class.as_ref();
    let is_template = named.is_empty() && input.pod.metadata.uid.is_empty();
    let class = default.filter(|_| is_template).unwrap_or(named);
    if allowed.contains(class) || (allowed.is_empty() && class.is_empty()) {
        return None;
    }
    given(input, if is_template { &[Kind::PriorityClass] } else { &[] }, || {
        let mut choices: Vec<_> =
            allowed.iter().map(|name| if name.is_empty() { "none" } else { name }).collect();
        choices.extend(allowed.is_empty().then_some("none"));
        let asked = match class.as_str() {
            "" => "run GPU pods with no priority class".to_owned(),
            class => format!("use the priority class `{class}`"),
        };
        let (namespace, choices) = (input.namespace, choices.join(", "));
        Some(Outcome::Violated(format!(
            "namespace `{namespace}` may not {asked}; give it one of: {choices}"
        )))
    })
}

pub fn device_classes(input: &RuleInput) -> Option<Outcome> {
    let own = input.policy.namespace(input.namespace).allowed_device_classes.as_ref();
    let allowed = own.or(input.policy.allowed_device_classes.as_ref())?;
    let class = input.request.classes.iter().find(|class| !allowed.contains(class))?;
    Some(Outcome::Violated(format!(
        "namespace `{}` may not use the device class `{class}`; claim one of: {}",
        input.namespace,
        allowed.join(", ")
    )))
}

fn is_within(window: &Window, now: DateTime<Utc>) -> bool {
    let local = now.with_timezone(&window.time_zone);
    let (time, today) = (local.time(), local.weekday());
    let starts_on = |day| window.days.as_ref().is_none_or(|days| days.contains(&day));
    match window.start < window.end {
        true => starts_on(today) && (window.start..window.end).contains(&time),
        false => {
            (starts_on(today) && time >= window.start)
                || (starts_on(today.pred()) && time < window.end)
        }
    }
}

pub fn batch_window(input: &RuleInput) -> Option<Outcome> {
    let class = &input.pod.spec.priority_class_name;
    let batch =
        input.policy.batch.as_ref().filter(|batch| batch.priority_classes.contains(class))?;
    let Window { start, end, time_zone, .. } =
        batch.blocked_windows.iter().find(|window| is_within(window, input.context.now))?;
    let [start, end] = [start, end].map(|time| time.format("%H:%M"));
    let message = format!(
        "pods of class `{class}` may not start from {start} to {end} in {time_zone}; submit it after {end}"
    );
    Some(Outcome::Full(
        message,
        Wait::until(format!("the window from {start} to {end} in {time_zone} to end")),
    ))
}
