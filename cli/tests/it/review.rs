//! `anteroom review`, with no cluster.

use crate::commands::run;
use crate::harness::*;

const GPU: &str = "nvidia.com/gpu";

/// The exit code and the report.
fn review(spec: &Value, input: impl ToString) -> (i32, String) {
    let (policy, manifest) =
        (tempfile::NamedTempFile::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let object = json!({"apiVersion": "anteroom.dev/v1alpha1", "kind": "GpuPolicy", "metadata": {"name": "p"}, "spec": spec});
    std::fs::write(&policy, merged(json!({"spec": {"mode": "Enforce"}}), object).to_string())
        .unwrap();
    std::fs::write(&manifest, input.to_string()).unwrap();
    let output =
        anteroom(&["review", "--policy"]).args([policy.path(), manifest.path()]).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
fn expect(spec: &Value, input: Value, code: i32, text: &str) {
    let (actual, report) = review(spec, &input);
    assert!(
        actual == code && report.contains(text),
        "expected {code} and `{text}` for {input}\n{report}"
    );
}

fn node(labels: Value, units: u32) -> Value {
    json!({"kind": "Node", "metadata": {"name": "n", "labels": labels}, "status": {"allocatable": {GPU: units}}})
}

fn with(gpus: u32, container: Value) -> Value {
    gpu_pod(gpus, json!({"spec": {"containers": container}}))
}

#[test]
fn every_fixture_gets_its_verdict_and_says_why() {
    let cases = objects(&read("cli/tests/fixtures/pods.yaml"));
    assert_eq!(cases.len(), 33);
    for case in cases {
        let (code, report) = review(&case["policy"], &case["input"]);
        let found = |list: &str| {
            case[list]
                .as_array()
                .into_iter()
                .flatten()
                .map(|text| report.contains(text.as_str().unwrap()))
        };
        let is_right = code == i32::from(case["verdict"] == "deny")
            && found("has").all(|is| is)
            && !found("lacks").any(|is| is);
        assert!(is_right, "{}\n{report}", case["name"]);
    }
}

#[test]
fn a_model_is_denied_only_on_what_its_command_makes_certain() {
    let model = |billions: u32| json!({"parameters": billions, "layers": 32, "kvHeads": 8, "headSize": 128, "contextLength": 131_072});
    let spec = json!({"vramFit": true, "models": {"8b": model(8), "32b": model(32)}});
    let l4 = node(json!({"nvidia.com/gpu.memory": "23034"}), 4);
    let cases = [
        ("vllm serve 8b", 1, "131072 tokens"),
        ("vllm serve 8b --port $PORT", 1, "131072 tokens"),
        ("vllm serve 8b $EXTRA_ARGS", 0, "only the weights are judged"),
        ("vllm serve 8b --max-model-len $(cat /etc/length)", 0, "only the weights are judged"),
        ("vllm serve 8b --max-model-len ${LEN:-4096}", 0, "4096 tokens"),
        ("export LEN=65536; exec vllm serve 8b \\\n --max-model-len=\"$LEN\"", 1, "65536 tokens"),
        ("vllm serve 8b --max-model-len -1", 0, "(0 tokens"),
        ("vllm serve 8b --max-model-len 32k", 0, "not certain to fit"),
        ("vllm serve 8b --max-model-len 4k --gpu-memory-utilization 0.5", 1, "utilization 0.5"),
        ("vllm serve 32b --max-model-len 4k --cpu-offload-gb 45", 0, "weights 14.60"),
        ("vllm serve 32b --cpu-offload-gb $N", 0, "in host memory"),
        ("vllm serve 32b --max-model-len 4k -tp 4", 0, "each of 4 GPU"),
        ("vllm serve 32b --max-model-len 4k -tp $GPUS", 0, "each of 4 GPU"),
        ("vllm serve 32b -pp $(LWS_GROUP_SIZE)", 0, "unknown number of GPUs"),
        ("vllm serve other", 0, "no size for `other`"),
        ("vllm serve $MODEL", 0, "does not name its model"),
        ("text-generation-launcher --model-id 32b", 0, "each of 4 GPU"),
        ("text-generation-launcher --model-id 32b --sharded false", 1, "each of 1 GPU"),
        ("python3 -m sglang.launch_server --model-path 8b", 0, "(0 tokens"),
        ("python3 -m sglang.launch_server --model-path 32b --tp-size 4", 0, "each of 4 GPU"),
        ("llama-server --model 32b", 0, "in host memory"),
        ("vllm serve 32b --config /etc/serve.yaml", 0, "weights 3.87"),
        ("vllm serve 32b $EXTRA_ARGS", 0, "weights 3.87"),
        ("vllm serve 32b --load-format bitsandbytes --max-model-len 1k", 0, "weights 15.50"),
        (
            "python3 -m sglang.launch_server --model-path 32b --torchao-config int4wo-128",
            0,
            "weights 15.50",
        ),
        ("vllm serve 8b --hf-overrides.max_position_embeddings 8192", 0, "only the weights"),
        ("source /etc/env; vllm serve 8b --max-model-len ${LEN:-131072}", 0, "only the weights"),
        (". venv/bin/activate; vllm serve 8b --max-model-len ${LEN:-131072}", 1, "131072 tokens"),
        ("if [ -n \"$BIG\" ]; then vllm serve 32b; else vllm serve 8b; fi", 0, "several commands"),
        ("vllm bench serve --model 32b", 0, "no engine that is known"),
        ("python train.py --model 32b --load_in_4bit", 0, "no engine that is known"),
        ("pip install -q vllm && vllm serve 32b --max-model-len 4k", 1, "weights 59.60"),
        ("# it's small\nvllm serve 8b 2>&1 --max-model-len 4k | grep -q 'a;b'", 0, "weights 14.90"),
    ];
    for (script, code, text) in cases {
        expect(&spec, json!([l4, with(4, json!({"command": ["sh", "-c", script]}))]), code, text);
    }
    let sources = json!([{"configMapRef": {"name": "settings"}}]);
    let tgi = json!({"image": "text-generation-inference", "args": ["--model-id", "32b"], "envFrom": sources});
    expect(&spec, json!([l4, with(1, tgi)]), 0, "weights 15.50");
    let nim = json!({"env": [{"name": "NIM_MODEL_NAME", "value": "32b"}]});
    expect(&spec, json!([l4, with(2, nim)]), 0, "weights 14.90");
    // A node that is being drained will come back, so its pods' replacements wait for it.
    let drained = json!({"metadata": {"name": "big"}, "spec": {"unschedulable": true}});
    let drained = merged(node(json!({"nvidia.com/gpu.memory": "81559"}), 4), drained);
    expect(&spec, json!([l4, drained, with(1, json!({"args": ["8b"]}))]), 0, "waits for another");
    let on_gke = |name: &str| {
        merged(
            node(json!({"cloud.google.com/gke-accelerator": name}), 1),
            json!({"metadata": {"name": name}}),
        )
    };
    let by_label = r#""operator":"NotIn","values":["nvidia-l4"]"#;
    expect(
        &spec,
        json!([on_gke("nvidia-l4"), on_gke("nvidia-h100-80gb"), with(1, json!({"args": ["8b"]}))]),
        0,
        by_label,
    );
}

#[test]
fn shares_and_devices_count_as_the_gpus_that_they_are() {
    let gke = |name: &str, value: &str| json!({format!("cloud.google.com/gke-{name}"): value});
    let mps = merged(gke("gpu-sharing-strategy", "mps"), gke("max-shared-clients-per-gpu", "2"));
    let limits = |limits: Value| with(0, json!({"resources": {"limits": limits}}));
    let hami = json!({"metadata": {"annotations": {"hami.io/node-nvidia-register": "GPU-0,10,20000,100,L4,0,true:"}}});
    let hami = merged(node(json!({}), 10), hami);
    let class = |expression: &str| json!({"kind": "DeviceClass", "metadata": {"name": "c"}, "spec": {"extendedResourceName": "x.io/card", "selectors": [{"cel": {"expression": expression}}]}});
    let cases = [
        (json!([node(gke("gpu-partition-size", "2g.10gb"), 3), with(1, json!({}))]), "0.29"),
        (json!([node(mps.clone(), 2), with(1, json!({}))]), "0.5"),
        (json!([gpu_pod(1, json!({"spec": {"nodeSelector": mps}}))]), "0.5"),
        (
            json!([
                node(
                    json!({"nvidia.com/gpu.sharing-strategy": "mps", "nvidia.com/gpu.count": "2"}),
                    10
                ),
                with(1, json!({}))
            ]),
            "0.2",
        ),
        (json!([hami, with(1, json!({}))]), "1"),
        (
            json!([
                hami,
                limits(json!({GPU: 2, "nvidia.com/gpumem": 2000, "nvidia.com/gpucores": 30}))
            ]),
            "0.6",
        ),
        (json!([limits(json!({GPU: 1, "nvidia.com/gpumem-percentage": 25}))]), "0.25"),
        (json!([class("device.driver == \"gpu.amd.com\""), limits(json!({"x.io/card": 3}))]), "3"),
        (
            json!([
                class("device.attributes['gpu.nvidia.com'].profile == '1g.5gb'"),
                limits(json!({"deviceclass.resource.kubernetes.io/c": 7}))
            ]),
            "1",
        ),
    ];
    let spec = json!({"maxGpusPerPod": 0.1});
    let slice = "device.attributes['gpu.nvidia.com'].profile == '1g.10gb'";
    for (selector, gpus) in [
        ("device.driver.startsWith('gpu.')".to_owned(), 7),
        ("device.driver != 'nic.example'".to_owned(), 7),
        ("device.driver == 'nic.example' || true".to_owned(), 7),
        (format!("{slice} || device.attributes['gpu.nvidia.com'].type == 'gpu'"), 7),
        (format!("!({slice})"), 7),
        (format!("device.driver == 'gpu.nvidia.com' && {slice}"), 1),
    ] {
        let input = json!([class(&selector), limits(json!({"x.io/card": 7}))]);
        expect(&spec, input, 1, &format!("asks for {gpus} GPUs"));
    }
    for (input, gpus) in cases {
        expect(&spec, input, 1, &format!("asks for {gpus} GPUs"));
    }
    expect(
        &spec,
        json!([class("device.driver == 'nic.example'"), limits(json!({"x.io/card": 3}))]),
        0,
        "0 denied",
    );

    let sees_all = with(
        0,
        json!({"image": "mirror/dcgm-exporter:4", "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}),
    );
    expect(&spec, sees_all.clone(), 1, "visibleDevices");
    let requests = json!([{"name": "nic", "exactly": {"deviceClassName": "c"}}]);
    let claim = json!({"kind": "ResourceClaim", "metadata": {"name": "nic"}, "spec": {"devices": {"requests": requests}}});
    let claiming = json!({"spec": {"resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}], "containers": {"resources": {"claims": [{"name": "nic"}]}}}});
    let input =
        json!([class("device.driver == 'nic.example'"), claim, merged(sees_all.clone(), claiming)]);
    expect(&spec, input, 1, "violates visibleDevices");
    let from_map = with(0, json!({"envFrom": [{"configMapRef": {"name": "settings"}}]}));
    expect(&spec, from_map, 0, "not judged: visibleDevices");
    expect(
        &spec,
        merged(sees_all.clone(), json!({"metadata": {"namespace": "gpu-operator"}})),
        0,
        "0 denied",
    );
    expect(&spec, merged(deployment(sees_all), json!({"kind": "DaemonSet"})), 0, "0 denied");
}

#[test]
fn templates_are_found_in_any_kind_and_bad_input_exits_2() {
    let (spec, template) = (
        json!({"maxGpusPerPod": 1}),
        |gpus| json!({"template": {"spec": with(gpus, json!({"env": null}))["spec"]}}),
    );
    let ray = json!({"rayClusterConfig": {"headGroupSpec": template(0), "workerGroupSpecs": [template(1), template(2)]}});
    let ray = json!({"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": {"name": "x"}, "spec": ray});
    expect(&spec, ray, 1, "workerGroupSpecs[1].template.spec): DENIED");
    let custom = |kind: &str, spec: Value| json!({"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec});
    let two = json!({"limits": {GPU: 2}});
    expect(
        &spec,
        custom("TrainJob", json!({"trainer": {"resourcesPerNode": two}})),
        1,
        "gpusPerPod",
    );
    expect(
        &spec,
        custom("NIMService", json!({"image": {"repository": "a"}, "resources": two})),
        1,
        "gpusPerPod",
    );
    expect(&spec, custom("Fleet", json!({"each": two})), 0, "not judged: it names GPUs");
    expect(&spec, with(1, json!({"resources": {"limits": {GPU: "many"}}})), 2, "is not a quantity");
    assert_eq!(
        [review(&spec, "a: [").0, review(&json!({"maxGpus": 1}), with(1, json!({}))).0],
        [2, 2]
    );

    let classes = json!({"allowedPriorityClasses": ["usual"]});
    let default =
        json!({"kind": "PriorityClass", "metadata": {"name": "usual"}, "globalDefault": true});
    expect(&classes, deployment(with(1, json!({}))), 1, "no priority class");
    expect(&classes, json!([default, deployment(with(1, json!({})))]), 0, "0 denied");
}

#[test]
fn review_judges_manifests_as_people_write_them() {
    let (policy, file) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/../config/examples/gpu-policy.yaml"),
        tempfile::NamedTempFile::new().unwrap(),
    );
    assert!(run(&["check", policy]).0);
    let review = |text: String| {
        std::fs::write(&file, text).unwrap();
        run(&["review", "--policy", policy, file.path().to_str().unwrap()])
    };
    let list =
        json!({"kind": "List", "items": [{"kind": "Service"}, deployment(gpu_pod(2, json!({})))]});
    let (ok, said) = review(format!("---\n# Source: chart/empty.yaml\n---\n{list}\n"));
    assert!(
        !ok && said.contains("violates requiredLabels") && said.contains("violates gpusPerPod"),
        "{said}"
    );
    let piped = finish(&mut anteroom(&["review", "--policy", policy]), &list).unwrap_err();
    assert!(piped.contains("violates gpusPerPod"), "{piped}");
    let (ok, said) = review(
        merged(
            with(1, json!({"args": ["--model", "llama-3.1-8b"]})),
            json!({"metadata": {"labels": {"model-version": "v1.3.2"}}}),
        )
        .to_string(),
    );
    assert!(
        ok && said.contains("not judged: clusterCap")
            && said.contains("weights 14.96 + KV cache 16.00"),
        "{said}"
    );
}

#[test]
fn a_deployment_that_shared_gpus_cannot_start_or_roll_is_warned_of() {
    let shared = node(json!({"nvidia.com/gpu.memory": "40960", "nvidia.com/gpu.replicas": "8"}), 8);
    let report = |replicas: u32, part: &str| {
        let pod = with(1, json!({"args": ["--gpu-memory-utilization", part]}));
        let workload = merged(deployment(pod), json!({"spec": {"replicas": replicas}}));
        review(&json!({"sharedMemoryThreshold": 0.85}), json!([shared, workload])).1
    };
    assert!(report(1, "0.9").contains("even on an empty shared GPU"));
    assert!(report(2, "0.4").contains("can never start"));
    assert!(!report(1, "0.4").contains("warning"));
}

#[test]
fn a_likely_typo_in_a_policy_is_warned_of_and_fails_check() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (spec, text) in [
        (json!({"mutations": {"defaultMemoryLimit": 32}}), "only 32 bytes"),
        (json!({"mutations": {"defaultMemoryLimit": "32m"}}), "only 32000000 bytes"),
        (json!({"namespaces": {"def*": {"gpuQuota": 1}}}), "called `def*`"),
        (json!({"exemptNamespaces": ["Team"]}), "called `Team`"),
        (json!({"maxGpusPerPodByOwner": {"job": 8}}), "such as `Job`"),
    ] {
        expect(&spec, with(1, json!({})), 0, text);
        let policy = json!({"apiVersion": "anteroom.dev/v1alpha1", "kind": "GpuPolicy", "metadata": {"name": "p"}, "spec": spec});
        std::fs::write(&file, policy.to_string()).unwrap();
        let (ok, said) = run(&["check", file.path().to_str().unwrap()]);
        assert!(!ok && said.contains(text), "{said}");
    }
}
