//! Counts the engine crashes that a sequence was in, to find the request that causes them.

/// After this many crashes with no progress, a sequence runs alone. After as many alone, it fails.
const THRESHOLD: u8 = 2;

#[derive(Clone, Copy, Default)]
pub struct CrashCount {
    crashes: u8,
    crashes_alone: u8,
    /// The counts are reset once the sequence has computed this many positions.
    cleared_at: usize,
}

impl CrashCount {
    /// `end` is a position that the sequence has never reached.
    pub fn crashed(&mut self, end: usize, alone: bool) {
        self.crashes = self.crashes.saturating_add(1);
        self.crashes_alone += u8::from(alone);
        self.cleared_at = self.cleared_at.max(end);
    }

    pub fn reached(&mut self, computed: usize) {
        if computed >= self.cleared_at {
            *self = Self::default();
        }
    }

    pub fn is_suspect(self) -> bool {
        self.crashes >= THRESHOLD
    }

    pub fn is_culprit(self) -> bool {
        self.crashes_alone >= THRESHOLD
    }
}
