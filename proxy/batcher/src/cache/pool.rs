//! A pool of equal slots of the engine's memory, each with a count of its holders.
//!
//! One sequence writes a slot, and may then cache it under a key. From then on it is read-only, any
//! number of sequences can hold it, and it stays until its memory is needed.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

pub type SlotId = u32;

/// A profile may claim any size, so the map starts no larger than this.
const MOST_RESERVED: usize = 1 << 20;
/// Added to a slot's place in the order of eviction, to put it after all that are unlikely to be reused.
const LIKELY: u64 = 1 << 63;

struct Slot<K> {
    ref_count: u32,
    was_reused: bool,
    key: Option<K>,
    cached_at: u64,
    /// Its key in `evictable`, while it is there.
    place: u64,
}

pub struct Pool<K> {
    size: usize,
    /// Those that have ever been used.
    slots: Vec<Slot<K>>,
    free: Vec<SlotId>,
    /// Cached slots that no sequence holds, least recently used first.
    evictable: BTreeMap<u64, SlotId>,
    cache: HashMap<K, SlotId>,
    ticks: u64,
}

impl<K: Copy + Eq + Hash> Pool<K> {
    pub fn new(size: usize) -> Self {
        let reserved = size.min(MOST_RESERVED);
        Self {
            size,
            slots: Vec::with_capacity(reserved),
            free: Vec::with_capacity(reserved),
            evictable: BTreeMap::new(),
            cache: HashMap::with_capacity(reserved),
            ticks: 0,
        }
    }

    pub fn held(&self) -> usize {
        self.slots.len() - self.free.len() - self.evictable.len()
    }

    pub fn usage(&self) -> f64 {
        self.held() as f64 / self.size.max(1) as f64
    }

    /// Whether a slot can be taken that is empty, or that leaves at least half the pool cached.
    pub fn has_one_to_spare(&self) -> bool {
        self.held() + self.evictable.len() < self.size || 2 * self.evictable.len() > self.size
    }

    /// Whether one sequence can hold the cached slots `hits`, and `more` besides.
    pub fn has_room(&self, hits: impl Iterator<Item = SlotId>, more: usize) -> bool {
        let unheld = hits.filter(|&id| self.slots[id as usize].ref_count == 0);
        self.held() + unheld.count() + more <= self.size
    }

    pub fn get(&self, key: &K) -> Option<SlotId> {
        self.cache.get(key).copied()
    }

    /// Of a cached slot: a number that no other has had, or will have.
    pub fn serial(&self, id: SlotId) -> u64 {
        self.slots[id as usize].cached_at
    }

    /// A slot to write, evicted from the cache if none is empty.
    pub fn take(&mut self) -> Option<SlotId> {
        let fresh = Slot {
            ref_count: 1,
            was_reused: false,
            key: None,
            cached_at: 0,
            place: 0,
        };
        if self.free.is_empty() && self.slots.len() < self.size {
            self.slots.push(fresh);
            return Some(self.slots.len() as SlotId - 1);
        }
        let id = (self.free.pop()).or_else(|| Some(self.evictable.pop_first()?.1))?;
        if let Some(key) = std::mem::replace(&mut self.slots[id as usize], fresh).key {
            self.cache.remove(&key);
        }
        Some(id)
    }

    /// Holds a cached slot.
    pub fn reuse(&mut self, id: SlotId) {
        let slot = &mut self.slots[id as usize];
        if slot.ref_count == 0 {
            self.evictable.remove(&slot.place);
        }
        (slot.ref_count, slot.was_reused) = (slot.ref_count + 1, true);
    }

    /// Caches the caller's own slot, and returns the one that it holds from now on.
    pub fn cache(&mut self, own: SlotId, key: K) -> SlotId {
        if let Some(duplicate) = self.get(&key) {
            // Another sequence computed the same meanwhile; one copy is enough.
            self.reuse(duplicate);
            self.release(own);
            return duplicate;
        }
        self.ticks += 1;
        let slot = &mut self.slots[own as usize];
        (slot.key, slot.cached_at) = (Some(key), self.ticks);
        self.cache.insert(key, own);
        own
    }

    pub fn release(&mut self, id: SlotId) {
        self.release_as(id, true);
    }

    /// A slot that is unlikely to be reused, and never has been, is evicted before all others.
    pub fn release_as(&mut self, id: SlotId, is_likely_reused: bool) {
        let slot = &mut self.slots[id as usize];
        slot.ref_count -= 1;
        match (slot.ref_count, &slot.key) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => {
                self.ticks += 1;
                slot.place = self.ticks + LIKELY * u64::from(is_likely_reused || slot.was_reused);
                self.evictable.insert(slot.place, id);
            }
            _ => {}
        }
    }

    /// Empties a cached slot, unless it is held or has been reused.
    pub fn discard(&mut self, key: &K) {
        let Some(id) = self.get(key) else { return };
        let slot = &mut self.slots[id as usize];
        if slot.ref_count == 0 && !slot.was_reused {
            slot.key = None;
            self.evictable.remove(&slot.place);
            self.cache.remove(key);
            self.free.push(id);
        }
    }
}
