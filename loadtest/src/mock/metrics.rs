//! The mock's `/metrics`, under vLLM's names.

use super::driver::State;
use crate::engine::Scheduler;

/// A metric's type and name, and how to read it from one engine.
type Metric = (&'static str, &'static str, fn(&Scheduler) -> f64);

const METRICS: [Metric; 8] = [
    ("gauge", "num_requests_running", |engine| engine.report().running.unwrap_or(0.0)),
    ("gauge", "num_requests_waiting", |engine| engine.report().waiting.unwrap_or(0.0)),
    ("gauge", "kv_cache_usage_perc", |engine| engine.report().kv_usage.unwrap_or(0.0)),
    ("counter", "prompt_tokens_total", |engine| engine.counters.prompt_tokens as f64),
    ("counter", "generation_tokens_total", |engine| engine.counters.generated_tokens as f64),
    ("counter", "num_preemptions_total", |engine| engine.counters.preemptions as f64),
    ("counter", "prefix_cache_queries_total", |engine| engine.counters.cache_queries as f64),
    ("counter", "prefix_cache_hits_total", |engine| engine.counters.cache_hits as f64),
];

pub fn render(state: &State, model: &str) -> String {
    let labels = |engine: usize| {
        format!(r#"engine="{engine}",model_name={}"#, serde_json::Value::from(model))
    };
    let mut page = String::new();
    for (kind, name, read) in METRICS {
        page += &format!("# TYPE vllm:{name} {kind}\n");
        for (index, engine) in state.server.schedulers().enumerate() {
            page += &format!("vllm:{name}{{{}}} {:?}\n", labels(index), read(engine));
        }
    }
    page += "# TYPE vllm:cache_config_info gauge\n";
    for (index, Scheduler { profile, .. }) in state.server.schedulers().enumerate() {
        page += &format!(
            "vllm:cache_config_info{{block_size=\"{}\",enable_prefix_caching=\"{}\",engine=\"{index}\",\
             kv_cache_size_tokens=\"{}\",num_gpu_blocks=\"{}\"}} 1.0\n",
            profile.block_size,
            if profile.prefix_cache { "True" } else { "False" },
            profile.kv_tokens,
            profile.kv_tokens / profile.block_size,
        );
    }
    // The latencies of all engines are under the first one's labels.
    let labels = labels(0);
    for (name, histogram) in [
        ("time_to_first_token_seconds", &state.ttft),
        ("inter_token_latency_seconds", &state.inter_token),
    ] {
        page += &format!("# TYPE vllm:{name} histogram\n");
        let mut count = 0;
        for (bound, more) in histogram.coarse() {
            count += more;
            page += &format!("vllm:{name}_bucket{{{labels},le=\"{bound:?}\"}} {count}\n");
        }
        page += &format!("vllm:{name}_bucket{{{labels},le=\"+Inf\"}} {count}\n");
        page += &format!(
            "vllm:{name}_count{{{labels}}} {count}\nvllm:{name}_sum{{{labels}}} {:?}\n",
            histogram.sum
        );
    }
    page
}
