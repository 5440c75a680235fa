//! The commands, as a user types them.

use crate::harness::*;

/// Whether it succeeded, and all that it printed.
pub fn run(args: &[&str]) -> (bool, String) {
    let output = anteroom(args).output().unwrap();
    assert!(matches!(output.status.code(), Some(0..=2)), "{output:?}");
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn the_entry_that_key_prints_checks_and_lets_its_key_in() {
    let (_, printed) = run(&["key", "--name", "web: 1"]);
    let line = |start: &str| printed.lines().find(|line| line.trim().starts_with(start)).unwrap();
    let (mut backend, file) = (Backend::start().await, tempfile::NamedTempFile::new().unwrap());
    let head = format!(
        "listen: 127.0.0.1:0\nadmin: {{listen: 127.0.0.1:0}}\npools: [{{name: p, backends: ['{}']}}]",
        backend.url
    );
    std::fs::write(&file, format!("{head}\ntenants:\n  - name: t\n    keys:\n{}\n", line("- {")))
        .unwrap();
    assert!(run(&["check", file.path().to_str().unwrap()]).0);
    Gateway::from_file(file.path().into())
        .await
        .round_trip(&mut backend, &line("sk-").trim()[3..])
        .await;
}

#[test]
fn check_lists_every_mistake_and_fails() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        "anonymous: true\npools:\n  - name: p\n    backends: [localhost]\n    max_queue: many\n",
    )
    .unwrap();
    let path = file.path().to_str().unwrap();
    let (ok, said) = run(&["check", path]);
    assert!(
        !ok && said.contains(&format!("{path}:4: pools[0].backends[0]: expected a URL"))
            && said.contains(":5: pools[0].max_queue"),
        "{said}"
    );
}

#[tokio::test]
async fn serve_with_only_a_backend_learns_the_model_and_needs_no_key() {
    let (_mock, url) = mock(&[]).await;
    let (ok, said) = run(&["serve", "--backend", &url, "--listen", "0.0.0.0:0"]);
    assert!(!ok && said.contains("--allow-anonymous"));
    let (ok, said) = run(&["serve", "--backend", &url, "--listen", &url[7..]]);
    assert!(!ok && said.contains("cannot listen on"));
    let flags =
        ["serve", "--backend", &url, "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];
    let gateway = Gateway::adopt(Process::start(&mut anteroom(&flags))).await;
    assert_eq!(gateway.ask("anything", &chat()).await.unwrap().status(), 200);
    assert_eq!(
        refusal(gateway.post("x", CHAT, &json!({"model": "other"}))).await,
        "404 model_not_found"
    );
}

#[tokio::test]
async fn the_demo_s_curl_line_works_and_its_batch_runs() {
    let demo = demo();
    let (first, second) =
        (demo.stdout.containing("curl ").await, demo.stdout.containing(" -d ").await);
    let output = std::process::Command::new("sh")
        .args(["-c", &format!("{first}\n{second}")])
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).ends_with(DONE), "{output:?}");
    let line = demo.stdout.containing("Dashboard").await;
    let url = format!("{}overview/", line.rsplit(' ').next().unwrap());
    let done = async || json_of(direct().get(&url)).await["batches"][0]["completed"].as_u64();
    eventually("rows of its batch", async || done().await.filter(|&rows| rows > 0)).await;
}

#[test]
fn simulate_is_repeatable_and_reports_in_every_form() {
    let page = tempfile::NamedTempFile::new().unwrap();
    let flags = [
        "simulate",
        "--load",
        "0.5,2",
        "--duration",
        "40s",
        "--tenant",
        "<b>,share=3",
        "--tenant",
        "c,class=batch",
        "--json",
        "-",
    ];
    let (_, first) = run(&[&flags[..], &["--html", page.path().to_str().unwrap()]].concat());
    assert_eq!(first, run(&flags).1);
    let report: Value = serde_json::from_str(&first).unwrap();
    assert!(
        report["runs"][1]["goodput"].as_f64().unwrap() > 0.5
            && report["runs"][1]["tenants"][1]["name"] == "c (batch)"
    );
    let html = std::fs::read_to_string(page).unwrap();
    assert!(
        html.matches("<svg").count() == 4 && html.contains("&lt;b&gt;") && !html.contains("<b>")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn load_retries_as_the_sdks_do() {
    let (_mock, url) = mock(&["--step-ms", "1"]).await;
    let patch = json!({"anonymous": true, "tenants": [{"name": "anonymous", "limits": {"requests_per_minute": 300, "burst_requests": 1}}]});
    let gateway = Gateway::start(&config(&url, patch)).await;
    let url = format!("http://{}/v1", gateway.address);
    let served = |retries| {
        let flags = [
            "load",
            "--url",
            &url,
            "--generate",
            "tiny",
            "--rate",
            "10",
            "--duration",
            "1s",
            "--json",
            "-",
            "--retries",
            retries,
        ];
        let report: Value = serde_json::from_str(&run(&flags).1).unwrap();
        (
            report["runs"][0]["admitted"] == report["runs"][0]["requests"],
            report["runs"][0]["refused"]["rate_limit_requests"].is_u64(),
        )
    };
    assert_eq!([served("0"), served("100")], [(false, true), (true, false)]);
}

#[test]
fn every_command_s_help_has_an_example_and_completions_know_it() {
    let ((_, help), (_, completions)) = (run(&["--help"]), run(&["completions", "bash"]));
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let names: Vec<_> = names.filter(|name| *name != "help").collect();
    assert!(names.len() > 10, "{help}");
    for name in names {
        let (_, help) = run(&[name, "--help"]);
        let example = help.split_once("Example").map_or("", |parts| parts.1);
        assert!(example.contains(&format!("anteroom {name}")), "{help}");
        assert!(completions.contains(&format!("anteroom,{name})")), "{name}");
    }
}
