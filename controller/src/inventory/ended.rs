//! Pods that have ended lately. They are kept for the spend ledger, and so that their reservations
//! are not counted again.

use std::collections::VecDeque;

use chrono::{DateTime, Utc};
use foldhash::HashSet;

use super::GpuPod;

const MAX_ENDED: usize = 100_000;

struct Entry {
    noticed: DateTime<Utc>,
    uid: String,
    /// When it gave up its GPUs, if it had a node.
    run: Option<(DateTime<Utc>, GpuPod)>,
}

#[derive(Default)]
pub struct EndedPods {
    /// In the order in which they were noticed.
    entries: VecDeque<Entry>,
    uids: HashSet<String>,
}

impl EndedPods {
    pub(super) fn insert(
        &mut self,
        now: DateTime<Utc>,
        uid: &str,
        run: Option<(DateTime<Utc>, &GpuPod)>,
    ) {
        if self.uids.insert(uid.to_owned()) {
            let mut run =
                run.filter(|(_, pod)| pod.node.is_some()).map(|(end, pod)| (end, pod.clone()));
            run.iter_mut().for_each(|(_, pod)| pod.recountable = None);
            self.entries.push_back(Entry { noticed: now, uid: uid.to_owned(), run });
            self.forget_before(DateTime::<Utc>::MIN_UTC);
        }
    }

    pub(super) fn contains(&self, uid: &str) -> bool {
        self.uids.contains(uid)
    }

    /// The pods that had a node, each with the time that it ended.
    pub fn runs(&self) -> impl Iterator<Item = &(DateTime<Utc>, GpuPod)> {
        self.entries.iter().filter_map(|entry| entry.run.as_ref())
    }

    /// Forgets those noticed before `time`, and any beyond [`MAX_ENDED`].
    pub fn forget_before(&mut self, time: DateTime<Utc>) {
        while let Some(oldest) = self.entries.front()
            && (oldest.noticed < time || self.entries.len() > MAX_ENDED)
        {
            self.uids.remove(&oldest.uid);
            self.entries.pop_front();
        }
    }
}
