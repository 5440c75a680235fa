//! Who sent what and how it ended, counted a second at a time for the dashboard.

use std::sync::Arc;

use anteroom_admission::{Bottleneck, Limit, Seconds};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::record::{Identity, Outcome, Record, RequestId};

/// Past this many groups in one second, further callers are counted together.
const MAX_GROUPS: usize = 1000;

#[derive(Clone)]
pub struct RequestResult {
    pub pool: Option<Arc<str>>,
    pub class: Option<Arc<str>>,
    /// In dry-run, the refusal that enforcing would have given, if any.
    pub outcome: Outcome,
    pub is_dry_run: bool,
    pub limit: Option<Limit>,
    /// Of a backend's own 4xx.
    pub status: Option<u16>,
}

/// The requests of one key that had the same result.
#[derive(Clone)]
pub struct Group {
    /// Absent for requests with no valid key, and for those past the bound.
    pub caller: Option<Arc<Identity>>,
    pub result: RequestResult,
    pub requests: u64,
    pub tokens: u64,
    /// The first request's.
    pub id: RequestId,
    /// This and the rest are the last request's.
    pub retry_after: Option<Seconds>,
    pub bottleneck: Option<Bottleneck>,
    pub backend: Option<Arc<str>>,
    pub requested_model: Option<Arc<str>>,
}

impl Group {
    pub fn tenant(&self) -> Option<&str> {
        self.caller.as_ref().map(|caller| &*caller.tenant)
    }
}

/// Pointers to the caller's, the pool's and the class's names, which the group keeps alive; the outcome;
/// whether that is a dry run's prediction; and the limit or the status behind it.
type GroupKey = ([usize; 3], Outcome, bool, Option<Limit>, Option<u16>);

#[derive(Default)]
pub struct Activity(Mutex<HashMap<GroupKey, Group>>);

fn address<T: ?Sized>(shared: Option<&Arc<T>>) -> usize {
    shared.map_or(0, |shared| Arc::as_ptr(shared).addr())
}

impl Activity {
    pub fn count(&self, record: &Record, outcome: Outcome) {
        // A real failure is shown in preference to a dry run's prediction.
        let predicted = record
            .dry_run
            .filter(|&predicted| predicted != Outcome::WOULD_QUEUE && !outcome.is_failure());
        let (outcome, is_dry_run) = (predicted.unwrap_or(outcome), predicted.is_some());
        let (pool, class) = (record.pool.as_ref(), record.class.as_ref());
        let (limit, status) = (
            record.limit.filter(|_| is_dry_run || record.dry_run.is_none()),
            record.status.filter(|_| outcome == Outcome::BACKEND_REJECTED).map(u16::from),
        );
        let group_key = |caller| {
            ([address(caller), address(pool), address(class)], outcome, is_dry_run, limit, status)
        };
        let mut groups = self.0.lock();
        let caller = record.caller.as_ref().filter(|&caller| {
            groups.len() < MAX_GROUPS || groups.contains_key(&group_key(Some(caller)))
        });
        let group = groups.entry(group_key(caller)).or_insert_with(|| Group {
            caller: caller.cloned(),
            result: RequestResult {
                pool: pool.cloned(),
                class: class.cloned(),
                outcome,
                is_dry_run,
                limit,
                status,
            },
            requests: 0,
            tokens: 0,
            id: record.id,
            retry_after: None,
            bottleneck: None,
            backend: None,
            requested_model: None,
        });
        group.requests += 1;
        group.tokens = group
            .tokens
            .saturating_add(record.settlement.prompt)
            .saturating_add(record.settlement.output);
        if outcome.is_failure() {
            (group.retry_after, group.bottleneck) =
                (record.retry_after, record.bottleneck.or(group.bottleneck));
            (group.backend, group.requested_model) =
                (record.backend.clone(), record.requested_model.clone());
        }
    }

    /// What has ended since the last call.
    pub fn take(&self) -> Vec<Group> {
        let groups = std::mem::take(&mut *self.0.lock());
        groups.into_values().collect()
    }
}
