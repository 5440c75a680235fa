use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

fn request(id: u64, prompt: u32, output: u32) -> Request {
    Request { id, prompt, output, hashes: Vec::new() }
}

/// Each step's time and tokens, until the engine is empty.
fn run(engine: &mut Engine) -> Vec<(f64, Vec<Token>)> {
    std::iter::from_fn(|| {
        let (time, mut tokens) = (engine.begin_step()?, Vec::new());
        engine.end_step(&mut tokens);
        Some((time, tokens))
    })
    .take(100_000)
    .collect()
}

#[test]
fn a_lone_request_takes_its_work_plus_a_base_per_step() {
    let mut engine = Engine::new(Profile::H100_8B);
    engine.add(request(1, 1000, 100)).unwrap();
    let time: f64 = run(&mut engine).iter().map(|step| step.0).sum();
    assert!((time - (engine.profile.work(1000, 100) + 100.0 * 0.007)).abs() < 1e-9);
}

#[test]
fn a_long_prompt_is_prefilled_in_chunks_while_others_decode() {
    let mut engine = Engine::new(Profile { max_num_batched_tokens: 2048, ..Profile::H100_8B });
    engine.add(request(1, 10, 10)).unwrap();
    engine.add(request(2, 5000, 1)).unwrap();
    let ids: Vec<Vec<u64>> =
        run(&mut engine).iter().map(|step| step.1.iter().map(|token| token.id).collect()).collect();
    assert_eq!(ids[..4], [vec![1], vec![1], vec![1, 2], vec![1]]);
}

#[test]
fn a_shared_prefix_is_reused_in_whole_blocks_short_of_the_last_token() {
    let mut engine = Engine::new(Profile::H100_8B);
    let mut cached = |id| {
        engine.add(Request { hashes: vec![7, 8, 9], ..request(id, 192, 1) }).unwrap();
        run(&mut engine)[0].1[0].cached
    };
    assert_eq!([cached(1), cached(2)], [0, 128]);
}

#[test]
fn growth_preempts_the_newest_and_a_head_that_does_not_fit_blocks_the_queue() {
    let mut engine = Engine::new(Profile { kv_tokens: 1024, block_size: 16, ..Profile::H100_8B });
    for (id, prompt, output) in [(1, 400, 300), (2, 400, 300), (3, 600, 1), (4, 10, 1)] {
        engine.add(request(id, prompt, output)).unwrap();
    }
    let ended: Vec<u64> = run(&mut engine)
        .iter()
        .flat_map(|step| &step.1)
        .filter(|t| t.is_last)
        .map(|t| t.id)
        .collect();
    assert_eq!((ended, engine.counters.preemptions), (vec![1, 2, 3, 4], 1));
}

#[test]
fn random_traffic_with_aborts_leaks_no_block() {
    let mut random = StdRng::seed_from_u64(5);
    let mut engine = Engine::new(Profile {
        kv_tokens: 4096,
        block_size: 16,
        max_num_batched_tokens: 256,
        ..Profile::H100_8B
    });
    for id in 0..2000 {
        let (prompt, family) = (random.random_range(1..900), random.random_range(0..3));
        let hashes =
            (0..u64::from(prompt / 32)).map(|block| stable_hash((family, block, 0))).collect();
        engine.add(Request { id, prompt, output: random.random_range(1..200), hashes }).unwrap();
        for _ in 0..random.random_range(0..30) {
            engine.begin_step();
            engine.abort(random.random_range(0..=id * 3));
            engine.end_step(&mut Vec::new());
        }
    }
    run(&mut engine);
    assert!(engine.is_empty() && engine.counters.preemptions > 0 && engine.counters.cache_hits > 0);
    assert_eq!(engine.cache.free(), 256);
}
