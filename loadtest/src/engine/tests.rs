use anteroom_config::Span;
use clap::Parser;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::step_time::Batch;
use super::*;
use crate::stable_hash;

fn formula() -> Profile {
    Formula::DEFAULT.into()
}

fn irregular(irregularities: Irregularities) -> Profile {
    Profile { irregularities, ..formula() }
}

fn request(id: u64, prompt: u32, output: u32) -> Request {
    Request { id, prompt, output, hashes: Vec::new() }
}

/// A server that was given requests of these prompt and output lengths at time 0, with ids from 1.
fn loaded(profile: Profile, lengths: &[(u32, u32)]) -> Server {
    let mut server = Server::new(profile, 1);
    let requests =
        lengths.iter().zip(1..).map(|(&(prompt, output), id)| request(id, prompt, output));
    server.submit(0.0, requests.collect()).unwrap();
    server
}

/// Each token with its time, until the server is empty.
fn run(server: &mut Server) -> Vec<(f64, Token)> {
    let mut all = Vec::new();
    while let Some(now) = server.next_event() {
        let mut tokens = Vec::new();
        server.advance(now, &mut tokens);
        all.extend(tokens.into_iter().map(|token| (now, token)));
    }
    all
}

fn end(profile: Profile, lengths: &[(u32, u32)]) -> f64 {
    run(&mut loaded(profile, lengths)).last().unwrap().0
}

fn from_flags(flags: &str) -> Result<Profile, String> {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        flags: EngineFlags,
    }
    let command = Command::try_parse_from(["test"].into_iter().chain(flags.split_whitespace()));
    command.map_err(|error| error.to_string())?.flags.profile().map_err(|error| error.to_string())
}

#[test]
fn a_lone_request_takes_its_work_plus_a_base_per_step() {
    let work = formula().prefill_work(1000, 0) + formula().decode_work(1000, 0..100);
    assert!((end(formula(), &[(1000, 100)]) - (work + 100.0 * 0.007)).abs() < 1e-9);
}

#[test]
fn the_default_engine_is_a_table_and_any_cost_flag_selects_the_formula() {
    let step = |flags| from_flags(flags).unwrap().step_times.decode_time(32.0, 1024.0) * 1e3;
    assert!((step("") - 8.32).abs() < 1e-9);
    assert!((step("--engine rtx4090-llama-8b") - 23.92).abs() < 1e-9);
    assert!((step("--step-ms 1") - (1.0 + 32.0 * (4.4e-3 + 1024.0 * 76e-6))).abs() < 1e-9);
    assert!(from_flags("--engine h100-llama-8b --step-ms 1").is_err());
    assert!(from_flags("--engine h100").err().unwrap().contains("nor one of h100-llama-8b,"));
}

#[test]
fn limits_come_from_the_flags_then_the_table_s_name_then_the_table() {
    let flags = "--engine rtx4090-llama-8b,max-num-seqs=8,kv-tokens=2000 --kv-tokens 3000";
    let Profile { kv_tokens, max_num_seqs, max_num_batched_tokens, .. } =
        from_flags(flags).unwrap();
    assert_eq!([kv_tokens, max_num_seqs, max_num_batched_tokens], [3000, 8, 2048]);
    assert!(from_flags("--engine a.csv,kv-tokens=1").err().unwrap().contains("1024..="));
}

#[test]
fn no_step_of_a_table_does_more_work_than_it_takes_time() {
    let mut random = StdRng::seed_from_u64(1);
    for profile in EngineSpec::shipped().map(|spec| spec.profile().unwrap()) {
        for _ in 0..5000 {
            let mut up_to = |most: f64| most.powf(random.random()).floor();
            let mut batch = Batch::default();
            for _ in 1..up_to(5.0) as u32 {
                batch.prefill(up_to(2048.0), up_to(100_000.0));
            }
            batch.decode(up_to(256.0), up_to(100_000.0));
            let (work, time) = (profile.step_times.work(&batch), profile.step_times.time(&batch));
            assert!(0.0 < work && work <= time, "{profile}: {work} in {time} for {batch:?}");
        }
    }
}

#[test]
fn a_long_prompt_is_prefilled_in_chunks_while_others_decode() {
    let profile = Profile { max_num_batched_tokens: 2048, ..formula() };
    let tokens = run(&mut loaded(profile, &[(10, 10), (5000, 1)]));
    let ids: Vec<Vec<u64>> = (tokens.chunk_by(|a, b| a.0 == b.0))
        .map(|step| step.iter().map(|(_, token)| token.id).collect())
        .collect();
    assert_eq!(ids[..4], [vec![1], vec![1], vec![1, 2], vec![1]]);
}

#[test]
fn a_shared_prefix_is_reused_in_whole_blocks_short_of_the_last_token() {
    let mut server = Server::new(formula(), 1);
    let mut cached = |id| {
        let request = Request { hashes: vec![7, 8, 9], ..request(id, 192, 1) };
        server.submit(id as f64, vec![request]).unwrap();
        run(&mut server)[0].1.cached
    };
    assert_eq!([cached(1), cached(2)], [0, 128]);
}

#[test]
fn growth_preempts_the_newest_and_a_head_that_does_not_fit_blocks_the_queue() {
    let profile = Profile { kv_tokens: 1024, block_size: 16, ..formula() };
    let mut server = loaded(profile, &[(400, 300), (400, 300), (600, 1), (10, 1)]);
    let last_tokens = run(&mut server).into_iter().filter(|(_, token)| token.is_last);
    assert_eq!(last_tokens.map(|(_, token)| token.id).collect::<Vec<_>>(), [1, 2, 3, 4]);
    assert_eq!(server.schedulers().next().unwrap().counters.preemptions, 1);
}

#[test]
fn noise_and_pauses_lengthen_steps_by_their_means() {
    let ratio = |irregularities| {
        end(irregular(irregularities), &[(10, 50_000)]) / end(formula(), &[(10, 50_000)])
    };
    let noisy = ratio(Irregularities { step_noise: 0.2, ..Irregularities::NONE });
    let [pause, pause_every] = [100, 500].map(Span::from_millis);
    let pausing = ratio(Irregularities { pause, pause_every, ..Irregularities::NONE });
    assert!((noisy - 1.2).abs() < 0.01 && (pausing - 1.2).abs() < 0.02, "{noisy} {pausing}");
}

#[test]
fn a_stream_is_sent_in_chunks_or_if_silent_only_at_its_end() {
    let profile = irregular(Irregularities {
        tokens_per_chunk: 4,
        silent_streams: 0.25,
        ..Irregularities::NONE
    });
    let mut chunks = vec![Vec::new(); 400];
    for (_, token) in run(&mut loaded(profile, &[(10, 10); 400])) {
        chunks[token.id as usize - 1].extend(token.ends_chunk.then_some(token.number));
    }
    let count = |ends: &[u32]| chunks.iter().filter(|chunks| *chunks == ends).count();
    assert_eq!(count(&[10]) + count(&[1, 5, 9, 10]), 400);
    assert!((75..125).contains(&count(&[10])));
}

#[test]
fn a_delayed_request_is_absent_from_the_metrics_and_uses_no_engine_time() {
    let delay_before_queue = Span::from_secs(2);
    let profile = irregular(Irregularities { delay_before_queue, ..Irregularities::NONE });
    let mut server = loaded(profile, &[(10, 1)]);
    assert_eq!((server.report().running, server.report().waiting), (Some(0.0), Some(0.0)));
    assert!((1.0..3.01).contains(&run(&mut server)[0].0) && server.busy_time() < 0.01);
}

#[test]
fn engines_behind_one_url_share_the_requests_and_add_up_their_metrics() {
    let four = irregular(Irregularities { data_parallel_size: 4, ..Irregularities::NONE });
    let report = loaded(four.clone(), &[(1000, 50); 8]).report();
    assert_eq!((report.running, report.kv_tokens), (Some(8.0), Some(4.0 * 476_000.0)));
    assert_eq!(end(four, &[(1000, 50); 8]), end(formula(), &[(1000, 50); 2]));
}

#[test]
fn a_separate_prefill_does_not_stall_other_streams() {
    let longest_gap = |separate_prefill| {
        let profile = irregular(Irregularities { separate_prefill, ..Irregularities::NONE });
        let tokens = run(&mut loaded(profile, &[(10, 200), (30_000, 2)]));
        let times: Vec<f64> = tokens.iter().filter(|at| at.1.id == 1).map(|at| at.0).collect();
        assert_eq!((times.len(), tokens.len()), (200, 202));
        times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max)
    };
    assert!(longest_gap(false) > 0.16 && longest_gap(true) < 0.01);
}

#[test]
fn random_traffic_with_aborts_leaks_no_block() {
    for separate_prefill in [false, true] {
        let mut random = StdRng::seed_from_u64(5);
        let profile = irregular(Irregularities { separate_prefill, ..Irregularities::NONE });
        let limits =
            Profile { kv_tokens: 4096, block_size: 16, max_num_batched_tokens: 256, ..profile };
        let (mut server, mut now) = (Server::new(limits, 1), 0.0);
        for id in 0..2000 {
            let (prompt, family) = (random.random_range(1..900), random.random_range(0..3));
            let hashes =
                (0..u64::from(prompt / 32)).map(|block| stable_hash((family, block, 0))).collect();
            let output = random.random_range(1..200);
            server.submit(now, vec![Request { id, prompt, output, hashes }]).unwrap();
            for _ in 0..random.random_range(0..30) {
                server.abort(random.random_range(0..=id * 3));
                now = server.next_event().unwrap_or(now);
                server.advance(now, &mut Vec::new());
            }
        }
        run(&mut server);
        let engine = server.schedulers().next().unwrap();
        assert!(server.is_empty() && engine.counters.preemptions > 0);
        assert!(engine.counters.cache_hits > 0);
        assert_eq!(engine.free_blocks(), 256);
    }
}
