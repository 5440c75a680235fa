//! A min-heap whose items can be re-ranked or removed by id.

/// Ids are small dense integers, such as slab keys. Most changes move an item by a level or
/// two, so cost barely grows with size; an ordered tree pays its full depth every time.
#[derive(Debug)]
pub struct Heap<K> {
    items: Vec<(K, u32)>,
    positions: Vec<u32>,
}

const ABSENT: u32 = u32::MAX;
/// Four children share a cache line or two, and halve the depth.
const WIDTH: usize = 4;

impl<K> Default for Heap<K> {
    fn default() -> Self {
        Self { items: Vec::new(), positions: Vec::new() }
    }
}

impl<K: PartialOrd + Copy> Heap<K> {
    pub fn first(&self) -> Option<(K, usize)> {
        self.items.first().map(|&(rank, id)| (rank, id as usize))
    }

    /// The ids level by level, which is roughly in order of rank.
    pub fn ids(&self) -> impl Iterator<Item = usize> {
        self.items.iter().map(|&(_, id)| id as usize)
    }

    pub fn contains(&self, id: usize) -> bool {
        self.positions.get(id).is_some_and(|&at| at != ABSENT)
    }

    /// Gives `id` this rank, or removes it if there is none.
    pub fn set(&mut self, id: usize, rank: Option<K>) {
        if id >= self.positions.len() {
            self.positions.resize(id + 1, ABSENT);
        }
        match (self.positions[id], rank) {
            (ABSENT, None) => {}
            (ABSENT, Some(rank)) => {
                self.items.push((rank, id as u32));
                self.settle(self.items.len() - 1);
            }
            (at, Some(rank)) => {
                self.items[at as usize].0 = rank;
                self.settle(at as usize);
            }
            (at, None) => {
                self.positions[id] = ABSENT;
                self.items.swap_remove(at as usize);
                if (at as usize) < self.items.len() {
                    self.settle(at as usize);
                }
            }
        }
    }

    fn settle(&mut self, mut at: usize) {
        let item = self.items[at];
        while at > 0 && item.0 < self.items[(at - 1) / WIDTH].0 {
            self.put(at, self.items[(at - 1) / WIDTH]);
            at = (at - 1) / WIDTH;
        }
        while let Some(child) = self.least_child(at).filter(|&child| self.items[child].0 < item.0) {
            self.put(at, self.items[child]);
            at = child;
        }
        self.put(at, item);
    }

    fn least_child(&self, at: usize) -> Option<usize> {
        (at * WIDTH + 1..self.items.len().min((at + 1) * WIDTH + 1))
            .reduce(|a, b| if self.items[b].0 < self.items[a].0 { b } else { a })
    }

    fn put(&mut self, at: usize, item: (K, u32)) {
        self.items[at] = item;
        self.positions[item.1 as usize] = at as u32;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    #[test]
    fn agrees_with_a_plain_minimum() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut heap, mut plain) = (super::Heap::default(), BTreeMap::new());
        for _ in 0..20_000 {
            let id = random.random_range(0..200usize);
            let rank = random.random_bool(0.7).then(|| (random.random_range(0..1000), id));
            heap.set(id, rank);
            plain.insert(id, rank);
            assert_eq!(heap.first().map(|first| first.0), plain.values().flatten().min().copied());
        }
    }
}
