//! Where a later request is likely to resume from this one. A window's blocks and a recurrent state
//! can't be kept for every position, so they are kept for these.

use brim_step::BLOCK_TOKENS;

/// A chat template may rewrite this many tokens at the end of a prompt when it renders the next turn.
const REWRITTEN_TOKENS: usize = 8;

/// Positions on block boundaries.
#[derive(Clone, Copy)]
pub struct ReusePoints {
    /// Where the prompt leaves an earlier one, as it does after a shared system prompt. Known on admission.
    pub branch: Option<usize>,
    /// Where the next turn resumes if it renders the answer differently, as it does without reasoning.
    pub prompt_end: usize,
    /// More choices of this prompt will follow, so `prompt_end` is sure to be reused.
    pub is_shared: bool,
}

impl ReusePoints {
    pub fn of_prompt(tokens: usize, is_shared: bool) -> Self {
        Self {
            branch: None,
            prompt_end: tokens.saturating_sub(REWRITTEN_TOKENS) / BLOCK_TOKENS * BLOCK_TOKENS,
            is_shared,
        }
    }

    /// In order.
    pub fn positions(&self) -> [usize; 2] {
        let branch = self.branch.unwrap_or(0);
        [branch.min(self.prompt_end), branch.max(self.prompt_end)]
    }
}
