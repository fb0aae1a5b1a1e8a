//! The fast loop: fills a step with all that fits before the earliest deadline in it.
//!
//! In order: decodes that are due, prompts that can still meet their TTFT, late prompts, then flex.
//! Decodes that could sit this step out go before the prompts, unless those are pressed for time.

use std::time::Duration;

use brim_meter::{BatchLimits, Targets};

use crate::draft::{Draft, Limit};
use crate::filling::Filling;
use crate::forecast::Answers;
use crate::prompts::Prompts;
use crate::roster::Roster;

/// Flex, and a tenant over its share, fill this share of others' TPOT target, so that those go on
/// earning slack.
const GUEST_STEP: f64 = 0.9;

/// What the planner is told for each step.
pub struct Situation<'a> {
    pub now: Duration,
    pub limits: &'a BatchLimits,
    pub targets: Targets,
    pub margin: f64,
    /// From the slow loop: past this many rows, a step is no cheaper.
    pub enough_rows: usize,
    pub answers: Answers,
}

pub fn fill(draft: &mut Draft, roster: &mut Roster, prompts: &mut Prompts, situation: &Situation) {
    roster.queue.relegate(situation.now);
    let outlook = prompts.line_up(roster, draft.model, situation);
    let [within_share, over_share, late, flex] = prompts.in_turn();

    let mut step = Filling::new(draft, roster, situation);
    step.due_decodes(outlook.displacer);
    if !outlook.pressed {
        step.other_decodes(|rank| !rank.is_flex);
        step.draft
            .bound_rows(situation.enough_rows, Limit::Occupancy);
    }
    step.prompts(within_share, outlook.displacer);
    step.other_decodes(|rank| !rank.is_flex && !rank.over_share);
    if !over_share.is_empty() {
        step.keep_pace_for(|rank| !rank.over_share, GUEST_STEP);
    }
    step.prompts(over_share, outlook.displacer);
    step.other_decodes(|rank| !rank.is_flex);

    step.draft
        .bound_rows(situation.enough_rows, Limit::Occupancy);
    if !late.is_empty() {
        step.keep_pace_for(|_| true, 1.0);
        step.prompts(late, None);
    }
    if !step.is_blocked && (!flex.is_empty() || step.has_flex_streams()) {
        step.keep_pace_for(|_| true, GUEST_STEP);
        step.other_decodes(|rank| rank.is_flex);
        step.prompts(flex, None);
    }
    prompts.age(roster);
}
