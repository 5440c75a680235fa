//! Interactive traffic over real HTTP, alone and beside each kind of batch work, with default classes.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::harness::*;
use crate::print_table;

const TTFT: Duration = Duration::from_secs(3);
const INTER_TOKEN: Duration = Duration::from_millis(50);
pub const INTERACTIVE_REQUESTS: u64 = 100;
const INTERACTIVE_GAP_MS: u64 = 400;
const INTERACTIVE_OUTPUT: u32 = 60;

struct Case {
    name: &'static str,
    engines: usize,
    engine_flags: &'static [&'static str],
    batch: Vec<(&'static str, Value)>,
}

/// No two prompts share a prefix. The mock counts four bytes a token.
fn text(number: usize, tokens: usize) -> String {
    format!("{number:08}{}", " the".repeat(tokens - 2))
}

fn ask(number: usize, prompt: usize, output: u32, stream: bool) -> Value {
    merged(numbered_chat(number, prompt, output as usize), json!({"stream": stream}))
}

fn cases() -> Vec<Case> {
    let chats = |count, prompt, output, stream| {
        (0..count).map(|n| (CHAT, ask(n, prompt, output, stream))).collect()
    };
    let inputs: Vec<String> = (0..1000).map(|number| text(number, 400)).collect();
    let case = |name, engines, engine_flags, batch| Case { name, engines, engine_flags, batch };
    vec![
        case("Nothing", 1, &[], vec![]),
        case(
            "150 streams of 1,500 tokens",
            1,
            &["--sequence-us", "400"],
            chats(150, 200, 1500, true),
        ),
        case(
            "100 of 4,000 tokens on 64 slots",
            1,
            &["--max-num-seqs", "64"],
            chats(100, 200, 4000, true),
        ),
        case(
            "200 of 4,000 on a KV cache of 100,000",
            1,
            &["--kv-tokens", "100000"],
            chats(200, 200, 4000, true),
        ),
        case("64 unstreamed on 8 slots", 1, &["--max-num-seqs", "8"], chats(64, 200, 500, false)),
        case("A prompt of 80,000 that does not fit yet", 1, &["--kv-tokens", "100000"], {
            let mut batch: Vec<_> = chats(20, 1500, 1000, true);
            batch.push((CHAT, ask(20, 80_000, 100, true)));
            batch
        }),
        case("Prompts of 120,000 on 4 engines", 4, &[], chats(12, 120_000, 100, true)),
        case(
            "1,000 embeddings in one call",
            1,
            &[],
            vec![("/v1/embeddings", json!({"model": "m", "input": inputs}))],
        ),
    ]
}

/// Whether an interactive request met both objectives.
pub async fn interactive(gateway: &Gateway, number: u64) -> bool {
    pause(2000 + number * INTERACTIVE_GAP_MS).await;
    let sent = Instant::now();
    let request =
        gateway.post("b", CHAT, &ask(1000 + number as usize, 500, INTERACTIVE_OUTPUT, true));
    let Ok(mut reply) = request.send().await.unwrap().error_for_status() else { return false };
    reply.chunk().await.unwrap();
    let first = sent.elapsed();
    let is_whole = reply.text().await.unwrap().ends_with(DONE);
    is_whole && first <= TTFT && sent.elapsed() - first <= INTER_TOKEN * (INTERACTIVE_OUTPUT - 1)
}

async fn measure(case: Case) -> [String; 5] {
    let flags = [&["--step-ms", "7"], case.engine_flags].concat();
    let engines = join_all((0..case.engines).map(|_| mock(&flags))).await;
    let pool = json!({
        "backends": engines.iter().map(|(_, url)| url).collect::<Vec<_>>(),
        "max_concurrency_per_backend": null,
        "objectives": {"ttft": "3s", "inter_token": "50ms"},
    });
    let tenant = |name, class| json!({"name": name, "class": class, "keys": [key(name)]});
    let tenants = [tenant("a", "batch"), tenant("b", "interactive")];
    let mut gateway =
        Gateway::start(&config("", json!({"pools": pool, "tenants": tenants, "threads": 1}))).await;
    gateway.http = direct();
    let batch = case.batch.iter().map(async |(path, body)| {
        let reply = gateway.post("a", path, body).send().await.unwrap();
        let id = header(&reply, "x-request-id");
        reply.bytes().await.unwrap();
        gateway.logged(&id).await
    });
    let in_time = (0..INTERACTIVE_REQUESTS).map(|number| interactive(&gateway, number));
    let (batch, in_time) = tokio::join!(join_all(batch), join_all(in_time));
    let admitted = batch.iter().filter(|line| line["backend"].is_string()).count();
    let whole = batch.iter().filter(|line| line["outcome"] == "ok").count();
    let total = |name: &str| batch.iter().filter_map(|line| line[name].as_u64()).sum::<u64>();
    let tokens = total("prompt_tokens") + total("output_tokens");
    [
        case.name.to_owned(),
        format!(
            "{}%",
            in_time.iter().filter(|&&met| met).count() as u64 * 100 / INTERACTIVE_REQUESTS
        ),
        format!("{whole} of {admitted}"),
        total("preemptions").to_string(),
        format!("{:.1}%", 100.0 * total("recomputed_tokens") as f64 / tokens.max(1) as f64),
    ]
}

pub async fn run() {
    let rows = join_all(cases().into_iter().map(measure)).await;
    print_table(
        [
            "Batch work",
            "Interactive in time",
            "Admitted batch completed",
            "Preemptions",
            "Recomputed",
        ],
        rows,
    );
}
