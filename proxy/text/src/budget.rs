//! Bounds the work of compiling one request's grammar.
//!
//! llguidance can't be stopped while it compiles, and a small schema can take it all the memory
//! there is. So the work is counted first, in units of about what one enum value takes.

use anyhow::{Result, ensure};

const MAX_WORK: usize = 100_000;

pub struct Budget {
    left: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { left: MAX_WORK }
    }
}

impl Budget {
    pub fn left(&self) -> usize {
        self.left
    }

    /// A failure uses up what was left, so that work which fails can't be tried again and again.
    pub fn spend(&mut self, work: usize) -> Result<()> {
        let fits = work <= self.left;
        self.left = self.left.saturating_sub(work);
        ensure!(
            fits,
            "it is too large or complex, at over the limit of {MAX_WORK} units of work"
        );
        Ok(())
    }

    /// For an attempt that may fail, and must leave something for the next.
    pub fn with_half<T>(&mut self, attempt: impl FnOnce(&mut Self) -> T) -> T {
        let kept = self.left / 2;
        self.left -= kept;
        let result = attempt(self);
        self.left += kept;
        result
    }
}
