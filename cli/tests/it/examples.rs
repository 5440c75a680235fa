//! Files that the repository ships are valid and current.

use crate::harness::*;

pub fn files(folder: &str) -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(repository(folder)).unwrap();
    entries.map(|entry| std::fs::read_to_string(entry.unwrap().path()).unwrap())
}

/// `anteroom check`, with every variable and file that the text names as a secret in place.
pub fn check(document: &Value) {
    let (folder, text) = (tempfile::tempdir().unwrap(), document.to_string());
    let named = |field: &str| {
        let marker = format!("\"{field}\":\"");
        text.split(&marker).skip(1).map(|rest| rest.split('"').next().unwrap()).collect::<Vec<_>>()
    };
    let mut local = text.clone();
    for (index, name) in named("file").into_iter().enumerate() {
        std::fs::write(folder.path().join(index.to_string()), name).unwrap();
        local = local.replace(&format!("\"file\":\"{name}\""), &format!("\"file\":\"{index}\""));
    }
    let file = folder.path().join("example.yaml");
    std::fs::write(&file, local).unwrap();
    let variables = named("env").into_iter().map(|name| (name, format!("postgres://{name}")));
    finish(anteroom(&["check"]).arg(file).envs(variables), "").unwrap();
}

#[test]
fn every_example_passes_check() {
    let mut documents: Vec<_> = files("config/examples").flat_map(|text| objects(&text)).collect();
    for document in files("deploy/examples")
        .chain([read("deploy/chart/values.yaml")])
        .flat_map(|text| objects(&text))
    {
        if document["kind"].is_null() {
            documents.push(document["gateway"]["config"].clone());
            documents.push(json!({"apiVersion": "anteroom.dev/v1alpha1", "kind": "GpuPolicy", "metadata": {"name": "p"}, "spec": document["policy"]}));
        }
    }
    let page = read("docs/litellm.md");
    documents
        .extend(objects(page.split("# Anteroom").nth(1).unwrap().split("```").next().unwrap()));
    assert!(documents.len() >= 8, "{}", documents.len());
    for name in ["vllm", "tgi", "keda", "hpa"] {
        let file = repository(&format!("deploy/examples/{name}.yaml"));
        assert!(
            finish(anteroom(&["check"]).arg(&file), "").unwrap().ends_with("ok (autoscalers: 1)\n")
        );
        finish(
            anteroom(&["review", "--policy"])
                .args([repository("config/examples/gpu-policy.yaml"), file]),
            "",
        )
        .unwrap();
    }
    documents.iter().for_each(check);
}

#[test]
fn the_chart_s_definitions_and_version_are_the_program_s() {
    let definitions = finish(&mut anteroom(&["crds"]), "").unwrap();
    assert!(read("deploy/chart/crds/anteroom.yaml") == definitions, "run `make generate`");
    let version = objects(&read("deploy/chart/Chart.yaml"))[0]["appVersion"].take();
    assert_eq!(
        finish(&mut anteroom(&["--version"]), "").unwrap(),
        format!("anteroom {}\n", version.as_str().unwrap())
    );
}
