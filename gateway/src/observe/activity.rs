//! Who sent what and how it ended, counted a second at a time for the dashboard.

use std::sync::Arc;

use anteroom_admission::{Quota, Seconds};
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::exchange::{Outcome, Record, RequestId, WOULD_QUEUE};
use crate::plan::Caller;

/// Past this many groups in one second, further callers are counted together.
const MAX_GROUPS: usize = 1000;

#[derive(Clone)]
pub struct Fate {
    pub pool: Option<Arc<str>>,
    pub class: Option<Arc<str>>,
    /// In a dry run, the refusal that it was spared if there is one.
    pub outcome: Outcome,
    pub is_dry_run: bool,
}

/// The requests of one key that fared alike.
#[derive(Clone)]
pub struct Group {
    /// Absent for requests with no valid key, and for those past the bound.
    pub caller: Option<Arc<Caller>>,
    pub fate: Fate,
    pub requests: u64,
    pub tokens: u64,
    /// Of the first.
    pub id: RequestId,
    /// Of the last.
    pub retry_after: Option<Seconds>,
    pub quota: Quota,
}

impl Group {
    pub fn is_trouble(&self) -> bool {
        is_trouble(self.fate.outcome)
    }
}

/// Whether it was refused, or failed through no choice of its client's.
fn is_trouble(outcome: Outcome) -> bool {
    ![Outcome::OK, Outcome::CLIENT_CLOSED, Outcome::BACKEND_REJECTED].contains(&outcome)
}

/// The addresses of caller, pool and class, which their group keeps from being used again; the
/// outcome; and whether that was only what would have happened.
type Likeness = ([usize; 3], Outcome, bool);

#[derive(Default)]
pub struct Activity(Mutex<HashMap<Likeness, Group>>);

fn address<T: ?Sized>(shared: Option<&Arc<T>>) -> usize {
    shared.map_or(0, |shared| Arc::as_ptr(shared).addr())
}

impl Activity {
    pub fn count(&self, record: &Record, outcome: Outcome) {
        // What really went wrong matters more than what would have.
        let spared = record.spared.filter(|&spared| spared != WOULD_QUEUE && !is_trouble(outcome));
        let (outcome, is_dry_run) = (spared.map_or(outcome, Outcome), spared.is_some());
        let (pool, class) = (record.pool.as_ref(), record.class.as_ref());
        let likeness =
            |caller| ([address(caller), address(pool), address(class)], outcome, is_dry_run);
        let mut groups = self.0.lock();
        let caller = record.caller.as_ref().filter(|&caller| {
            groups.len() < MAX_GROUPS || groups.contains_key(&likeness(Some(caller)))
        });
        let group = groups.entry(likeness(caller)).or_insert_with(|| Group {
            caller: caller.cloned(),
            fate: Fate { pool: pool.cloned(), class: class.cloned(), outcome, is_dry_run },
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
