//! Who sent what and how it ended, counted a second at a time for the dashboard.

use std::sync::Arc;

use anteroom_admission::{Quota, Seconds};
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
    /// This and `quota` are the last request's.
    pub retry_after: Option<Seconds>,
    pub quota: Quota,
}

impl Group {
    pub fn is_failure(&self) -> bool {
        is_failure(self.result.outcome)
    }
}

/// Whether the request was refused or failed. A client that left, or sent what the backend rejected, is neither.
fn is_failure(outcome: Outcome) -> bool {
    ![Outcome::OK, Outcome::CLIENT_CLOSED, Outcome::BACKEND_REJECTED].contains(&outcome)
}

/// Pointers to the caller's, the pool's and the class's names, which the group keeps alive; the outcome;
/// and whether that is a dry run's prediction.
type GroupKey = ([usize; 3], Outcome, bool);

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
            .filter(|&predicted| predicted != Outcome::WOULD_QUEUE && !is_failure(outcome));
        let (outcome, is_dry_run) = (predicted.unwrap_or(outcome), predicted.is_some());
        let (pool, class) = (record.pool.as_ref(), record.class.as_ref());
        let group_key =
            |caller| ([address(caller), address(pool), address(class)], outcome, is_dry_run);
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
            },
            requests: 0,
            tokens: 0,
            id: record.id,
            retry_after: None,
            quota: Quota::default(),
        });
        group.requests += 1;
        group.tokens = group
            .tokens
            .saturating_add(record.settlement.prompt)
            .saturating_add(record.settlement.output);
        (group.retry_after, group.quota) = (record.retry_after, record.quota);
    }

    /// What has ended since the last call.
    pub fn take(&self) -> Vec<Group> {
        let groups = std::mem::take(&mut *self.0.lock());
        groups.into_values().collect()
    }
}
