use std::io;
use std::path::Path;

use crate::*;

struct Fake;

impl Source for Fake {
    fn read(&self, path: &Path) -> io::Result<String> {
        match path.to_str() {
            Some("etc/key.txt") => Ok("\u{feff}from-file\r\n".into()),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn var(&self, name: &str) -> Option<String> {
        (name != "UNSET").then(|| format!("value-of-{name}"))
    }
}

fn read(text: &str) -> Result<Config, Problems> {
    parse(text, Path::new("etc/gateway.yaml"), &Fake)
}

fn mistakes(text: &str) -> Vec<(u64, String)> {
    let list = read(text).unwrap_err().list;
    list.into_iter().map(|problem| (problem.line.unwrap(), problem.field)).collect()
}

const POOL: &str = "pools: [{name: p, backends: ['http://127.0.0.1:8000/v1/']}]\n";

#[test]
fn pools_and_anonymous_are_enough() {
    let config = read(&format!("{POOL}anonymous: true")).unwrap();
    assert_eq!(config.pools[0].backends[0].to_string(), "http://127.0.0.1:8000");
    assert_eq!(config.classes[config.default_class()].name, "standard");
    assert_eq!(config.tenants[0].keys[0].name, ANONYMOUS);
    assert_eq!(mistakes(POOL), [(1, "tenants".into())]);
}

#[test]
fn secrets_come_from_the_environment_and_from_files_beside_the_configuration() {
    let keys = "tenants: [{name: t, keys: [{name: a, env: A}, {name: b, file: key.txt}]}]";
    let config = read(&format!("{POOL}{keys}")).unwrap();
    assert_eq!(config.tenants[0].keys[0].sha256, Some(Digest::of(b"value-of-A")));
    assert_eq!(config.tenants[0].keys[1].sha256, Some(Digest::of(b"from-file")));
    assert_eq!(config.files, [Path::new("etc/key.txt")]);
}

#[test]
fn every_mistake_has_its_line_and_field() {
    let text = "\
listen: nowhere
pools:
  - name: p
    backends: ['http://a:1']
    max_queu: 5
    objectives: {ttft: 3}
tenants:
  - name: t
    class: gold
    limits:
      requests_per_minute: -1
    keys:
      - {name: a, env: UNSET}
      - {name: a, sha256: sk-secret}
";
    let expected = [
        (1, "listen"),
        (5, "pools[0].max_queu"),
        (6, "pools[0].objectives.ttft"),
        (9, "tenants[0].class"),
        (11, "tenants[0].limits.requests_per_minute"),
        (13, "tenants[0].keys[0].env"),
        (14, "tenants[0].keys[1].sha256"),
        (14, "tenants[0].keys[1].name"),
    ];
    assert_eq!(mistakes(text), expected.map(|(line, field)| (line, field.to_owned())));
    let report = read(text).unwrap_err().to_string();
    assert!(report.starts_with("etc/gateway.yaml:1: listen: expected an IP"), "{report}");
    assert!(!report.contains("sk-secret"));
}

#[test]
fn indexes_stay_true_after_a_bad_item() {
    let text = "anonymous: true\npools:\n- backends: []\n- name: q\n  max_queue: x\n";
    assert_eq!(mistakes(text), [(3, "pools[0]".into()), (5, "pools[1].max_queue".into())]);
}

#[test]
fn a_secret_in_the_wrong_place_is_not_repeated() {
    let report = read(&format!("{POOL}anonymous: true\nadmin: {{token: hunter2}}")).unwrap_err();
    assert_eq!(report.list[0].message, "found text, expected `{env: NAME}` or `{file: PATH}`");
}

#[test]
fn broken_yaml_and_repeated_fields_name_their_line() {
    assert_eq!(mistakes(&format!("{POOL}mode: enforce\nmode: dry-run\n"))[0].0, 3);
    assert_eq!(mistakes(&format!("{POOL}\ttenants: ["))[0].0, 2);
    let pasted = read(&format!("mode:\u{a0}enforce\n{POOL}")).unwrap_err().to_string();
    assert!(pasted.contains("line 1 has a no-break space"), "{pasted}");
}

#[test]
fn files_as_editors_save_them_read_the_same() {
    let clean = format!("{POOL}anonymous: true\nhttp: {{max_body_bytes: 2 MiB}}\n");
    let expected = format!("{:?}", read(&clean).unwrap());
    let variants = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("---\n{clean}tenants:\n---\n"),
    ];
    for text in variants {
        assert_eq!(format!("{:?}", read(&text).unwrap()), expected, "{text:?}");
    }
}

#[test]
fn anchors_and_merges_work() {
    let tenants = "tenants:\n- &t {name: a, weight: 3}\n- {<<: *t, name: b}\n";
    assert_eq!(read(&format!("{POOL}{tenants}")).unwrap().tenants[1].weight, 3.0);
}

#[test]
fn an_autoscaler_s_mistakes_name_their_fields() {
    use resource::Validated;
    let read = |spec| autoscaler::InferenceAutoscaler::read_spec(&spec);
    let target =
        serde_json::json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "llama"});
    let least = serde_json::json!({"targetRef": target, "minReplicas": 0, "maxReplicas": 4});
    assert_eq!(read(least).unwrap().pool(), "llama");
    let wrong = serde_json::json!({
        "targetRef": target, "minReplicas": 5, "maxReplicas": 4, "targets": {"utilization": 90},
        "gateways": {"urls": ["http://a"], "selector": "app=a"}, "windows": {"surge": "1h"},
    });
    let mistakes = read(wrong).unwrap_err();
    for field in ["maxReplicas", "targets.utilization", "gateways", "windows.surge"] {
        assert!(mistakes.contains(&format!("spec.{field}: ")), "{mistakes}");
    }
}
