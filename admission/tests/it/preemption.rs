use anteroom_admission::*;

use crate::rig::*;

const CHAT: Ask = Ask { class: "interactive", ..ASK };
const JOB: Ask = Ask { class: "batch", tenant: 1, output: 4000, ..ASK };

fn pool(settings: &str) -> String {
    format!(
        "pools: [{{name: p, {settings}}}]
tenants: [{{name: a, keys: [{{name: k, KEY}}]}}, {{name: b, keys: [{{name: k, KEY}}]}}]"
    )
}

fn slots(cap: u32) -> String {
    pool(&format!("backends: ['http://a'], max_concurrency_per_backend: {cap}"))
}

fn paced() -> String {
    pool("backends: ['http://a']")
}

fn exchange_summaries(rigs: &mut [&mut Rig]) {
    rigs.iter_mut().for_each(|rig| rig.pass(0.25));
    let all: Vec<_> = rigs.iter_mut().map(|rig| rig.admission.summarize(rig.now)).collect();
    for (at, rig) in rigs.iter_mut().enumerate() {
        let mut others = all.clone();
        let own = others.remove(at);
        rig.admission.apply_summaries(rig.now, &own, &others);
    }
}

impl Rig {
    fn engine_shows(&mut self, running: f64, waiting: f64) {
        let (running, waiting) = (Some(running), Some(waiting));
        let report = EngineReport { running, waiting, activity: self.now, ..Default::default() };
        self.admission.report(self.now, self.ids.pools[0], self.backends[0][0], report);
    }

    /// Runs a request that has streamed so many tokens.
    fn streaming(&mut self, ask: Ask, tokens: u64) -> Ticket {
        let ticket = self.run(ask);
        self.admission.progress(self.now, ticket, tokens);
        ticket
    }

    fn pause(&mut self, ticket: Ticket, kept: u64) {
        let verdict = self.admission.resume(self.now, ticket, Interruption::Revoked, kept);
        assert_eq!(verdict, Verdict::Wait(ticket));
    }

    fn started(&mut self) -> Vec<Ticket> {
        let run = |event| if let Event::Run(grant) = event { Some(grant.ticket) } else { None };
        self.events().into_iter().filter_map(run).collect()
    }
}

#[test]
fn the_shortest_gives_way_returns_first_and_pays_once() {
    let mut rig = Rig::new(&slots(2));
    let (_, short) = (rig.streaming(JOB, 900), rig.streaming(JOB, 20));
    rig.wait(Ask { tenant: 0, ..JOB });
    let chat = rig.wait(CHAT);
    assert_eq!(rig.events(), [Event::Revoke(short)]);
    rig.pause(short, 20);
    assert_eq!(rig.started(), [chat]);
    rig.finish(chat, CHAT.served());
    assert_eq!(rig.started(), [], "the slot is refilled at once");
    rig.pass(2.0);
    assert_eq!(rig.started(), [short]);
    rig.admission.progress(rig.now, short, 5);
    let paid = rig.finish(short, Ending::Interrupted(None));
    assert_eq!((paid.prompt, paid.output, paid.preemptions, paid.recomputed), (10, 25, 1, 30));
}

#[test]
fn another_victim_is_chosen_if_the_first_is_pinned_or_does_not_answer() {
    let mut rig = Rig::new(&slots(4));
    rig.streaming(Ask { resumable: false, ..JOB }, 1);
    let jobs = [10, 20, 30].map(|tokens| rig.streaming(JOB, tokens));
    rig.wait(CHAT);
    assert_eq!(rig.events(), [Event::Revoke(jobs[0])]);
    rig.admission.pin(rig.now, jobs[0]);
    assert_eq!(rig.events(), [Event::Revoke(jobs[1])]);
    rig.pass(0.4);
    assert_eq!(rig.events(), [Event::Revoke(jobs[2])]);
}

#[test]
fn a_higher_class_with_no_queue_is_not_refused_while_lower_work_can_give_way() {
    let mut rig = Rig::new(&slots(2).replace("name: p,", "name: p, max_queue: 0,"));
    let jobs = [1, 2].map(|tokens| rig.streaming(JOB, tokens));
    let chats = [rig.wait(CHAT), rig.wait(CHAT)];
    assert_eq!(rig.refused(CHAT).reason, Reason::QueueFull);
    jobs.into_iter().for_each(|job| rig.pause(job, 1));
    assert_eq!(rig.started(), chats);
}

#[test]
fn nothing_is_cut_in_dry_run_or_in_a_class_that_is_not_preemptible() {
    let classes = "classes: [{name: interactive, queue_timeout: 2s},
      {name: batch, queue_timeout: 2m, best_effort: true, preemptible: false}]";
    for first_line in ["mode: dry-run", classes] {
        let mut rig = Rig::new(&format!("{first_line}\n{}", slots(1)));
        rig.streaming(JOB, 1);
        rig.ask(CHAT);
        rig.pass(1.0);
        assert_eq!(rig.events(), []);
    }
}

#[test]
fn a_pause_is_bounded_and_what_was_delivered_is_still_paid_for() {
    let mut rig = Rig::new(&slots(1));
    let job = rig.streaming(JOB, 7);
    rig.wait(CHAT);
    rig.pause(job, 7);
    rig.events();
    rig.pass(119.0);
    assert_eq!(rig.events(), []);
    rig.pass(2.0);
    assert!(
        matches!(rig.events()[..], [Event::Refuse(_, it)] if it.reason == Reason::QueueTimeout)
    );
    rig.reload(&slots(1).replace("name: b", "name: c"));
    let paid = rig.finish(job, Ending::Interrupted(None));
    assert_eq!((paid.requests, paid.prompt, paid.output), (1, 10, 7));
}

#[test]
fn a_request_near_the_end_of_its_pause_takes_the_place_of_its_own_class() {
    let mut rig = Rig::new(&slots(2));
    let (long, short) = (rig.streaming(JOB, 900), rig.streaming(JOB, 20));
    rig.wait(CHAT);
    rig.pause(short, 20);
    rig.events();
    rig.pass(80.0);
    assert_eq!(rig.events(), [Event::Revoke(long)]);
    rig.pause(long, 900);
    assert_eq!(rig.started(), [short]);
}

#[test]
fn a_quick_rhythm_of_chats_does_not_cut_a_request_again_and_again() {
    let mut rig = Rig::new(&slots(1));
    let job = rig.streaming(JOB, 100);
    for _ in 0..20 {
        let chat = match rig.ask(CHAT) {
            Verdict::Run(grant) => grant.ticket,
            Verdict::Wait(ticket) => {
                rig.pause(job, 100);
                ticket
            }
            refused => panic!("{refused:?}"),
        };
        rig.pass(0.5);
        rig.finish(chat, CHAT.served());
        rig.pass(0.1);
        rig.events();
    }
    assert!(rig.finish(job, Ending::Interrupted(None)).preemptions <= 3);
}

#[test]
fn work_that_cannot_be_cut_leaves_free_what_a_higher_class_lately_needed() {
    let mut rig = Rig::new(&slots(5));
    [rig.run(CHAT), rig.run(CHAT)].into_iter().for_each(|it| _ = rig.finish(it, Ending::Unsent));
    rig.pass(60.0);
    let pinned = Ask { resumable: false, ..JOB };
    (0..2).for_each(|_| _ = rig.streaming(pinned, 1));
    let third = rig.wait(pinned);
    rig.pass(61.0);
    assert_eq!(rig.started(), [third]);
}

#[test]
fn a_request_that_turns_out_uncuttable_leaves_room_when_it_starts_again() {
    let mut rig = Rig::new(&slots(2));
    rig.streaming(Ask { resumable: false, ..JOB }, 1);
    let job = rig.run(JOB);
    rig.admission.cannot_continue(rig.now, job);
    let chat = rig.wait(CHAT);
    rig.pause(job, 0);
    rig.finish(chat, CHAT.served());
    rig.pass(30.0);
    assert_eq!(rig.started(), [chat]);
}

#[test]
fn a_failed_leg_moves_to_another_backend_and_a_cut_one_returns_to_its_cache() {
    let mut rig =
        Rig::new(&pool("backends: ['http://a', 'http://b'], max_concurrency_per_backend: 8"));
    let ticket = rig.streaming(Ask { prompt: 3000, ..JOB }, 50);
    let [a, b] = rig.backends[0][..] else { panic!() };
    let resume = |rig: &mut Rig, why| match rig.admission.resume(rig.now, ticket, why, 50) {
        Verdict::Run(grant) => Ok(grant.backend),
        other => Err(other),
    };
    assert_eq!(resume(&mut rig, Interruption::BackendFailed), Ok(b));
    rig.admission.progress(rig.now, ticket, 1);
    assert_eq!(resume(&mut rig, Interruption::Revoked), Ok(b));
    rig.admission.set_health(rig.now, rig.ids.pools[0], a, Health::Down);
    assert_eq!(resume(&mut rig, Interruption::BackendFailed), Ok(b));
    rig.admission.set_health(rig.now, rig.ids.pools[0], b, Health::Down);
    let refused = resume(&mut rig, Interruption::BackendFailed);
    assert!(matches!(refused, Err(Verdict::Refuse(it)) if it.reason == Reason::NoBackend));
    assert_eq!(rig.finish(ticket, Ending::Unsent).continuations, 3);
}

#[test]
fn under_a_shared_cap_the_freed_slot_goes_to_the_higher_class_on_the_other_gateway() {
    let [mut chats, mut jobs] = [0, 1].map(|_| Rig::new(&slots(2)));
    let exchange = |a: &mut Rig, b: &mut Rig| exchange_summaries(&mut [a, b]);
    let announce = |rig: &mut Rig, free| {
        let scope = CapScope::Backend(rig.ids.pools[0], rig.backends[0][0]);
        rig.admission.set_free_slots(rig.now, scope, Some(free));
    };
    let (_, short) = (jobs.streaming(JOB, 900), jobs.streaming(JOB, 20));
    exchange(&mut chats, &mut jobs);
    announce(&mut chats, 0);
    let chat = chats.wait(CHAT);
    exchange(&mut chats, &mut jobs);
    assert_eq!(jobs.events(), [Event::Revoke(short)]);
    jobs.pause(short, 20);
    announce(&mut jobs, 1);
    announce(&mut chats, 1);
    assert_eq!((jobs.events(), chats.started()), (vec![], vec![chat]));
    exchange(&mut chats, &mut jobs);
    assert_eq!(jobs.events(), []);
    chats.finish(chat, CHAT.served());
    (0..10).for_each(|_| exchange(&mut chats, &mut jobs));
    assert_eq!(jobs.started(), [short]);
}

#[test]
fn a_chat_in_the_engines_queue_cuts_before_it_is_overdue_and_the_next_cuts_at_once() {
    let (mut rig, label) = (Rig::new(&paced()), Ask { output: 1, ..CHAT });
    let (_, short) = (rig.streaming(JOB, 900), rig.streaming(JOB, 20));
    let chat = rig.run(label);
    assert!(rig.admission.wants_reports(rig.ids.pools[0]));
    rig.pass(0.09);
    rig.engine_shows(2.0, 1.0);
    rig.pass(0.02);
    assert_eq!(rig.events(), [Event::Revoke(short)]);
    rig.finish(short, Ending::Interrupted(None));
    rig.finish(chat, label.served());
    rig.pass(60.0);
    let short = rig.streaming(JOB, 20);
    rig.ask(label);
    rig.pass(0.001);
    assert_eq!(rig.events(), [Event::Revoke(short)]);
    rig.pause(short, 20);
}

#[test]
fn work_that_cannot_be_cut_does_not_queue_in_the_engine_for_a_running_chats_slot() {
    let (mut rig, pinned) = (Rig::new(&paced()), Ask { resumable: false, ..JOB });
    let jobs = [1, 1, 1].map(|tokens| rig.streaming(pinned, tokens));
    let chat = rig.run(CHAT);
    rig.pass(0.09);
    rig.engine_shows(3.0, 1.0);
    rig.pass(0.02);
    (0..3).for_each(|_| _ = rig.wait(pinned));
    jobs.into_iter().for_each(|job| _ = rig.finish(job, Ending::Interrupted(None)));
    rig.admission.progress(rig.now, chat, 1);
    let mut started = 0;
    for _ in 0..20 {
        for job in rig.started() {
            rig.admission.progress(rig.now, job, 1);
            started += 1;
        }
        rig.pass(0.1);
    }
    assert_eq!(started, 2);
}

#[test]
fn a_cheap_stream_fills_every_gap_between_rare_chats() {
    let mut rig = Rig::new(&slots(1));
    let job = rig.streaming(JOB, 100);
    for _ in 0..10 {
        let chat = rig.wait(CHAT);
        assert_eq!(rig.events(), [Event::Revoke(job)]);
        rig.pause(job, 100);
        rig.pass(0.1);
        rig.finish(chat, Ending::Interrupted(None));
        rig.pass(0.2);
        assert_eq!(rig.started(), [chat, job]);
        rig.admission.progress(rig.now, job, 50);
        rig.pass(2.7);
    }
}

#[test]
fn short_jobs_pass_a_long_prompt_that_is_held() {
    let mut rig = Rig::new(&slots(8));
    rig.streaming(CHAT, 1);
    let long = rig.wait(Ask { prompt: 100_000, ..JOB });
    for tenant in [0, 1] {
        rig.pass(0.1);
        rig.streaming(Ask { tenant, ..JOB }, 1);
    }
    assert!(!rig.started().contains(&long));
}

#[test]
fn a_body_too_large_for_the_queue_evicts_no_waiter() {
    let mut rig = Rig::new(&slots(1).replace("name: p,", "name: p, max_queue_bytes: 1000,"));
    let job = rig.streaming(JOB, 1);
    rig.wait(JOB);
    rig.wait(Ask { bytes: 2000, ..CHAT });
    assert_eq!(rig.events(), [Event::Revoke(job)]);
}

#[test]
fn the_parts_of_a_large_call_take_turns_with_other_tenants() {
    let mut rig = Rig::new(&slots(1));
    let call = rig.run(Ask { prompt: 10_000, output: 1, parts: 10, reply: Reply::Whole, ..JOB });
    let small = Ask { tenant: 0, prompt: 600, output: 1, ..JOB };
    let others = [(); 3].map(|()| rig.wait(small));
    let verdict = rig.admission.resume(rig.now, call, Interruption::PartDone, 0);
    assert_eq!(verdict, Verdict::Wait(call));
    for other in &others[..2] {
        assert_eq!(rig.started(), [*other]);
        rig.finish(*other, small.served());
    }
    assert_eq!(rig.started(), [call]);
}

#[test]
fn a_stall_of_the_gateway_cuts_nothing() {
    let mut rig = Rig::new(&paced());
    rig.streaming(JOB, 20);
    rig.run(CHAT);
    rig.now += 2.0;
    rig.admission.tick(rig.now);
    assert_eq!(rig.events(), []);
}

#[test]
fn each_gateway_cuts_only_its_share() {
    let [mut chats, mut a, mut b] = [0, 1, 2].map(|_| Rig::new(&slots(8)));
    for rig in [&mut a, &mut b] {
        (1..=4).for_each(|tokens| _ = rig.streaming(JOB, tokens));
    }
    exchange_summaries(&mut [&mut chats, &mut a, &mut b]);
    let scope = CapScope::Backend(chats.ids.pools[0], chats.backends[0][0]);
    chats.admission.set_free_slots(chats.now, scope, Some(0));
    (0..4).for_each(|_| _ = chats.wait(CHAT));
    exchange_summaries(&mut [&mut chats, &mut a, &mut b]);
    assert_eq!([a.events().len(), b.events().len()], [2, 2]);
}
