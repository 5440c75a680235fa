//! The JSON Schema and the manual's field tables, made from the types so that they cannot drift.

use std::path::Path;

use serde_json::Value;

/// Compares a file of the repository with what it should hold, or rewrites it if `UPDATE` is set.
fn expect_file(path: &str, expected: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(&file, expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(file).unwrap_or_default() == expected,
        "{path} is out of date; run `make generate`"
    );
}

/// What a field holds, past any `Option`, list or reference.
fn resolve<'a>(root: &'a Value, schema: &'a Value, suffix: &mut String) -> &'a Value {
    if let Some(name) = schema["$ref"].as_str() {
        resolve(root, root.pointer(&name[1..]).unwrap(), suffix)
    } else if schema["anyOf"][1]["type"] == "null" {
        resolve(root, &schema["anyOf"][0], suffix)
    } else if schema["additionalProperties"]["$ref"].is_string() {
        suffix.push_str(".*");
        resolve(root, &schema["additionalProperties"], suffix)
    } else if schema["items"].is_object() {
        suffix.push_str("[]");
        resolve(root, &schema["items"], suffix)
    } else {
        schema
    }
}

fn rows(root: &Value, object: &Value, defaults: &Value, prefix: &str, table: &mut String) {
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        let mut path = format!("{prefix}{name}");
        let inner = resolve(root, field, &mut path);
        let is_required = object["required"]
            .as_array()
            .is_some_and(|names| names.contains(&name.as_str().into()));
        let default =
            match [&field["default"], &defaults[name]].into_iter().find(|value| !value.is_null()) {
                _ if is_required => "required".to_owned(),
                Some(Value::String(text)) => format!("`{text}`"),
                Some(value @ (Value::Number(_) | Value::Bool(_))) => format!("`{value}`"),
                _ => String::new(),
            };
        let meaning = field["description"]
            .as_str()
            .unwrap_or_else(|| panic!("{path} has no description"))
            .replace('\n', " ");
        let is_secret =
            inner["properties"].as_object().is_some_and(|fields| fields.keys().eq(["env", "file"]));
        *table += &format!(
            "| `{path}` | {default} | {meaning}{} |\n",
            if is_secret { " A [secret](#secrets)." } else { "" }
        );
        // Limits and budgets are listed once, for tenants.
        let is_repeat = ["limits", "budgets"].contains(&name.as_str())
            && ["tenants[].keys[].", "jwt."].contains(&prefix);
        if !is_secret && !is_repeat {
            rows(root, inner, &field["default"], &format!("{path}."), table);
        }
    }
}

/// Replaces the table that ends `page`.
fn expect_table(page: &str, schema: &Value) {
    let mut table = "| Field | Default | Meaning |\n|---|---|---|\n".to_owned();
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page))
        .unwrap();
    let prose = text.split(table.as_str()).next().unwrap().to_owned();
    rows(schema, schema, &Value::Null, "", &mut table);
    expect_file(page, &(prose + &table));
}

#[test]
fn the_gateway_s_schema_and_manual_are_current() {
    let schema = schemars::schema_for!(crate::Config).to_value();
    expect_file("config/gateway.schema.json", &format!("{schema:#}\n"));
    expect_table("docs/configuration.md", &schema);
}

#[test]
fn the_policy_s_manual_is_current() {
    expect_table("docs/gpu-policy.md", &schemars::schema_for!(crate::policy::Policy).to_value());
}

#[test]
fn the_autoscaler_s_manual_is_current() {
    let schema = schemars::schema_for!(crate::autoscaler::Autoscaler).to_value();
    expect_table("docs/autoscaling.md", &schema);
}
