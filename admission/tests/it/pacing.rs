//! Pacing does not refuse or delay what the engine could serve in time, and says why it holds back.

use anteroom_admission::*;

use crate::engine::*;
use crate::rig::*;

const OBJECTIVES: &str = "objectives: {ttft: 3s, inter_token: 60ms}";
const HASTY: &str = "{name: standard, queue_timeout: 2s}";
const PATIENT: &str = "{name: standard, queue_timeout: 10m}";
const CHAT: Ask = Ask { prompt: 200, output: 200, ..ASK };
const UNSTREAMED: Ask = Ask { reply: Reply::Whole, ..CHAT };

fn with_and_without_metrics(speed: Speed) -> [Speed; 2] {
    [true, false].map(|has_metrics| Speed { has_metrics, ..speed })
}

/// Sends `count` requests, one every `gap`, and returns how many did not start at once.
fn delayed(bench: &mut Bench, count: usize, gap: f64, ask: impl Fn(usize) -> Ask) -> usize {
    let is_delayed = |&n: &usize| {
        bench.run_for(gap);
        !bench.ask(ask(n))
    };
    (0..count).filter(is_delayed).count()
}

fn bottleneck(bench: &Bench) -> Option<Bottleneck> {
    bench.rig.admission.signals()[0].bottleneck
}

#[test]
fn a_silent_stream_gets_nobody_refused() {
    for speed in with_and_without_metrics(GPU) {
        let mut bench = Bench::new(speed, OBJECTIVES, HASTY);
        delayed(&mut bench, 5, 0.5, |_| CHAT);
        bench.ask(Ask { reply: Reply::Silent, output: 3000, ..CHAT });
        let other = |_| Ask { tenant: 1, ..CHAT };
        // With no metrics, it takes a later request's first token to show that there is no queue.
        delayed(&mut bench, if speed.has_metrics { 0 } else { 6 }, 0.2, other);
        assert_eq!((delayed(&mut bench, 100, 0.2, other), bench.refusals), (0, vec![]));
    }
}

#[test]
fn streams_of_which_half_or_all_are_silent_are_all_served() {
    for (speed, every) in with_and_without_metrics(GPU).into_iter().flat_map(|s| [(s, 1), (s, 2)]) {
        let mut bench = Bench::new(speed, OBJECTIVES, HASTY);
        let ask = |n| if n % every == 0 { Ask { reply: Reply::Silent, ..CHAT } } else { CHAT };
        delayed(&mut bench, 100, 0.1, ask);
        assert_eq!(delayed(&mut bench, 200, 0.1, ask), 0, "{} {every}", speed.has_metrics);
        assert_eq!(bench.refusals, []);
    }
}

#[test]
fn a_flood_waits_in_the_gateway_and_not_in_the_engine() {
    for (speed, ask) in with_and_without_metrics(Speed { slots: 8, ..GPU })
        .into_iter()
        .flat_map(|speed| [(speed, CHAT), (speed, UNSTREAMED)])
    {
        let mut bench = Bench::new(speed, "", PATIENT);
        let mut queues = Vec::new();
        // 64 clients, each of which sends its next request when it has its reply.
        while bench.served < 400 {
            (bench.rig.admission.outstanding()..64).for_each(|_| _ = bench.ask(ask));
            bench.run_for(0.1);
            queues.extend((bench.served > 64).then_some(bench.engine_queue()));
        }
        let case = format!("{} {:?}", speed.has_metrics, ask.reply);
        queues.dedup();
        assert!(queues.iter().all(|&queue| queue <= 2), "{case}: {queues:?}");
        let least = 400.0 / 8.0 * 200.0 * (GPU.step + 8.0 * GPU.sequence);
        assert!(bench.rig.now < 1.05 * least, "{case}: {} against {least}", bench.rig.now);
    }
}

#[test]
fn waiters_at_half_their_time_do_not_flood_a_cold_engine_that_already_queues() {
    let speed = Speed { slots: 2, step: 0.05, prefill: 2e-3, ..GPU };
    let mut bench = Bench::new(speed, "objectives: {ttft: 2500ms}", PATIENT);
    let queues = (0..100).map(|_| {
        bench.ask(Ask { output: 20, ..CHAT });
        bench.run_for(0.05);
        bench.engine_queue()
    });
    let longest = queues.max().unwrap();
    assert!(longest <= 4, "{longest}");
}

#[test]
fn a_burst_that_the_engine_can_run_in_time_loses_nothing() {
    for speed in
        [GPU, Speed { prefill: 7e-5, ..GPU }].into_iter().flat_map(with_and_without_metrics)
    {
        for ask in [CHAT, UNSTREAMED] {
            let mut bench = Bench::new(speed, OBJECTIVES, HASTY);
            (0..96).for_each(|_| _ = bench.ask(ask));
            let direct = 200.0 * (GPU.step + 96.0 * GPU.sequence) + 96.0 * 200.0 * speed.prefill;
            let took = bench.drain();
            assert_eq!(
                bench.served,
                96,
                "{} {:?} {:?}",
                speed.has_metrics,
                ask.reply,
                bench.refusals.first()
            );
            assert!(took < 1.1 * direct, "{} {:?}: {took} {direct}", speed.has_metrics, ask.reply);
        }
    }
}

#[test]
fn with_no_objectives_a_burst_on_two_slots_waits_and_keeps_them_busy() {
    let cpu = Speed { slots: 2, step: 0.05, sequence: 0.01, prefill: 5e-3, ..GPU };
    for speed in with_and_without_metrics(cpu) {
        for reply in [Reply::Streamed, Reply::Whole] {
            let mut bench = Bench::new(speed, "", PATIENT);
            (0..40).for_each(|_| _ = bench.ask(Ask { prompt: 40, output: 40, reply, ..ASK }));
            let direct = 20.0 * 40.0 * 0.07 + 40.0 * 40.0 * cpu.prefill;
            let took = bench.drain();
            assert_eq!(bench.served, 40);
            assert!(took < 1.1 * direct, "{} {reply:?}: {took} {direct}", speed.has_metrics);
        }
    }
}

#[test]
fn an_engine_does_not_idle_while_refused_clients_sleep() {
    let cpu = Speed { slots: 2, step: 0.05, sequence: 0.01, prefill: 5e-3, ..GPU };
    for (speed, timeout) in [(cpu, "10s"), (Speed { slots: 8, ..GPU }, "2s")] {
        for reply in [Reply::Streamed, Reply::Whole] {
            let classes = format!("{{name: standard, queue_timeout: {timeout}}}");
            let [(took, served), (direct, all)] = [classes.as_str(), PATIENT].map(|classes| {
                let mut bench = Bench::new(speed, "", classes);
                let ask = Ask { prompt: 40, output: 40, reply, retries: 2, ..ASK };
                (0..20 * speed.slots).for_each(|_| _ = bench.ask(ask));
                (bench.drain(), bench.served)
            });
            assert!(served == all && took < 1.1 * direct, "{timeout} {reply:?}: {took} {served}");
        }
    }
}

#[test]
fn a_prompt_that_the_engine_rejects_costs_nothing() {
    let mut bench = Bench::new(GPU, OBJECTIVES, HASTY);
    delayed(&mut bench, 20, 0.2, |_| CHAT);
    let huge = bench.rig.run(Ask { prompt: 300_000, ..CHAT });
    bench.run_for(0.021);
    bench.rig.finish(huge, Ending::Rejected);
    assert!(bench.ask(CHAT));
    assert_eq!(delayed(&mut bench, 20, 0.2, |_| CHAT), 0);
}

#[test]
fn a_prompt_larger_than_the_kv_cache_does_not_hold_up_the_queue() {
    let mut bench = Bench::new(Speed { has_metrics: false, ..GPU }, OBJECTIVES, HASTY);
    bench.state_kv_tokens(100_000.0);
    bench.ask(CHAT);
    bench.rig.run(Ask { prompt: 300_000, ..CHAT });
}

#[test]
fn a_stall_of_the_gateway_is_not_put_down_to_the_engine() {
    for speed in with_and_without_metrics(GPU) {
        for ask in [CHAT, UNSTREAMED] {
            let mut bench = Bench::new(speed, OBJECTIVES, HASTY);
            delayed(&mut bench, 200, 0.1, |_| ask);
            let capacity = |bench: &Bench| bench.rig.admission.signals()[0].capacity.unwrap();
            let before = capacity(&bench);
            bench.freeze_gateway_for(5.0);
            bench.run_for(0.1);
            assert!(capacity(&bench) > 0.9 * before, "{} of {before}", capacity(&bench));
            assert_eq!(delayed(&mut bench, 100, 0.1, |_| ask), 0);
        }
    }
}

#[test]
fn a_closed_gate_names_its_bottleneck_in_the_signals_and_in_refusals() {
    let cases = [
        (Bottleneck::Slots, Speed { slots: 4, ..GPU }, CHAT),
        (Bottleneck::StepTime, Speed { sequence: 4e-3, ..GPU }, Ask { prompt: 1, ..CHAT }),
        (Bottleneck::Prefill, GPU, Ask { prompt: 20_000, output: 20, ..CHAT }),
    ];
    for (expected, speed, ask) in cases {
        let mut bench = Bench::new(speed, OBJECTIVES, HASTY);
        let mut seen = Vec::new();
        for _ in 0..900 {
            (0..3).for_each(|_| _ = bench.ask(ask));
            seen.extend(bottleneck(&bench).map(Some));
            bench.run_for(0.1);
        }
        let refused: Vec<_> = bench.refusals.iter().map(|refusal| refusal.bottleneck).collect();
        for named in [seen, refused] {
            let right = named.iter().filter(|&&named| named == Some(expected)).count();
            assert!(2 * right > named.len(), "{expected:?}: {right} of {}", named.len());
        }
    }
}

#[test]
fn room_is_unproven_at_first_and_an_overfilled_engine_is_named_as_such() {
    let mut bench = Bench::new(Speed { slots: 2, ..GPU }, "", PATIENT);
    (0..50).for_each(|_| _ = bench.ask(UNSTREAMED));
    assert_eq!(bottleneck(&bench), Some(Bottleneck::Unproven));
    bench.run_for(1.2);
    assert_eq!(bottleneck(&bench), Some(Bottleneck::EngineQueue));
}

#[test]
fn a_request_waits_for_room_in_the_kv_cache() {
    let mut bench = Bench::new(Speed { has_metrics: false, ..GPU }, "", PATIENT);
    bench.state_kv_tokens(10_000.0);
    let started = [0; 3].map(|_| bench.ask(Ask { prompt: 4000, ..CHAT }));
    assert_eq!((started, bottleneck(&bench)), ([true, true, false], Some(Bottleneck::KvCache)));
    bench.drain();
    assert_eq!(bench.served, 3);
}

#[test]
fn the_kv_cache_that_other_clients_leave_free_can_be_used() {
    let mut bench = Bench::new(Speed { has_metrics: false, ..GPU }, "", PATIENT);
    bench.ask(CHAT);
    for scrape in 0..20 {
        bench.run_for(0.1);
        bench.report(EngineReport {
            running: Some(20.0),
            waiting: Some(0.0),
            kv_usage: Some(0.5),
            kv_tokens: Some(100_000.0),
            activity: scrape.into(),
        });
    }
    let started = [0; 2].map(|_| bench.ask(Ask { prompt: 30_000, ..CHAT }));
    assert_eq!((started, bottleneck(&bench)), ([true, false], Some(Bottleneck::KvCache)));
}

#[test]
fn a_class_is_paced_to_its_own_objective_and_keeps_the_rest_of_the_pool_s() {
    let classes = "{name: standard, queue_timeout: 2s},
        {name: loose, queue_timeout: 2s, objectives: {inter_token: 200ms}}";
    for (at, class, objective) in [(0, "standard", 0.06), (1, "loose", 0.2)] {
        let mut bench = Bench::new(Speed { sequence: 2e-3, ..GPU }, OBJECTIVES, classes);
        delayed(&mut bench, 2000, 0.02, |_| Ask { class, output: 50, ..CHAT });
        let signals = &bench.rig.admission.signals()[0].classes[at];
        let gaps = &signals.totals.inter_token;
        let mean = gaps.sum / gaps.count() as f64;
        assert!((0.5 * objective..objective).contains(&mean), "{class}: {mean}");
        assert_eq!(signals.ttft_objective, Some(3.0));
    }
}

#[test]
fn a_class_s_own_ttft_is_its_deadline() {
    let classes = "{name: standard, queue_timeout: 10s, objectives: {ttft: 500ms}}";
    let mut bench =
        Bench::new(GPU, &format!("max_concurrency_per_backend: 1, {OBJECTIVES}"), classes);
    bench.ask(Ask { output: 2000, ..CHAT });
    bench.run_for(1.0);
    bench.ask(CHAT);
    bench.run_for(0.5);
    assert!(matches!(bench.refusals[..], [Refusal { reason: Reason::Overloaded, .. }]));
}
