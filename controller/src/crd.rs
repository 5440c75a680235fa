//! The CustomResourceDefinitions, made from the types.

use anteroom_config::autoscaler::Autoscaler;
use anteroom_config::policy::Policy;
use anteroom_config::resource::{GROUP, Spec, VERSION};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

/// Brings a schema within what the API server calls structural.
fn make_structural(schema: &mut Schema) {
    // The API server refuses or prunes unknown fields by itself, and the types have the defaults.
    if schema.get("additionalProperties") == Some(&false.into()) {
        schema.remove("additionalProperties");
    }
    ["default", "title", "$schema"].into_iter().for_each(|name| _ = schema.remove(name));
    if schema.remove("format") == Some("size".into()) {
        ["type", "anyOf"].into_iter().for_each(|name| _ = schema.remove(name));
        schema.insert("x-kubernetes-int-or-string".to_owned(), true.into());
    }
}

fn definition<S: Spec + JsonSchema>(
    scope: &str,
    short_names: &[&str],
    columns: Vec<Value>,
) -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(make_structural));
    let spec = settings.into_generator().into_root_schema_for::<S>();
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{GROUP}", S::PLURAL)},
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {"kind": S::KIND, "plural": S::PLURAL, "singular": S::KIND.to_lowercase(), "shortNames": short_names},
            "versions": [{
                "name": VERSION, "served": true, "storage": true, "subresources": {"status": {}},
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": {
                    "type": "object",
                    "properties": {"spec": spec, "status": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
                }},
            }],
        },
    })
}

pub fn crds() -> anyhow::Result<String> {
    let column =
        |name: &str, kind: &str, path: &str| json!({"name": name, "type": kind, "jsonPath": path});
    let condition = |name: &str, kind: &str, field: &str| {
        column(name, "string", &format!(".status.conditions[?(@.type==\"{kind}\")].{field}"))
    };
    let of_policies = vec![
        column("Mode", "string", ".spec.mode"),
        condition("Valid", "Valid", "status"),
        condition("Message", "Valid", "message"),
    ];
    let of_autoscalers = vec![
        column("Target", "string", ".spec.targetRef.name"),
        column("Min", "integer", ".spec.minReplicas"),
        column("Max", "integer", ".spec.maxReplicas"),
        column("Ready", "integer", ".status.readyReplicas"),
        column("Recommended", "integer", ".status.recommendedReplicas"),
        condition("State", "Active", "reason"),
        condition("Limit", "Limited", "reason"),
        column("Last-Decision", "string", ".status.decisions[0].reason"),
        column("Age", "date", ".metadata.creationTimestamp"),
    ];
    let all = [
        definition::<Policy>("Cluster", &[], of_policies),
        definition::<Autoscaler>("Namespaced", &["ias"], of_autoscalers),
    ];
    Ok(all.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?.join("---\n"))
}
