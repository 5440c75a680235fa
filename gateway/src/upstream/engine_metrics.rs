//! Reads an engine's load from its Prometheus page: vLLM, SGLang, TGI or llama.cpp.

use std::collections::HashSet;

use anteroom_admission::EngineReport;
use anteroom_config::exposition::{Sample, samples};

/// Within each list the first name that the page has is used. Some vLLM releases export a value
/// under an old name and a new one, which must not be added.
const RUNNING: &[&str] = &[
    "vllm:num_requests_running",
    "sglang:num_running_reqs",
    "tgi_batch_current_size",
    "llamacpp:requests_processing",
];
const WAITING: &[&str] = &[
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "tgi_queue_size",
    "llamacpp:requests_deferred",
];
const KV_USAGE: &[&str] =
    &["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"];
const ACTIVITY: &[&str] = &[
    "vllm:generation_tokens_total",
    "sglang:realtime_tokens_total",
    "sglang:generation_tokens_total",
    "tgi_request_generated_tokens_sum",
    "llamacpp:n_decode_total",
];
const VLLM_CACHE: &str = "vllm:cache_config_info";
const SGLANG_CACHE: &str = "sglang:max_total_num_tokens";

/// Counters that move at every step of the engine.
const STEPS: &[&str] = &[
    "vllm:generation_tokens_total",
    "sglang:realtime_tokens_total",
    "tgi_batch_inference_count",
    "llamacpp:n_decode_total",
];
/// Figures that move when a step only prefills or embeds.
const PREFILLS: &[&str] =
    &["vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc", "sglang:token_usage"];
const VLLM_SLEEP: &str = "vllm:engine_sleep_state";

/// Whether an engine is working.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pulse {
    /// Changes whenever the engine does anything.
    pub progress: f64,
    /// Whether `progress` moves at every step, so that its standing still means something.
    pub counts_steps: bool,
    pub is_asleep: bool,
}

pub fn pulse(page: &str) -> Pulse {
    let mut pulse = Pulse::default();
    for sample in samples(page).filter(|sample| sample.value.is_finite()) {
        pulse.counts_steps |= STEPS.contains(&sample.name);
        if [STEPS, PREFILLS, ACTIVITY].iter().any(|names| names.contains(&sample.name)) {
            pulse.progress += sample.value;
        }
        let is_awake_gauge = || sample.label("sleep_state").is_some_and(|state| state == "awake");
        pulse.is_asleep |= sample.name == VLLM_SLEEP && sample.value == 0.0 && is_awake_gauge();
    }
    pulse
}

pub fn read(page: &str) -> Option<EngineReport> {
    let wanted = |name: &str| {
        [RUNNING, WAITING, KV_USAGE, ACTIVITY, &[VLLM_CACHE, SGLANG_CACHE]]
            .iter()
            .any(|names| names.contains(&name))
    };
    let found = one_per_engine(samples(page).filter(|sample| wanted(sample.name)));
    let combine = |names: &[&str], join: fn(f64, f64) -> f64| {
        let of = |name: &&str| {
            found
                .iter()
                .filter(|sample| sample.name == *name)
                .map(|sample| sample.value)
                .reduce(join)
        };
        names.iter().find_map(of).filter(|value| (0.0..=f64::MAX).contains(value))
    };
    let sum = |names| combine(names, |a, b| a + b);
    let of_cache = |label| {
        let pages = found.iter().filter(|sample| sample.name == VLLM_CACHE);
        let numbers = pages.filter_map(move |sample| sample.label(label)?.parse::<f64>().ok());
        numbers.filter(|number| number.is_normal() && *number > 0.0)
    };
    // The token capacity is per engine; the block count is already the total.
    let vllm_tokens = (of_cache("kv_cache_size_tokens").reduce(|a, b| a + b))
        .or_else(|| Some(of_cache("num_gpu_blocks").next()? * of_cache("block_size").next()?));
    let report = EngineReport {
        running: sum(RUNNING),
        waiting: sum(WAITING),
        kv_usage: combine(KV_USAGE, f64::max).map(|usage| usage.min(1.0)),
        kv_tokens: vllm_tokens.or(sum(&[SGLANG_CACHE])).filter(|tokens| tokens.is_normal()),
        activity: sum(ACTIVITY).unwrap_or(0.0),
    };
    (report != EngineReport::default()).then_some(report)
}

/// SGLang breaks its totals down by priority, and may repeat an engine's figures on each of its tensor and
/// pipeline ranks. Under data parallelism each `dp_rank` is an engine, whatever its other ranks.
fn one_per_engine<'a>(samples: impl Iterator<Item = Sample<'a>>) -> Vec<Sample<'a>> {
    let mut seen = HashSet::new();
    let totals =
        samples.filter(|sample| sample.label("priority").is_none_or(|value| value.is_empty()));
    let is_first = |sample: &Sample<'a>| {
        let engine = ["dp_rank", "mode"].map(|label| sample.label(label).map(String::from));
        sample.label("tp_rank").is_none() || seen.insert((sample.name, engine))
    };
    totals.filter(is_first).collect()
}

/// For `make fuzz`: whatever the page, pacing is given only finite figures of zero or more.
#[cfg(feature = "fuzz")]
pub fn fuzz_engine_metrics(input: &[u8]) {
    let Some(report) = read(&String::from_utf8_lossy(input)) else { return };
    let figures =
        [report.running, report.waiting, report.kv_usage, report.kv_tokens, Some(report.activity)];
    assert!(
        figures.into_iter().flatten().all(|figure| (0.0..=f64::MAX).contains(&figure)),
        "{report:?}"
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(page: &str) -> [Option<f64>; 4] {
        read(page)
            .map(|report| [report.running, report.waiting, report.kv_usage, report.kv_tokens])
            .unwrap()
    }

    #[test]
    fn reads_real_pages() {
        let vllm = load(include_str!("../../fixtures/vllm-metrics.txt"));
        assert_eq!(vllm, [Some(4.0), Some(7.0), Some(0.06666666666666665), Some(4096.0)]);
        assert_eq!(
            load(include_str!("../../fixtures/llama-cpp-metrics.txt")),
            [Some(0.0), Some(0.0), None, None]
        );
        assert_eq!(read("<html>not found</html>"), None);
    }

    #[test]
    fn old_and_new_names_are_not_added_but_engines_are() {
        let page = r#"
vllm:gpu_cache_usage_perc{engine="0"} 0.5
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:num_requests_running{engine="0"} 2
vllm:num_requests_running{engine="1"} 3
vllm:cache_config_info{block_size="16",kv_cache_size_tokens="None",num_gpu_blocks="100"} 1"#;
        assert_eq!(load(page), [Some(5.0), None, Some(0.5), Some(1600.0)]);
        assert_eq!(load("vllm:gpu_cache_usage_perc 0.25")[2], Some(0.25));
    }

    #[test]
    fn each_data_parallel_engine_counts_once_whatever_its_other_ranks() {
        let series = |(dp, tp, pp)| {
            let ranks = format!(r#"{{dp_rank="{dp}",tp_rank="{tp}",pp_rank="{pp}"}}"#);
            format!("sglang:num_running_reqs{ranks} 5\nsglang:max_total_num_tokens{ranks} 1000\n")
        };
        let page =
            [(0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 2, 0), (1, 3, 0), (2, 4, 0)].map(series).concat();
        assert_eq!(load(&page), [Some(15.0), None, None, Some(3000.0)]);
        let cache = |engine| {
            format!(
                "vllm:cache_config_info{{engine=\"{engine}\",block_size=\"16\",num_gpu_blocks=\"100\"}} 1\n"
            )
        };
        assert_eq!(load(&[0, 1].map(cache).concat())[3], Some(1600.0));
    }

    #[test]
    fn figures_that_overflow_are_left_out() {
        let cache = r#"vllm:cache_config_info{block_size="1e9",num_gpu_blocks="1e300"} 1"#;
        let page =
            format!("tgi_queue_size 1\n{cache}\n{}", "vllm:num_requests_running 1e308\n".repeat(2));
        assert_eq!(load(&page), [None, Some(1.0), None, None]);
    }

    #[test]
    fn sglang_priorities_are_not_counted_twice_and_tgi_has_no_labels() {
        let page = "sglang:num_queue_reqs{priority=\"\",tp_rank=\"0\"} 6\nsglang:num_queue_reqs{priority=\"1\",tp_rank=\"0\"} 6\n";
        assert_eq!(load(page)[1], Some(6.0));
        assert_eq!(
            load("tgi_queue_size 3\ntgi_batch_current_size 8\n"),
            [Some(8.0), Some(3.0), None, None]
        );
    }
}
