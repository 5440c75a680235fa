//! The webhook's verdicts on manifests, with no cluster.

use std::collections::BTreeMap;
use std::fmt::Write;

use anteroom_config::policy::{GpuPolicy, Mode};
use anteroom_config::yaml;
use anyhow::{anyhow, ensure};
use serde_json::Value;

use crate::inventory::{Inventory, Kind};
use crate::judge::{Occasion, World, pod_of};
use crate::mutate::place;

pub struct Review {
    pub report: String,
    pub is_denied: bool,
}

/// The objects in a document, which may be a list of them.
fn unpack(object: Value, place: &str, objects: &mut Vec<(String, Value)>) -> anyhow::Result<()> {
    match object {
        Value::Array(items) => items.into_iter().try_for_each(|item| unpack(item, place, objects)),
        mut list if list["items"].is_array() => unpack(list["items"].take(), place, objects),
        // `helm install --dry-run` puts a few lines of its own before the manifests.
        header if header.get("STATUS").is_some() => Ok(()),
        object => {
            let is_kind = |kind: &str| {
                kind.starts_with(char::is_uppercase)
                    && kind.chars().all(|c| c.is_ascii_alphanumeric())
            };
            ensure!(
                object["kind"].as_str().is_some_and(is_kind),
                "{place}: `kind` is {}, not one such as Deployment",
                object["kind"]
            );
            objects.push((place.to_owned(), object));
            Ok(())
        }
    }
}

/// Takes each file's name and text. Nodes, claims and templates among them stand in for a cluster's.
pub fn review(
    policies: Vec<GpuPolicy>,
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
    let policies: BTreeMap<_, _> =
        policies.into_iter().map(|policy| (policy.metadata.name, policy.spec)).collect();
    let mut inventory = Inventory::new(Inventory::settings_of(&policies));
    for (_, object) in &mut objects {
        if object["metadata"]["namespace"].as_str().is_none_or(str::is_empty) {
            *place(object, &["metadata", "namespace"]) = namespace.into();
        }
        let known = Kind::ALL
            .into_iter()
            .find(|(kind, name)| *kind != Kind::Pod && object["kind"] == *name);
        known.into_iter().for_each(|(kind, _)| inventory.apply(now, kind, object));
    }

    let (reservations, spend) = Default::default();
    let world = World {
        policies: &policies,
        inventory: &inventory,
        reservations: &reservations,
        spend: &spend,
        now,
        groups: &[],
        is_live: false,
    };
    let (mut report, mut judged, mut denied) = (String::new(), 0, 0);
    for (at, object) in &objects {
        let [kind, namespace, name] =
            [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]]
                .map(|field| field.as_str().unwrap_or_default());
        let pod = if kind == "Pod" { Some(object.clone()) } else { pod_of(object, namespace) };
        let Some(mut pod) = pod.filter(|_| namespace != "kube-system") else { continue };
        let before = pod.clone();
        let verdict = world
            .foresee(&mut pod, Occasion::Create)
            .map_err(|mistake| anyhow!("{at}: {kind} {name}: {mistake}"))?;
        let is_denied = verdict.denials().next().is_some();
        (judged, denied) = (judged + 1, denied + usize::from(is_denied));
        writeln!(
            report,
            "{at}: {kind} {namespace}/{name}: {}",
            if is_denied { "DENIED" } else { "allowed" }
        )?;
        for (label, findings) in [
            ("violates", &verdict.violations),
            ("mutation", &verdict.changes),
            ("not judged:", &verdict.unjudged),
        ] {
            for finding in findings {
                let mode = if finding.mode == Mode::Enforce {
                    String::new()
                } else {
                    format!(" ({:?} only)", finding.mode)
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
