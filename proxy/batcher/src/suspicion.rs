//! Finds the request that crashes the engine, by running those that might alone.

/// Crashes with no progress between them that make a sequence a suspect, and alone, guilty.
const STRIKES: u8 = 2;

#[derive(Clone, Copy, Default)]
pub struct Suspicion {
    crashes: u8,
    crashes_alone: u8,
    /// Computing this many positions clears it.
    cleared_at: usize,
}

impl Suspicion {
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
        self.crashes >= STRIKES
    }

    pub fn is_guilty(self) -> bool {
        self.crashes_alone >= STRIKES
    }
}
