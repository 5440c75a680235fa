//! Shares under contention, against a weighted max-min allocation worked out separately.

use std::collections::HashMap;

use anteroom_admission::*;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::rig::*;

const SLOTS: usize = 8;
/// The weighted tokens that a slot gets through in a second.
const SPEED: f64 = 2000.0;
const SECONDS: f64 = 400.0;

struct Sender {
    ask: Ask,
    weight: f64,
    /// As a part of capacity.
    demand: f64,
}

fn cost(ask: &Ask) -> f64 {
    (ask.prompt + 2 * ask.output) as f64
}

/// Progressive filling: raise a common level until the capacity is used.
fn max_min(demands: &[f64], weights: &[f64], capacity: f64) -> Vec<f64> {
    let at = |level: f64| {
        demands.iter().zip(weights).map(move |(demand, weight)| demand.min(level * weight))
    };
    let (mut low, mut high) = (0.0, capacity * 1000.0);
    for _ in 0..100 {
        let middle = (low + high) / 2.0;
        if at(middle).sum::<f64>() > capacity { high = middle } else { low = middle }
    }
    at(low).collect()
}

/// What each sender offered and what it was served.
fn contend(senders: &[Sender], tenants: &str, random: &mut StdRng) -> (Vec<f64>, Vec<f64>) {
    let mut rig = Rig::new(&format!(
        "pools: [{{name: p, backends: ['http://a'], max_concurrency_per_backend: {SLOTS}}}]\ntenants: [{tenants}]"
    ));
    let (mut offered, mut served) = (vec![0.0; senders.len()], vec![0.0; senders.len()]);
    let (mut asks, mut running) = (HashMap::new(), Vec::<(f64, Ticket)>::new());
    while rig.now < SECONDS {
        rig.pass(0.01);
        let mut started = Vec::new();
        for (index, sender) in senders.iter().enumerate() {
            if random.random_bool(0.01 * sender.demand * SLOTS as f64 * SPEED / cost(&sender.ask)) {
                offered[index] += cost(&sender.ask);
                // The limit overstates the output, so fairness rests on the correction.
                match rig.ask(Ask { output: sender.ask.output * 3, ..sender.ask }) {
                    Verdict::Run(grant) => {
                        started.push(*asks.entry(grant.ticket).insert_entry(index).key())
                    }
                    Verdict::Wait(ticket) => _ = asks.insert(ticket, index),
                    Verdict::Refuse(_) => {}
                }
            }
        }
        for (_, ticket) in running.extract_if(.., |(ends, _)| *ends <= rig.now).collect::<Vec<_>>()
        {
            let ask = senders[asks[&ticket]].ask;
            served[asks[&ticket]] += cost(&ask);
            rig.finish(ticket, ask.served());
        }
        started.extend(rig.events().iter().filter_map(|event| {
            if let Event::Run(grant) = event { Some(grant.ticket) } else { None }
        }));
        running.extend(
            started
                .into_iter()
                .map(|ticket| (rig.now + cost(&senders[asks[&ticket]].ask) / SPEED, ticket)),
        );
    }
    (offered, served)
}

/// The largest relative distance of a tenant from its max-min share. With `fifo` everyone is
/// sent under one key, where order is by arrival.
fn unfairness(seed: u64, fifo: bool) -> f64 {
    let mut random = StdRng::seed_from_u64(seed);
    let demands = [0.05, 0.3, 0.9, 2.0];
    let senders: Vec<Sender> = (0..demands.len())
        .map(|tenant| {
            let (prompt, output) = (random.random_range(300..1500), random.random_range(50..300));
            let ask = Ask { tenant: if fifo { 0 } else { tenant }, prompt, output, ..ASK };
            Sender { ask, weight: random.random_range(1..=4).into(), demand: demands[tenant] }
        })
        .collect();
    let tenants = senders.iter().enumerate().map(|(n, sender)| {
        format!("{{name: t{n}, weight: {}, keys: [{{name: k, KEY}}]}},", sender.weight)
    });
    let (offered, served) = contend(&senders, &tenants.collect::<String>(), &mut random);
    let weights: Vec<f64> = senders.iter().map(|sender| sender.weight).collect();
    let fair = max_min(&offered, &weights, served.iter().sum());
    served.iter().zip(fair).map(|(served, fair)| (served / fair - 1.0).abs()).fold(0.0, f64::max)
}

#[test]
fn shares_are_within_5_percent_of_weighted_max_min() {
    for seed in 0..12 {
        let distance = unfairness(seed, false);
        assert!(distance < 0.05, "seed {seed}: {distance}");
    }
}

#[test]
fn first_come_first_served_fails_the_same_test() {
    assert!((0..4).all(|seed| unfairness(seed, true) > 0.05));
}

#[test]
fn classes_are_strict_except_for_min_share() {
    let ask = Ask { prompt: 500, output: 100, ..ASK };
    let senders = ["interactive", "standard", "batch"].map(|class| Sender {
        ask: Ask { class, ..ask },
        weight: 1.0,
        demand: 2.0,
    });
    let (_, served) =
        contend(&senders, "{name: t, keys: [{name: k, KEY}]}", &mut StdRng::seed_from_u64(1));
    let shares: Vec<f64> = served.iter().map(|part| part / served.iter().sum::<f64>()).collect();
    assert!(shares[1] < 0.005 && (shares[2] - 0.05).abs() < 0.005, "{shares:?}");
}

#[test]
fn idle_time_earns_no_credit() {
    let mut rig = Rig::new(
        "pools: [{name: p, backends: ['http://a'], max_concurrency_per_backend: 1}]
tenants: [{name: a, keys: [{name: k, KEY}]}, {name: b, keys: [{name: k, KEY}]}]",
    );
    for _ in 0..100 {
        let ticket = rig.run(ASK);
        rig.finish(ticket, ASK.served());
    }
    let mut running = rig.run(ASK);
    let tenant_of: HashMap<Ticket, usize> =
        (0..20).map(|n| (rig.wait(Ask { tenant: n % 2, ..ASK }), n % 2)).collect();
    let next = |_| {
        rig.finish(running, ASK.served());
        let [Event::Run(grant)] = rig.events()[..] else { panic!() };
        running = grant.ticket;
        tenant_of[&running]
    };
    assert_eq!((0..10).map(next).sum::<usize>(), 5);
}
