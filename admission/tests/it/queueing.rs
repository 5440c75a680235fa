use anteroom_admission::*;

use crate::rig::*;

fn one_slot(pool: &str) -> String {
    format!(
        "pools: [{{name: p, backends: ['http://a'], max_concurrency_per_backend: 1, {pool}}}]
tenants: [{{name: a, keys: [{{name: k, KEY}}]}}, {{name: b, keys: [{{name: k, KEY}}]}}]"
    )
}

fn refusals(rig: &mut Rig) -> Vec<(Ticket, Reason)> {
    let refusal = |event| match event {
        Event::Refuse(ticket, refusal) => (ticket, refusal.reason),
        other => panic!("{other:?}"),
    };
    rig.events().into_iter().map(refusal).collect()
}

#[test]
fn a_full_queue_drops_the_newest_of_the_heaviest_tenant_in_the_lowest_class() {
    let mut rig = Rig::new(&one_slot("max_queue: 4"));
    rig.run(ASK);
    let batch = rig.wait(Ask { tenant: 1, class: "batch", ..ASK });
    let heavy = [rig.wait(ASK), rig.wait(ASK), rig.wait(ASK)];
    rig.wait(Ask { tenant: 1, ..ASK });
    rig.wait(Ask { tenant: 1, ..ASK });
    assert_eq!(refusals(&mut rig), [(batch, Reason::QueueFull), (heavy[2], Reason::QueueFull)]);
    assert_eq!(rig.refused(ASK).reason, Reason::QueueFull);
}

#[test]
fn a_tenant_loses_its_newest_waiter_whichever_key_it_has() {
    let two_keys = "{name: a, keys: [{name: other, KEY}, ";
    let mut rig = Rig::new(&one_slot("max_queue: 4").replace("{name: a, keys: [", two_keys));
    rig.run(ASK);
    let waiters = [0, 1, 0, 1].map(|key| rig.wait(Ask { key, class: "batch", ..ASK }));
    for newest in waiters.into_iter().rev() {
        rig.wait(Ask { tenant: 1, ..ASK });
        assert_eq!(refusals(&mut rig), [(newest, Reason::QueueFull)]);
    }
}

#[test]
fn a_new_tenant_does_not_inherit_what_a_removed_one_used() {
    let with = |name: &str| one_slot("max_queue: 4").replace("name: a,", &format!("name: {name},"));
    let mut rig = Rig::new(&with("a"));
    let ticket = rig.run(ASK);
    rig.reload(&with("c"));
    rig.finish(ticket, Ending::Served(Some(Usage { prompt: 900_000, output: 1, cached: None })));
    rig.reload(&with("c"));
    rig.reload(&with("d"));
    let running = rig.run(Ask { tenant: 1, ..ASK });
    rig.wait(Ask { tenant: 1, ..ASK });
    let newcomer = rig.wait(ASK);
    rig.finish(running, ASK.served());
    assert!(matches!(rig.events()[..], [Event::Run(grant)] if grant.ticket == newcomer));
}

#[test]
fn the_queue_is_bounded_in_bytes() {
    let mut rig = Rig::new(&one_slot("max_queue_bytes: 1000"));
    rig.run(Ask { bytes: 5000, ..ASK });
    rig.wait(Ask { bytes: 600, ..ASK });
    assert_eq!(rig.refused(Ask { bytes: 600, ..ASK }).reason, Reason::QueueFull);
    rig.wait(Ask { bytes: 400, ..ASK });
}

#[test]
fn retry_after_follows_the_measured_service_time_and_differs_for_each_client() {
    for seconds in [3.0, 11.0] {
        let mut rig = Rig::new(&one_slot("max_queue: 0"));
        for _ in 0..5 {
            let ticket = rig.run(ASK);
            for _ in 0..ASK.output {
                rig.pass(seconds / ASK.output as f64);
                rig.admission.progress(rig.now, ticket, 1);
            }
            rig.finish(ticket, ASK.served());
        }
        rig.run(ASK);
        rig.pass(1.0);
        for turn in [1.0, 2.0, 3.0] {
            let told = rig.refused(ASK).retry_after;
            assert!(
                (told / (turn * seconds - 1.0) - 1.0).abs() < 0.1,
                "{told} for turn {turn} of {seconds} s"
            );
        }
    }
}

#[test]
fn waiters_held_by_their_own_cap_are_not_demand() {
    let mut rig =
        Rig::new(&one_slot("").replace("{name: a,", "{name: a, limits: {max_concurrency: 2},"));
    rig.run(ASK);
    (0..5).for_each(|_| _ = rig.wait(ASK));
    let class = &rig.admission.signals()[0].classes[1];
    assert_eq!((class.queue_depth, class.held, class.waiting_tokens), (1, 4, 10.0));
}

#[test]
fn a_reload_refuses_only_the_waiters_whose_key_is_gone() {
    let mut rig = Rig::new(&one_slot(""));
    let running = rig.run(ASK);
    let (gone, kept) = (rig.wait(ASK), rig.wait(Ask { tenant: 1, ..ASK }));
    rig.reload(&one_slot("").replace("name: a", "name: c"));
    assert_eq!(refusals(&mut rig), [(gone, Reason::KeyRemoved)]);
    rig.finish(running, ASK.served());
    assert!(matches!(rig.events()[..], [Event::Run(grant)] if grant.ticket == kept));
}

#[test]
fn a_padded_body_cannot_push_others_out() {
    let mut rig = Rig::new(&one_slot("max_queue_bytes: 1000000"));
    rig.run(ASK);
    (0..5).for_each(|_| _ = rig.wait(Ask { prompt: 500, bytes: 2000, ..ASK }));
    assert_eq!(rig.refused(Ask { tenant: 1, bytes: 999_000, ..ASK }).reason, Reason::QueueFull);
    assert_eq!(rig.events(), []);
}

#[test]
fn waiters_held_by_their_own_cap_take_at_most_half_the_queue() {
    let mut rig = Rig::new(
        &one_slot("max_queue: 4").replace("{name: a,", "{name: a, limits: {max_concurrency: 1},"),
    );
    rig.run(ASK);
    (0..2).for_each(|_| _ = rig.wait(ASK));
    assert_eq!(rig.refused(ASK).reason, Reason::Concurrency);
    rig.wait(Ask { tenant: 1, class: "batch", ..ASK });
}

#[test]
fn a_reload_keeps_who_has_had_how_much() {
    let mut rig = Rig::new(&one_slot(""));
    let heavy = Ask { prompt: 100_000, ..ASK };
    let running = rig.run(heavy);
    rig.wait(ASK);
    let light = rig.wait(Ask { tenant: 1, ..ASK });
    rig.reload(&one_slot("max_queue: 50"));
    rig.finish(running, heavy.served());
    assert!(matches!(rig.events()[..], [Event::Run(grant)] if grant.ticket == light));
}

/// 200 backends with one slot each, the requests that fill them, and so many waiters.
fn large_pool(waiters: usize) -> (Rig, Vec<Ticket>, Vec<Ticket>) {
    let backends: Vec<_> = (0..200).map(|n| format!("'http://b{n}'")).collect();
    let classes =
        "classes: [{name: urgent, queue_timeout: 2s}, {name: standard, queue_timeout: 10s}]\n";
    let pool = one_slot("max_queue: 1000").replace("'http://a'", &backends.join(","));
    let mut rig = Rig::new(&format!("{classes}{pool}"));
    let running = (0..200).map(|_| rig.run(ASK)).collect();
    let waiting = (0..waiters).map(|_| rig.wait(ASK)).collect();
    (rig, running, waiting)
}

fn started(rig: &mut Rig) -> Vec<Ticket> {
    let grant = |event| match event {
        Event::Run(grant) => grant.ticket,
        other => panic!("{other:?}"),
    };
    rig.events().into_iter().map(grant).collect()
}

#[test]
fn a_long_queue_in_a_large_pool_rests_for_milliseconds_and_then_fills_every_freed_slot() {
    let (mut rig, running, waiting) = large_pool(300);
    running[..4].iter().for_each(|&ticket| _ = rig.finish(ticket, ASK.served()));
    assert_eq!(started(&mut rig), []);
    rig.pass(0.01);
    assert_eq!(started(&mut rig), waiting[..4]);

    rig.pass(0.05);
    rig.finish(running[4], ASK.served());
    assert_eq!(started(&mut rig), [waiting[4]]);
}

#[test]
fn a_short_queue_never_rests() {
    let (mut rig, running, waiting) = large_pool(1);
    running[..2].iter().for_each(|&ticket| _ = rig.finish(ticket, ASK.served()));
    assert_eq!(started(&mut rig), waiting);
    rig.run(ASK);
}

#[test]
fn a_higher_class_does_not_wait_for_the_rest_of_a_lower() {
    let (mut rig, running, _) = large_pool(300);
    let urgent = rig.wait(Ask { class: "urgent", ..ASK });
    rig.finish(running[0], ASK.served());
    assert_eq!(started(&mut rig), [urgent]);
}
