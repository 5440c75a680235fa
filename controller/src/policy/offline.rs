//! The webhook's verdicts on manifests, with no cluster.

use std::collections::BTreeMap;
use std::fmt::Write;

use anteroom_config::policy::{Mode, Policy};
use anteroom_config::yaml;
use anyhow::{anyhow, ensure};
use serde_json::Value;

use super::json::{ensure_path, pod_of};
use super::{PolicyContext, ReviewKind};
use crate::inventory::{Inventory, Kind};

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

/// Takes each file's name and text. Nodes, claims and templates among them stand in for a cluster's.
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
        for (kind, name) in Kind::ALL {
            if kind != Kind::Pod && object["kind"] == name {
                inventory.apply(now, kind, object).map_err(|mistake| anyhow!("{at}: {mistake}"))?;
            }
        }
    }

    let context = PolicyContext { is_live: false, ..PolicyContext::new(policies, &inventory, now) };
    let (mut report, mut judged, mut denied) = (String::new(), 0, 0);
    for (at, object) in &objects {
        let [kind, namespace, name] =
            [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]]
                .map(|field| field.as_str().unwrap_or_default());
        let pod = if kind == "Pod" { Some(object.clone()) } else { pod_of(object, namespace) };
        let Some(mut pod) = pod.filter(|_| namespace != "kube-system") else { continue };
        let before = pod.clone();
        let verdict = context
            .mutate_and_validate(&mut pod, ReviewKind::Create)
            .map_err(|mistake| anyhow!("{at}: {kind} {name}: {mistake}"))?;
        let is_denied = verdict.denials().next().is_some();
        (judged, denied) = (judged + 1, denied + usize::from(is_denied));
        let result = if is_denied { "DENIED" } else { "allowed" };
        writeln!(report, "{at}: {kind} {namespace}/{name}: {result}")?;
        for (label, findings) in [
            ("violates", &verdict.violations),
            ("mutation", &verdict.changes),
            ("not judged:", &verdict.unjudged),
        ] {
            for finding in findings {
                let mode = match finding.mode {
                    Mode::Enforce => String::new(),
                    mode => format!(" ({mode:?} only)"),
                };
                writeln!(report, "  {label} {}{mode}: {}", finding.rule, finding.message)?;
            }
        }
        if pod != before {
            writeln!(report, "  patch: {}", json_patch::diff(&before, &pod))?;
        }
        if let Some((model, estimate)) = verdict.model.zip(verdict.estimate) {
            writeln!(report, "  VRAM of {model}: {estimate}")?;
        }
    }
    write!(report, "{judged} judged, {denied} denied")?;
    Ok(Review { report, is_denied: denied > 0 })
}
