//! The webhook's verdicts on manifests, with no cluster.

use std::collections::BTreeMap;
use std::fmt::Write;

use anteroom_config::policy::{Mode, Policy};
use anteroom_config::yaml;
use anyhow::{anyhow, ensure};
use serde_json::Value;

use super::json::{drop_nulls, ensure_path};
use super::templates::pods_of;
use super::{Gaps, PolicyContext, ReviewKind, Verdict};
use crate::inventory::{Inventory, Kind, Pod};

pub struct Review {
    pub report: String,
    pub is_denied: bool,
}

/// Adds a document's objects to `objects`, each with its file and line. Lists are unpacked.
fn unpack(object: Value, at: &str, objects: &mut Vec<(String, Value)>) -> anyhow::Result<()> {
    match object {
        Value::Array(items) => items.into_iter().try_for_each(|item| unpack(item, at, objects)),
        mut list if list["items"].is_array() => unpack(list["items"].take(), at, objects),
        // `helm install --dry-run` puts a few lines of its own before the manifests.
        header if header.get("STATUS").is_some() => Ok(()),
        object => {
            let is_kind = |kind: &str| {
                kind.starts_with(char::is_uppercase)
                    && kind.chars().all(|c| c.is_ascii_alphanumeric())
            };
            ensure!(
                object["kind"].as_str().is_some_and(is_kind),
                "{at}: `kind` is {}, not one such as Deployment",
                object["kind"]
            );
            objects.push((at.to_owned(), object));
            Ok(())
        }
    }
}

fn has_gpu_field(value: &Value, inventory: &Inventory) -> bool {
    let mut fields = value.as_object().into_iter().flatten();
    let mut items = value.as_array().into_iter().flatten();
    fields.any(|(name, field)| inventory.is_gpu_resource(name) || has_gpu_field(field, inventory))
        || items.any(|item| has_gpu_field(item, inventory))
}

/// Takes each file's name and text. Nodes, DRA objects and PriorityClasses among them stand in for a cluster's.
pub fn review(
    policies: &BTreeMap<String, Policy>,
    files: &[(String, String)],
    namespace: &str,
) -> anyhow::Result<Review> {
    let (mut objects, now) = (Vec::new(), chrono::Utc::now());
    for (name, text) in files {
        let documents = yaml::documents(text)
            .map_err(|problem| anyhow!("{name}:{}: {problem}", problem.line.unwrap_or(1)))?;
        documents.iter().try_for_each(|document| {
            unpack(document.to_json(), &format!("{name}:{}", document.line()), &mut objects)
        })?;
    }
    ensure!(!objects.is_empty(), "there is no manifest to review");
    let mut inventory = Inventory::new(Inventory::settings_of(policies));
    for (at, object) in &mut objects {
        if object["metadata"]["namespace"].as_str().is_none_or(str::is_empty) {
            *ensure_path(object, &["metadata", "namespace"]) = namespace.into();
        }
        drop_nulls(object);
        for kind in Kind::ALL {
            if kind != Kind::Pod && object["kind"] == kind.name() {
                inventory.apply(now, kind, object).map_err(|mistake| anyhow!("{at}: {mistake}"))?;
            }
        }
    }

    let gaps = Gaps::of([Kind::Pod], true);
    let context = PolicyContext { gaps, ..PolicyContext::new(policies, &inventory, now) };
    let (mut report, mut judged, mut denied) = (String::new(), 0, 0);
    for (name, policy) in policies {
        policy
            .warnings()
            .iter()
            .try_for_each(|one| writeln!(report, "warning: policy {name}: {one}"))?;
    }
    for (at, object) in &objects {
        let is_custom = object["apiVersion"].as_str().is_some_and(|group| group.contains('.'));
        let [kind, namespace, name] =
            [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]]
                .map(|field| field.as_str().unwrap_or_default());
        let pods = if kind == "Pod" {
            vec![(String::new(), object.clone())]
        } else {
            pods_of(object, namespace)
        };
        if pods.is_empty()
            && is_custom
            && kind != "GpuPolicy"
            && has_gpu_field(&object["spec"], &inventory)
        {
            writeln!(
                report,
                "{at}: {kind} {namespace}/{name}: not judged: it names GPUs, and has no pod template"
            )?;
        }
        let has_several = pods.len() > 1;
        for (path, before) in pods.into_iter().filter(|_| namespace != "kube-system") {
            let part = if has_several { format!(" ({path})") } else { String::new() };
            let (subject, mut pod) =
                (format!("{at}: {kind} {namespace}/{name}{part}"), before.clone());
            let mut verdict = match context.mutate_and_validate(&mut pod, ReviewKind::Create) {
                Ok(verdict) => verdict,
                // Other projects' kinds may hold something that only looks like a pod.
                Err(mistake) if is_custom => {
                    writeln!(report, "{subject}: not judged: {mistake}")?;
                    continue;
                }
                Err(mistake) => return Err(anyhow!("{at}: {kind} {name}: {mistake}")),
            };
            verdict
                .warnings
                .extend(Pod::read(&pod).ok().and_then(|pod| context.rollout_warning(object, &pod)));
            let is_denied = verdict.denials().next().is_some();
            (judged, denied) = (judged + 1, denied + usize::from(is_denied));
            writeln!(report, "{subject}: {}", if is_denied { "DENIED" } else { "allowed" })?;
            describe(&mut report, verdict, &json_patch::diff(&before, &pod))?;
        }
    }
    write!(report, "{judged} judged, {denied} denied")?;
    Ok(Review { report, is_denied: denied > 0 })
}

fn describe(report: &mut String, verdict: Verdict, patch: &json_patch::Patch) -> std::fmt::Result {
    let lists = [
        ("violates", &verdict.violations),
        ("mutation", &verdict.changes),
        ("not judged:", &verdict.unjudged),
    ];
    for (label, findings) in lists {
        for finding in findings {
            let mode = match finding.mode {
                Mode::Enforce => String::new(),
                mode => format!(" ({mode:?} only)"),
            };
            writeln!(report, "  {label} {}{mode}: {}", finding.rule, finding.message)?;
        }
    }
    verdict.warnings.iter().try_for_each(|warning| writeln!(report, "  warning: {warning}"))?;
    if !patch.is_empty() {
        writeln!(report, "  patch: {patch}")?;
    }
    let mut estimate = verdict.model.zip(verdict.estimate).into_iter();
    estimate.try_for_each(|(model, estimate)| writeln!(report, "  VRAM of {model}: {estimate}"))
}
