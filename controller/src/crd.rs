//! The CustomResourceDefinitions, made from the types.

use anteroom_config::policy::{GROUP, KIND, Policy, VERSION};
use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::json;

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

pub fn crds() -> anyhow::Result<String> {
    let settings = SchemaSettings::openapi3()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(make_structural));
    let spec = settings.into_generator().into_root_schema_for::<Policy>();
    let valid = |field: &str| format!(".status.conditions[?(@.type==\"Valid\")].{field}");
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("gpupolicies.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": KIND, "plural": "gpupolicies", "singular": "gpupolicy"},
            "versions": [{
                "name": VERSION, "served": true, "storage": true, "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    {"name": "Mode", "type": "string", "jsonPath": ".spec.mode"},
                    {"name": "Valid", "type": "string", "jsonPath": valid("status")},
                    {"name": "Message", "type": "string", "jsonPath": valid("message")},
                ],
                "schema": {"openAPIV3Schema": {
                    "type": "object",
                    "properties": {"spec": spec, "status": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
                }},
            }],
        },
    });
    Ok(serde_saphyr::to_string(&definition)?)
}
