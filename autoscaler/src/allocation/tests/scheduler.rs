//! The rig's scheduler, and the cases in which it preempts or finds no node.

use super::*;

impl Rig {
    /// Places the highest priority first. For a replica with no room, it evicts one of the lowest
    /// priority if that is enough.
    pub(super) fn schedule(&mut self) {
        let free = supply::Reach { releasing: false, preemptible: false };
        let soon = supply::Reach { releasing: true, ..free };
        let mut order = Vec::from_iter(0..self.pools.len());
        order.sort_by_key(|&at| -self.pools[at].priority);
        for &at in &order {
            let most = self.hidden_limit.filter(|it| it.0 == at).map_or(usize::MAX, |it| it.1);
            while self.pools[at].placed.len() < most.min(self.pools[at].replicas as usize) {
                let (mut supply, pool) = (self.supply(), &self.pools[at]);
                let limit = match supply.place(&pool.quotas, &pool.pods, free) {
                    Ok(holding) => {
                        self.pools[at].placed.push(holding[1..].to_vec());
                        continue;
                    }
                    Err(limit) => limit,
                };
                let fits_without = |holding: &[(usize, f64)]| {
                    let mut supply = supply.clone();
                    supply.release(holding);
                    supply.place(&[], &pool.pods, soon).is_ok()
                };
                let may_evict = limit == Limit::Nodes && !pool.never_preempts && !fits_without(&[]);
                let victim = (order.iter().rev())
                    .filter(|&&other| may_evict && self.pools[other].priority < pool.priority)
                    .find_map(|&other| {
                        Some((
                            other,
                            self.pools[other].placed.iter().position(|it| fits_without(it))?,
                        ))
                    });
                if let Some((other, index)) = victim {
                    self.draining.push((self.pools[other].placed.remove(index), self.now + DRAIN));
                    self.evictions += 1;
                }
                break;
            }
            let pool = &mut self.pools[at];
            pool.unschedulable = pool.replicas - pool.placed.len() as u32;
            pool.removable = pool.unschedulable;
        }
    }
}

#[test]
fn no_pending_pod_evicts_another_pool_s_minimum() {
    for (gpus, max_pending, never_preempts, expected) in
        [(2.0, 0, false, 0), (2.0, 2, false, 0), (3.0, 2, false, 1), (3.0, 2, true, 3)]
    {
        let mut rig = Rig::new(&[gpus], 99.0);
        let pool = &mut rig.pool(0, 2, 1, 1.0).run(1).pool(9, 0, 1, 1.0).pools[1];
        (pool.max_pending, pool.never_preempts) = (max_pending, never_preempts);
        assert_eq!(rig.load(1, 9.0, 0.0, 1.0).run(200).asked(), [2, expected]);
        assert_eq!((rig.evictions, rig.moves), (0, vec![]), "{gpus} {max_pending}");
    }
}

#[test]
fn a_first_replica_or_a_minimum_gets_its_room_by_a_graceful_move() {
    for min_replicas in [0, 1] {
        let mut rig = Rig::new(&[3.0], 99.0);
        rig.pool(0, 1, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1).pool(9, min_replicas, 1, 1.0);
        assert_eq!(rig.load(1, 0.5, 0.0, 1.0).run(50).asked(), [2, 1]);
        assert_eq!((rig.evictions, rig.moves), (0, vec![(0, 1)]));
    }
}

#[test]
fn a_minimum_evicts_a_lower_minimum_once_and_a_best_effort_wake_evicts_nothing() {
    for (min_replicas, expected) in [(1, 1), (0, 0)] {
        let mut rig = Rig::new(&[2.0], 99.0);
        rig.pool(0, 2 * min_replicas, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1);
        rig.pool(9, min_replicas, 1, 1.0).load(1, 0.0, 9.0, 1.0).run(200);
        assert_eq!((rig.asked(), rig.evictions), (vec![2, expected], expected));
    }
}

#[test]
fn a_pod_too_large_to_gain_by_preempting_is_asked_for() {
    let mut rig = Rig::new(&[2.0], 99.0);
    rig.pool(0, 2, 1, 1.0).run(1).pool(9, 0, 1, 4.0).load(1, 0.5, 0.0, 1.0);
    assert_eq!(rig.run(1).asked(), [2, 1]);
}

#[test]
fn gpus_go_back_when_the_taker_s_pods_cannot_be_scheduled_and_one_is_tried_much_later() {
    for min_replicas in [1, 3] {
        let mut rig = Rig { hidden_limit: Some((1, 1)), ..Rig::new(&[8.0], 99.0) };
        rig.pool(0, 1, 1, 1.0).pool(9, 1, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1);
        rig.pools[1].min_replicas = min_replicas;
        assert_eq!(rig.load(1, 9.0, 0.0, 1.0).run(50).asked(), [7, min_replicas]);
        assert_eq!(rig.limits[1], Some(Limit::Unschedulable));
        assert_eq!(rig.run(1700).moves.len(), 1);
        assert_eq!((rig.run(200).asked(), rig.moves.len()), (vec![7, min_replicas], 2));
        rig.hidden_limit = None;
        assert_eq!(rig.run(1900).asked(), [1, 7]);
    }
}

#[test]
fn free_gpus_are_tried_again_soon_after_the_scheduler_found_no_node() {
    let mut rig = Rig { hidden_limit: Some((0, 2)), ..Rig::new(&[8.0], 99.0) };
    assert_eq!(rig.pool(0, 0, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(30).asked(), [2]);
    rig.hidden_limit = None;
    assert_eq!(rig.run(60).asked(), [8]);
}

#[test]
fn nobody_shrinks_for_pods_that_admission_refuses() {
    let mut rig = Rig { hidden_limit: Some((1, 0)), ..Rig::new(&[4.0], 99.0) };
    rig.pool(0, 0, 1, 1.0).load(0, 9.0, 0.0, 1.0).run(1).pool(9, 1, 1, 1.0);
    rig.pools[1].is_refused = true;
    assert_eq!((rig.load(1, 9.0, 0.0, 1.0).run(99).asked(), rig.moves), (vec![4, 1], vec![]));
}
