//! The joint decision against a model of a cluster, in which pods take time to shut down and
//! the scheduler preempts.

mod scheduler;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::Demand;

const DRAIN: Seconds = 5.0;

#[derive(Default)]
struct Rig {
    allocator: Allocator,
    now: Seconds,
    /// Each node's GPUs, and last a quota that all pools share.
    sizes: Vec<f64>,
    pools: Vec<Pool>,
    /// What removed replicas hold, and until when.
    draining: Vec<(Holding, Seconds)>,
    /// Each move's giver and taker.
    moves: Vec<(usize, usize)>,
    limits: Vec<Option<Limit>>,
    evictions: u32,
    /// A pool, and the most replicas that the scheduler places for it whatever is free.
    hidden_limit: Option<(usize, usize)>,
    startup: Seconds,
}

fn demand(replicas: f64, requests_each: f64) -> Demand {
    Demand { least: 0.97 * replicas, most: 1.03 * replicas, requests_each }
}

impl Rig {
    fn new(nodes: &[f64], quota: f64) -> Self {
        Self { sizes: [nodes, &[quota]].concat(), ..Self::default() }
    }

    /// Adds a pool whose replicas are `pods` pods of `gpus` each.
    fn pool(&mut self, priority: i32, min_replicas: u32, pods: u32, gpus: f64) -> &mut Self {
        let need = |resource, amount| Need { resource, amount, preemptible: 0.0 };
        let (quota, all) = (self.sizes.len() - 1, f64::from(pods) * gpus);
        let nodes = (0..quota).map(|node| vec![need(node, gpus)]).collect();
        self.pools.push(Pool {
            name: self.pools.len().to_string(),
            priority,
            gpus: all,
            min_replicas,
            wanted: min_replicas,
            ceiling: u32::MAX,
            pods: vec![PodKind { count: pods, nodes }],
            quotas: vec![need(quota, all)],
            ..Pool::default()
        });
        self
    }

    /// Sets a pool's lasting demand, in replicas that each serve `each` requests a second.
    fn load(&mut self, at: usize, interactive: f64, best_effort: f64, each: f64) -> &mut Self {
        let (pool, total) = (&mut self.pools[at], interactive + best_effort);
        let [needed, wanted] = [interactive, total].map(|load| (load / 0.9).ceil() as u32);
        pool.wanted = wanted.max(pool.min_replicas);
        pool.forecast = Forecast {
            interactive: needed,
            lasting: needed,
            interactive_demand: demand(interactive, each),
            total_demand: demand(total, each),
            startup: self.startup,
        };
        self
    }

    fn supply(&self) -> supply::Supply {
        let sizes = self.sizes.iter().map(|&free| Resource { free, releasing: 0.0 });
        let mut supply = supply::Supply(sizes.collect());
        for pool in &self.pools {
            pool.placed.iter().chain([&pool.partly_placed]).for_each(|held| supply.take(held));
            supply.take(&[(self.sizes.len() - 1, pool.gpus * pool.placed.len() as f64)]);
        }
        for (holding, _) in &self.draining {
            supply.take(holding);
            supply.release(holding);
        }
        supply
    }

    fn run(&mut self, seconds: u32) -> &mut Self {
        for _ in 0..seconds {
            self.now += 1.0;
            self.draining.retain(|(_, until)| *until > self.now);
            let all = self.allocator.allocate(self.now, &self.supply().0, &self.pools);
            self.limits = all.iter().map(|allocation| allocation.limit).collect();
            for (at, mut allocation) in all.into_iter().enumerate() {
                let pool = &mut self.pools[at];
                self.moves.extend(allocation.gave_way_to.iter().map(|&taker| (at, taker)));
                allocation.removed.sort();
                for index in allocation.removed.into_iter().rev() {
                    assert!(!pool.is_ordered || index + 1 == pool.placed.len());
                    let mut holding = pool.placed.remove(index);
                    holding.push((self.sizes.len() - 1, pool.gpus));
                    self.draining.push((holding, self.now + DRAIN));
                }
                pool.replicas = if pool.role == Role::Advised { 0 } else { allocation.replicas };
                assert!(pool.placed.len() as u32 <= pool.replicas, "a removal was not named");
            }
            self.schedule();
        }
        self
    }

    fn asked(&self) -> Vec<u32> {
        self.pools.iter().map(|pool| pool.replicas).collect()
    }
}

#[test]
fn a_higher_priority_grows_only_once_the_giver_has_gone_and_spares_its_minimum() {
    for (nodes, quota) in [(4.0, 99.0), (99.0, 4.0)] {
        let mut rig = Rig::new(&[nodes], quota);
        rig.pool(0, 1, 1, 1.0).pool(9, 1, 1, 1.0).load(0, 9.0, 0.0, 10.0).run(1);
        assert_eq!(rig.asked(), [3, 1]);
        assert_eq!(rig.load(1, 9.0, 0.0, 1.0).run(5).asked(), [1, 1]);
        assert_eq!(rig.limits[1], Some(Limit::Draining));
        assert_eq!(rig.run(500).asked(), [1, 3]);
        assert_eq!(rig.moves, [(0, 1)]);
        assert_eq!(rig.load(1, 0.5, 0.0, 1.0).run(10).asked(), [3, 1]);
    }
}

#[test]
fn a_minimum_comes_before_priority() {
    let mut rig = Rig::new(&[4.0], 99.0);
    rig.pool(9, 1, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1).pool(0, 2, 1, 1.0);
    assert_eq!(rig.run(50).asked(), [2, 2]);
    assert_eq!(rig.pools[1].placed.len(), 2);
}

#[test]
fn minimums_and_a_first_replica_are_asked_for_with_no_node_and_pending_pods_up_to_the_quota() {
    let mut rig = Rig::new(&[], 6.0);
    rig.pool(0, 2, 1, 1.0).pool(0, 0, 1, 1.0).pool(0, 0, 1, 1.0).load(1, 5.0, 0.0, 1.0);
    assert_eq!(rig.run(50).asked(), [2, 1, 0]);
    rig.pools[1].max_pending = 3;
    assert_eq!((rig.run(50).asked(), rig.limits[1]), (vec![2, 3, 0], Some(Limit::Nodes)));
    rig.pools[1].max_pending = 30;
    assert_eq!((rig.run(50).asked(), rig.limits[1]), (vec![2, 4, 0], Some(Limit::Quota(0))));
}

#[test]
fn a_burst_moves_nothing_and_a_lull_does_not_undo_a_move() {
    let mut rig = Rig::new(&[4.0], 99.0);
    rig.pool(0, 1, 1, 1.0).pool(9, 1, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1);
    rig.load(1, 0.5, 0.0, 1.0).pools[1].wanted = 3;
    rig.pools[1].forecast.interactive = 3;
    assert_eq!(rig.run(50).asked(), [3, 1]);
    rig.load(1, 1.7, 0.0, 1.0).run(1).pools[1].wanted = 1;
    rig.pools[1].forecast.interactive = 1;
    assert_eq!(rig.run(5).asked(), [2, 2]);
}

#[test]
fn a_burst_takes_a_lower_priority_s_replica_that_serves_nobody_even_across_lulls() {
    for (load, unready, expected) in [(9.0, 1, [2, 2]), (1.9, 0, [2, 2]), (9.0, 0, [3, 1])] {
        let mut rig = Rig::new(&[4.0], 99.0);
        rig.pool(0, 1, 1, 1.0).pool(9, 1, 1, 1.0).load(0, load, 0.0, 1.0).run(1);
        rig.load(1, 1.5, 0.0, 1.0).pools[0].unready = unready;
        rig.pools[1].forecast.lasting = 1;
        for wanted in [2, 1, 2, 1, 2, 2, 2, 2, 2] {
            rig.pools[1].wanted = wanted;
            rig.run(2);
        }
        assert_eq!(rig.asked(), expected, "{load} {unready}");
    }
}

#[test]
fn a_gained_replica_is_kept_for_ten_start_ups_unless_it_is_idle_or_a_higher_level_needs_it() {
    let gained = || {
        let mut rig = Rig { startup: 20.0, ..Rig::new(&[4.0], 99.0) };
        rig.pool(0, 1, 1, 1.0).pool(0, 1, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1);
        assert_eq!(rig.load(1, 2.5, 0.0, 9.0).run(20).asked(), [1, 3]);
        rig
    };
    let mut rig = gained();
    rig.load(0, 9.0, 0.0, 99.0).pools[1].wanted = 2;
    assert_eq!(rig.run(150).asked(), [1, 3]);
    assert_eq!(rig.run(100).asked(), [3, 1]);
    assert_eq!(gained().load(1, 1.5, 0.0, 9.0).run(20).asked(), [2, 2]);
    assert_eq!(gained().pool(9, 0, 1, 1.0).load(2, 1.5, 0.0, 1.0).run(20).asked(), [1, 1, 2]);
}

#[test]
fn a_pool_gives_only_the_replica_that_a_lower_count_would_remove() {
    // Its first replica is Pending and its other two serve.
    let mut rig = Rig::new(&[2.0], 99.0);
    rig.pool(0, 0, 1, 1.0).pool(9, 0, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1);
    let pool = &mut rig.load(1, 0.5, 0.0, 1.0).pools[0];
    (pool.replicas, pool.buried, pool.unschedulable, pool.is_ordered) = (3, 1, 1, true);
    let resources = rig.supply().0;
    let rounds = [2.0, 3.0, 4.0, 5.0].map(|now| {
        let own = rig.allocator.allocate(now, &resources, &rig.pools).remove(0);
        (own.replicas, own.removed)
    });
    assert_eq!(rounds, [(3, vec![]), (3, vec![]), (3, vec![]), (2, vec![1])]);
}

#[test]
fn among_equals_a_gpu_goes_where_it_serves_clearly_more() {
    // The second pool's demand and requests a replica, and the split that follows.
    let cases = [(9.0, 11.0, [5, 1]), (9.0, 20.0, [1, 5]), (2.1, 20.0, [4, 2]), (9.0, 1.0, [5, 1])];
    for (load, each, expected) in cases {
        let mut rig = Rig::new(&[6.0], 99.0);
        rig.pool(0, 1, 1, 1.0).pool(0, 1, 1, 1.0).load(0, 9.0, 0.0, 10.0).run(1);
        assert_eq!(rig.load(1, load, 0.0, each).run(99).asked(), expected, "{load} {each}");
    }
}

#[test]
fn best_effort_work_gets_what_nobody_wants_and_keeps_one_replica() {
    let mut rig = Rig::new(&[6.0], 99.0);
    rig.pool(9, 0, 1, 1.0).pool(0, 0, 1, 1.0).load(0, 0.0, 50.0, 99.0).load(1, 1.5, 0.0, 1.0);
    assert_eq!(rig.run(50).asked(), [4, 2]);
    assert_eq!(rig.load(1, 50.0, 0.0, 1.0).run(50).asked(), [1, 5]);
    rig.load(1, 1.5, 0.0, 1.0).run(50).pool(-9, 0, 1, 1.0).load(2, 0.0, 50.0, 1.0);
    assert_eq!(rig.run(50).asked(), [3, 2, 1]);
    assert_eq!(rig.pools[2].placed.len(), 1);
}

#[test]
fn only_whole_groups_are_asked_for_and_half_groups_complete_each_other() {
    let mut rig = Rig::new(&[8.0; 5], 99.0);
    assert_eq!(rig.pool(0, 0, 2, 8.0).load(0, 9.0, 0.0, 1.0).run(9).asked(), [2]);
    let mut rig = Rig::new(&[8.0; 4], 99.0);
    let pool = &mut rig.pool(0, 0, 2, 8.0).load(0, 9.0, 0.0, 1.0).pools[0];
    (pool.replicas, pool.unschedulable, pool.removable) = (3, 2, 2);
    (pool.placed, pool.partly_placed) = (vec![vec![(0, 8.0), (1, 8.0)]], vec![(2, 8.0), (3, 8.0)]);
    assert_eq!(rig.run(1).asked(), [2]);
}

#[test]
fn only_replicas_that_are_in_the_way_are_removed() {
    let mut rig = Rig::new(&[2.0; 3], 99.0);
    rig.pool(0, 0, 1, 1.0).pool(9, 0, 1, 2.0).load(0, 9.0, 0.0, 1.0).run(1);
    rig.pools[0].placed = [0, 1, 2, 0, 1, 2].map(|node| vec![(node, 1.0)]).into();
    assert_eq!(rig.load(1, 0.5, 0.0, 1.0).run(50).asked(), [4, 1]);
    // Nothing is removed for a pod that could use none of it.
    rig.pool(9, 1, 1, 4.0).moves.clear();
    assert_eq!((rig.run(50).asked(), rig.moves), (vec![4, 1, 1], vec![]));
}

#[test]
fn advice_takes_no_room_and_removes_nothing() {
    let mut rig = Rig::new(&[4.0], 99.0);
    rig.pool(9, 0, 1, 1.0).pool(0, 0, 1, 1.0).pools[0].role = Role::Advised;
    rig.load(0, 9.0, 0.0, 1.0).load(1, 2.5, 0.0, 1.0).run(50);
    assert_eq!((rig.asked(), rig.limits[0]), (vec![0, 3], Some(Limit::Nodes)));
}

/// A random cluster. Replicas are single GPUs unless `is_mixed`.
fn random_rig(random: &mut StdRng, is_mixed: bool) -> Rig {
    let nodes = Vec::from_iter(
        (0..random.random_range(3..7)).map(|_| [4.0, 8.0][random.random_range(0..2)]),
    );
    let mut rig = Rig::new(&nodes, random.random_range(10..60).into());
    for at in 0..random.random_range(2..6) {
        let sizes = [(1, 1.0), (1, 2.0), (1, 4.0), (2, 2.0)];
        let (pods, gpus) = sizes[if is_mixed { random.random_range(0..4) } else { 0 }];
        rig.pool(random.random_range(0..3), random.random_range(0..3), pods, gpus);
        rig.pools[at].is_ordered = random.random_bool(0.3);
    }
    rig
}

fn shuffle_loads(rig: &mut Rig, random: &mut StdRng) {
    for at in 0..rig.pools.len() {
        let [interactive, best_effort] = [0.8, 0.3].map(|chance| {
            if random.random_bool(chance) { random.random_range(0.1..12.0) } else { 0.0 }
        });
        rig.load(at, interactive, best_effort, random.random_range(1.0..20.0));
    }
}

#[test]
fn whatever_the_cluster_it_settles_and_leaves_only_required_replicas_pending() {
    for seed in 0..50 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut rig = random_rig(random, true);
        for _ in 0..3 {
            shuffle_loads(&mut rig, random);
            let settled = rig.run(120).asked();
            (rig.moves, rig.evictions) = (vec![], 0);
            assert_eq!((rig.run(30).asked(), &rig.moves), (settled, &vec![]), "seed {seed}");
            assert_eq!(rig.evictions, 0, "seed {seed}");
            for pool in &rig.pools {
                // A first replica is not asked for where it could evict a lower priority.
                let is_lowest = rig.pools.iter().all(|other| other.priority >= pool.priority);
                let [least, most] = [is_lowest.into(), 1].map(|first: u32| {
                    pool.min_replicas.max(first).min(pool.wanted).max(pool.placed.len() as u32)
                });
                assert!((least..=most).contains(&pool.replicas), "seed {seed}");
                assert!(pool.replicas <= pool.wanted, "seed {seed}");
            }
        }
    }
}

#[test]
fn no_pool_is_left_short_while_a_lower_one_holds_more_than_its_minimum() {
    for seed in 0..50 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut rig = random_rig(random, false);
        for _ in 0..3 {
            shuffle_loads(&mut rig, random);
            let idle = rig.run(120).supply().0;
            let (quota, nodes) = idle.split_last().unwrap();
            let is_full = quota.free < 1.0 || nodes.iter().all(|node| node.free < 1.0);
            let has = |pool: &Pool| pool.placed.len() as u32;
            for short in &rig.pools {
                assert!(has(short) >= short.min_replicas, "seed {seed}");
                assert!(is_full || has(short) == short.wanted, "seed {seed}");
                for other in rig.pools.iter().filter(|_| has(short) < short.forecast.interactive) {
                    let due = if other.priority < short.priority {
                        0
                    } else {
                        other.forecast.interactive.max(1)
                    };
                    assert!(has(other) <= due.max(other.min_replicas), "seed {seed}");
                }
            }
        }
    }
}

#[test]
fn noise_in_a_steady_load_moves_no_gpu_back() {
    for seed in 0..100 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut rig = Rig::new(&[12.0], 99.0);
        let loads =
            [(); 3].map(|()| (random.random_range(4.0..7.0), random.random_range(8.0..12.0)));
        (0..3).for_each(|_| _ = rig.pool(0, 1, 1, 1.0));
        for _ in 0..30 {
            for (at, (load, each)) in loads.into_iter().enumerate() {
                rig.load(
                    at,
                    load * random.random_range(0.97..1.03),
                    0.0,
                    each * random.random_range(0.97..1.03),
                );
            }
            rig.run(10);
        }
        let has_given = |taker| rig.moves.iter().any(|(giver, _)| *giver == taker);
        assert!(
            !rig.moves.iter().any(|(_, taker)| has_given(*taker)),
            "seed {seed}: {:?}",
            rig.moves
        );
    }
}
