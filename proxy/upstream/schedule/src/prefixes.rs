//! The starts of prompts that a replica has lately been sent, which it may still have cached.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

const BLOCK_BYTES: usize = 128;
/// Of a prompt. What follows is taken to be new.
const MOST_BLOCKS: usize = 4096;
/// It remembers between this many blocks and twice as many: at least four million tokens or so.
const GENERATION_BLOCKS: usize = 1 << 17;

/// One for each whole block of `text`, which stands for all of it up to there. Prompts with different
/// `owner`s share none.
pub fn prefix_hashes(owner: impl Hash, text: &[u8]) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    owner.hash(&mut hasher);
    let so_far = |block: &[u8]| {
        hasher.write(block);
        hasher.finish()
    };
    text.chunks_exact(BLOCK_BYTES)
        .take(MOST_BLOCKS)
        .map(so_far)
        .collect()
}

pub struct Prefixes {
    newer: HashSet<u64>,
    older: HashSet<u64>,
    /// Decayed sums of the tokens that were taken to be cached, and of those that were.
    expected: f64,
    found: f64,
}

impl Default for Prefixes {
    fn default() -> Self {
        Self {
            newer: HashSet::new(),
            older: HashSet::new(),
            expected: 1.0,
            found: 1.0,
        }
    }
}

impl Prefixes {
    /// The share of a prompt of that many bytes that it has seen.
    pub fn seen(&self, hashes: &[u64], bytes: usize) -> f64 {
        let is_seen = |hash: &&u64| self.newer.contains(hash) || self.older.contains(hash);
        match hashes.iter().take_while(is_seen).count() {
            0 => 0.0,
            // The two prompts part somewhere in the next block.
            blocks => ((blocks as f64 + 0.5) * BLOCK_BYTES as f64 / bytes as f64).min(1.0),
        }
    }

    /// The share of what it has seen that it turns out to have cached.
    pub fn hit_rate(&self) -> f64 {
        (self.found / self.expected).min(1.0)
    }

    pub fn add(&mut self, hashes: &[u64]) {
        if self.newer.len() >= GENERATION_BLOCKS {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.extend(hashes);
    }

    pub fn observe(&mut self, seen_tokens: f64, cached_tokens: usize) {
        if seen_tokens > 0.0 {
            self.expected = 0.9 * self.expected + seen_tokens;
            self.found = 0.9 * self.found + cached_tokens as f64;
        }
    }
}

#[test]
fn only_the_same_start_from_the_same_owner_is_seen() {
    let (mut prefixes, text) = (Prefixes::default(), vec![b'a'; 10 * BLOCK_BYTES]);
    prefixes.add(&prefix_hashes("one", &text));
    let mut parted = text.clone();
    parted[4 * BLOCK_BYTES + 1] = b'b';
    let seen = |owner, text: &[u8]| prefixes.seen(&prefix_hashes(owner, text), text.len());
    assert_eq!(
        [seen("one", &text), seen("one", &parted), seen("two", &text)],
        [1.0, 0.45, 0.0]
    );
}
