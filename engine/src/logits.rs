//! One row's [`Rules`], with the lists that they point into.

use brim_step::{Adjustment, Rules, TokenId};

#[derive(Clone, Copy)]
pub struct LogitsProcessor<'a> {
    pub forced: Option<TokenId>,
    pub adjustments: &'a [Adjustment],
    pub mask: &'a [u32],
}

impl<'a> LogitsProcessor<'a> {
    pub fn new(rules: &Rules, adjustments: &'a [Adjustment], masks: &'a [u32]) -> Self {
        Self {
            forced: rules.forced,
            adjustments: &adjustments[rules.adjustments.clone()],
            mask: &masks[rules.mask.clone()],
        }
    }
}
