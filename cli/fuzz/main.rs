//! libFuzzer on the parser that `PARSER` names. `scripts/fuzz` builds and runs it.
#![no_main]

use std::sync::LazyLock;

static CHECK: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("request") => anteroom_protocol::fuzz::request,
    Ok("stream") => anteroom_protocol::fuzz::stream,
    Ok("metrics") => anteroom_gateway::fuzz_engine_metrics,
    Ok("batch") => anteroom_gateway::fuzz_batch_input,
    Ok("arguments") => anteroom_controller::fuzz::arguments,
    _ => panic!("set PARSER to request, stream, metrics, batch or arguments"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
