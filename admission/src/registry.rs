//! Named entries that keep their ids and their state across reloads.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use slab::Slab;

/// The handle of one entry. It never matches a later entry in the same slot.
pub struct Id<T> {
    slot: u32,
    serial: u32,
    of: PhantomData<fn() -> T>,
}

pub type KeyId = Id<crate::account::Key>;
pub type TenantId = Id<crate::account::Tenant>;
pub type PoolId = Id<crate::pool::Pool>;
pub type BackendId = Id<crate::backend::Backend>;

impl<T> Id<T> {
    /// Small and dense. Another entry gets it only after a [`Registry::sweep`].
    pub(crate) fn slot(self) -> usize {
        self.slot as usize
    }
}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial && self.slot == other.slot
    }
}

impl<T> Eq for Id<T> {}

impl<T> std::hash::Hash for Id<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u32(self.serial);
    }
}

impl<T> std::fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "#{}", self.serial)
    }
}

struct Entry<T> {
    id: Id<T>,
    /// False once a reload has dropped it. It stays while requests still refer to it.
    listed: bool,
    value: T,
}

pub struct Registry<T> {
    entries: Slab<Entry<T>>,
    by_name: HashMap<String, Id<T>>,
    serial: u32,
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self { entries: Slab::new(), by_name: HashMap::default(), serial: 0 }
    }
}

impl<T> Registry<T> {
    /// Starts a reload: whatever is not [`list`](Self::list)ed again counts as removed.
    pub fn unlist_all(&mut self) {
        self.entries.iter_mut().for_each(|(_, entry)| entry.listed = false);
    }

    pub fn unlist(&mut self, id: Id<T>) {
        self.entries[id.slot as usize].listed = false;
    }

    pub fn list(&mut self, name: &str, create: impl FnOnce() -> T) -> Id<T> {
        if let Some(&id) = self.by_name.get(name) {
            self.entries[id.slot as usize].listed = true;
            return id;
        }
        self.serial = self.serial.wrapping_add(1);
        let id =
            Id { slot: self.entries.vacant_key() as u32, serial: self.serial, of: PhantomData };
        self.entries.insert(Entry { id, listed: true, value: create() });
        self.by_name.insert(name.to_owned(), id);
        id
    }

    /// Forgets the removed entries that nothing uses.
    pub fn sweep(&mut self, in_use: impl Fn(&T) -> bool) {
        let entries = &mut self.entries;
        entries.retain(|_, entry| entry.listed || in_use(&entry.value));
        self.by_name.retain(|_, id| entries.contains(id.slot as usize));
    }

    /// Counts the removed entries that have not been swept, too.
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn find(&self, name: &str) -> Option<Id<T>> {
        self.by_name.get(name).copied()
    }

    pub fn is_listed(&self, id: Id<T>) -> bool {
        self.entries.get(id.slot as usize).is_some_and(|entry| entry.id == id && entry.listed)
    }

    pub fn listed_mut(&mut self, id: Id<T>) -> Option<&mut T> {
        self.is_listed(id).then(|| &mut self[id])
    }

    pub fn listed(&self) -> impl Iterator<Item = (Id<T>, &T)> {
        self.entries.iter().filter(|(_, e)| e.listed).map(|(_, entry)| (entry.id, &entry.value))
    }

    /// The removed entries that have not been swept.
    pub fn unlisted(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter(|(_, entry)| !entry.listed).map(|(_, entry)| &entry.value)
    }

    /// Every entry, removed ones included.
    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().map(|(_, entry)| &mut entry.value)
    }
}

/// Panics on a swept id, so use it only for ids that a request holds or that were just checked.
impl<T> Index<Id<T>> for Registry<T> {
    type Output = T;

    fn index(&self, id: Id<T>) -> &T {
        &self.entries[id.slot as usize].value
    }
}

impl<T> IndexMut<Id<T>> for Registry<T> {
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.entries[id.slot as usize].value
    }
}
