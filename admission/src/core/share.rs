//! Makes this gateway's summary, and applies those of the others.

use super::Admission;
use crate::pacing::PeerLoad;
use crate::peers::divide;
use crate::pool::{Pool, Share};
use crate::{CapScope, KeyId, PoolSummary, Quota, Seconds, Sharing, Summary};

/// Demand is averaged over this long, and prompt rates over this long.
const DEMAND_MEMORY: Seconds = 4.0;
const RATE_MEMORY: Seconds = 0.5;
/// Queued work counts as demand at the rate that would clear it in this time, so a burst gets its
/// share at once.
const BACKLOG_HORIZON: Seconds = 1.0;
/// Tenants named in a pool's summary.
const MAX_TENANTS: usize = 128;
/// A gateway counts as saturated for this long after it refused for lack of capacity.
const SATURATION_LASTS: Seconds = 2.0;

impl Admission {
    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    pub fn set_sharing(&mut self, now: Seconds, sharing: Sharing) {
        if std::mem::replace(&mut self.sharing, sharing) == sharing {
            return;
        }
        let is_joined = matches!(sharing, Sharing::Connected(_));
        self.rebuild_queues(now, |this| {
            this.accounts.apply_limits(now, sharing);
            for pool in this.pools.all_mut() {
                pool.sharing = sharing;
                if !is_joined {
                    let part = 1.0 / f64::from(sharing.gateways());
                    pool.share = Share { work: part, ..Share::default() };
                    for backend in pool.backends.all_mut() {
                        backend.shared_slots = None;
                        backend.occupancy.clear_peers();
                        backend.pacer.set_peers(PeerLoad::assumed(sharing.gateways()));
                    }
                }
            }
        });
    }

    /// Copies the shared buckets' levels, so that local limits start from them if Redis is lost.
    pub fn sync_buckets(&mut self, now: Seconds, key: KeyId, quotas: [Quota; 2]) {
        if self.accounts.keys.is_listed(key) {
            let gateways = f64::from(self.sharing.gateways());
            self.accounts
                .of_mut(key)
                .into_iter()
                .zip(quotas)
                .for_each(|(account, quota)| account.sync_buckets(now, quota, gateways));
        }
    }

    /// Sets how many slots are free under a shared cap. `None` means unknown: the next request
    /// tries.
    pub fn set_free_slots(&mut self, now: Seconds, scope: CapScope, spare: Option<u32>) {
        let spare = spare.filter(|_| matches!(self.sharing, Sharing::Connected(_)));
        match scope {
            CapScope::Key(key) | CapScope::TenantOf(key) if self.accounts.keys.is_listed(key) => {
                let level = usize::from(scope != CapScope::Key(key));
                let entry = self.queue_entry(key, "", 0.0, 0);
                if self
                    .change_accounts(now, &entry, |accounts| accounts[level].shared_slots = spare)
                {
                    self.dispatch_all(now);
                }
            }
            CapScope::Backend(pool, id) => {
                self.update_backend(now, pool, id, |backend| backend.shared_slots = spare)
            }
            _ => {}
        }
    }

    /// Call at a steady pace: it also ages the averages that it reports.
    pub fn summarize(&mut self, now: Seconds) -> Summary {
        let elapsed = (now - std::mem::replace(&mut self.summarized, now)).max(1e-3);
        let mut backlog = foldhash::HashMap::<_, f64>::default();
        for (ticket, _) in self.waiters().filter(|(_, is_held)| !is_held) {
            let request = &self.requests[ticket.slot];
            *backlog
                .entry((request.pool, request.entry.class, request.entry.tenant))
                .or_default() += request.entry.cost;
        }
        let ids: Vec<_> = self.pools.listed().map(|(id, _)| id).collect();
        let summarize = |id| {
            self.pools[id].advance(now);
            let (classes, avoided) =
                (self.summarize_classes(now, id), self.avoided_backends(now, id));
            let pool: &mut Pool = &mut self.pools[id];
            let kept = (-elapsed / DEMAND_MEMORY).exp();
            let mut flows = Vec::new();
            pool.demand.retain(|&(class, tenant), asked| {
                let waiting = backlog.get(&(id, class, tenant)).copied().unwrap_or(0.0);
                let demand = *asked * (1.0 - kept) / elapsed + waiting / BACKLOG_HORIZON;
                *asked *= kept;
                flows.push((class, tenant, demand));
                demand >= 1.0
            });
            flows.sort_by(|a, b| b.2.total_cmp(&a.2));
            let mut rest = vec![(0.0, 0.0); self.classes.len()];
            let mut demand = Vec::new();
            for (class, tenant, asked) in flows {
                let (tenant, name) = (&self.accounts.tenants[tenant], &self.classes[class].name);
                match demand.len() < MAX_TENANTS {
                    true => demand.push((
                        name.clone(),
                        tenant.name.clone(),
                        tenant.weight as f32,
                        asked as f32,
                    )),
                    false => {
                        rest[class] =
                            (rest[class].0 + tenant.weight as f32, rest[class].1 + asked as f32)
                    }
                }
            }
            let lumps = self.classes.iter().zip(rest).filter(|(_, lump)| lump.1 > 0.0);
            demand.extend(lumps.map(|(class, (weight, asked))| {
                (class.name.clone(), String::new(), weight, asked)
            }));

            let kept = (-elapsed / RATE_MEMORY).exp();
            let backends = pool.backends.all_mut().filter_map(|backend| {
                Some((backend.name.clone(), backend.pacer.summarize(elapsed, kept)?))
            });
            let (backends, typical) = (backends.collect(), pool.typical());
            let shed = |queue: &crate::queue::ClassQueue| {
                queue.drain.last_shed.is_some_and(|at| now - at < SATURATION_LASTS)
            };
            let saturated =
                pool.queue.classes.iter().position(|it| it.next().is_some() || shed(it));
            PoolSummary {
                name: pool.name.clone(),
                capacity: pool.capacity().map(|capacity| capacity as f32),
                prefill_part: (1.0 - 2.0 * typical.output / typical.cost()) as f32,
                is_saturated: saturated.is_some(),
                saturated_class: saturated.map(|class| self.classes[class].name.clone()),
                backends,
                demand,
                classes,
                avoided,
            }
        };
        Summary { pools: ids.into_iter().map(summarize).collect() }
    }

    /// Takes in the other gateways' summaries, beside the latest of its `own`.
    pub fn apply_summaries(&mut self, now: Seconds, own: &Summary, others: &[Summary]) {
        self.note_time(now);
        self.set_sharing(now, Sharing::Connected(others.len() as u32 + 1));
        for pool in self.pools.all_mut() {
            let summaries = std::iter::once(own)
                .chain(others)
                .map(|summary| summary.pools.iter().find(|found| found.name == pool.name));
            let mut summaries = summaries.peekable();
            if summaries.peek().is_some_and(Option::is_none) {
                continue;
            }
            let summaries: Vec<&PoolSummary> = summaries.flatten().collect();
            let division = divide(&self.classes, &summaries);
            let index = |name: &String| self.classes.iter().position(|class| &class.name == name);
            let highest = summaries[0].demand.iter().filter_map(|flow| index(&flow.0)).min();
            let saturated = || summaries[1..].iter().filter(|summary| summary.is_saturated);
            let peers_are_saturated = saturated().next().is_some();
            let is_contested = saturated().any(|summary| {
                let class = summary.saturated_class.as_ref().and_then(index);
                class.is_none_or(|class| {
                    !pool.roles[class].yields || highest.is_none_or(|own| own >= class)
                })
            });
            pool.apply_peer_classes(now, &self.classes, &summaries[1..]);
            let tenants = &self.accounts.tenants;
            let portions = division
                .portions
                .iter()
                .filter_map(|(name, portion)| Some((tenants.find(name)?, *portion)));
            pool.share = Share {
                work: division.work,
                peers_are_saturated,
                is_contested,
                portions: portions.collect(),
            };

            let mut totals = foldhash::HashMap::<&str, [f64; 6]>::default();
            for (name, figures) in summaries[1..].iter().flat_map(|summary| &summary.backends) {
                let total = totals.entry(name).or_default();
                total
                    .iter_mut()
                    .zip(figures)
                    .for_each(|(total, figure)| *total += f64::from(figure.clamp(0.0, 1e9)));
            }
            pool.advance(now);
            for backend in pool.backends.all_mut() {
                let figures = totals.get(backend.name.as_str()).copied().unwrap_or_default();
                backend.pacer.set_peers(PeerLoad::reported(
                    figures,
                    division.work,
                    division.prefill,
                    is_contested,
                ));
            }
        }
        self.review(now);
        self.dispatch_all(now);
    }
}
