//! The mock's `/metrics`, under vLLM's names.

use super::driver::State;

pub fn render(state: &State, model: &str) -> String {
    let labels = format!(r#"engine="0",model_name={}"#, serde_json::Value::from(model));
    let (report, counters, profile) =
        (state.engine.report(), state.engine.counters, state.engine.profile);
    let values = [
        ("gauge", "num_requests_running", report.running.unwrap_or(0.0)),
        ("gauge", "num_requests_waiting", report.waiting.unwrap_or(0.0)),
        ("gauge", "kv_cache_usage_perc", report.kv_usage.unwrap_or(0.0)),
        ("counter", "prompt_tokens_total", counters.prompt_tokens as f64),
        ("counter", "generation_tokens_total", counters.generated_tokens as f64),
        ("counter", "num_preemptions_total", counters.preemptions as f64),
        ("counter", "prefix_cache_queries_total", counters.cache_queries as f64),
        ("counter", "prefix_cache_hits_total", counters.cache_hits as f64),
    ];
    let mut page = String::new();
    for (kind, name, value) in values {
        page += &format!("# TYPE vllm:{name} {kind}\nvllm:{name}{{{labels}}} {value:?}\n");
    }
    page += &format!(
        "# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{block_size=\"{}\",\
         enable_prefix_caching=\"{}\",engine=\"0\",kv_cache_size_tokens=\"{}\",num_gpu_blocks=\"{}\"}} 1.0\n",
        profile.block_size,
        if profile.prefix_cache { "True" } else { "False" },
        profile.kv_tokens,
        profile.kv_tokens / profile.block_size,
    );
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
