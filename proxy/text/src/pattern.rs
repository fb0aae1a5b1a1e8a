//! Checks a regular expression before it goes into a grammar.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use llguidance::derivre::{Regex, RegexBuilder};
use llguidance::regex_to_lark;

use crate::budget::Budget;

/// One step of the matcher can take memory by the square of this.
pub const MAX_PATTERN_BYTES: usize = 8 << 10;
/// One step of the matcher can take seconds in repeats that are nested far deeper.
const MAX_NESTING: usize = 32;
/// The length of the text that a pattern is tried on.
const TRIAL_BYTES: usize = 128;
/// The most fuel, in the matcher's own measure, that a byte late in that text may take on average.
const MAX_BYTE_FUEL: u64 = 400;
const FUEL_PER_UNIT: u64 = 100;

static IGNORES_CASE: LazyLock<Option<regex::Regex>> =
    LazyLock::new(|| regex::Regex::new(r"\(\?[a-zA-Z]*i").ok());

#[derive(Clone, Copy)]
pub enum Span {
    /// It must match all of the text.
    Whole,
    /// It may match anywhere in the text, as in a JSON schema.
    Anywhere,
}

/// The work of parsing it once.
pub fn work(pattern: &str) -> usize {
    let count = |text: &str| pattern.matches(text).count();
    // Folding a class's case visits each of its characters, of which there can be a million.
    let folded = match IGNORES_CASE
        .as_ref()
        .is_some_and(|flag| flag.is_match(pattern))
    {
        true => pattern
            .chars()
            .filter(|&c| c == '\\' || c == '^' || !c.is_ascii())
            .count(),
        false => 0,
    };
    20 + pattern.len() / 8 + 20 * (count(r"\p") + count(r"\P")) + 250 * folded
}

/// Gives the pattern as llguidance should have it.
pub fn check(pattern: &str, span: Span, budget: &mut Budget) -> Result<String> {
    ensure!(
        pattern.len() <= MAX_PATTERN_BYTES,
        "a pattern has {} bytes; the limit is {MAX_PATTERN_BYTES}",
        pattern.len()
    );
    ensure!(
        nesting(pattern) <= MAX_NESTING,
        "a pattern's groups are over the limit of {MAX_NESTING} levels deep"
    );
    budget.spend(work(pattern))?;
    // llguidance reads a group of this name as a lookahead.
    let pattern = pattern
        .replace("(?P<stop>", "(?:")
        .replace("(?<stop>", "(?:");
    let (mut builder, spelled) = (RegexBuilder::new(), regex_to_lark(&pattern, "dw"));
    let parsed = match span {
        Span::Whole => builder.mk_regex(&spelled),
        Span::Anywhere => builder.mk_regex_for_serach(&spelled),
    };
    let parsed = parsed.map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default();
        let cause = cause.trim_start_matches("error: ");
        anyhow!("in a pattern, {cause:.100}: {pattern:.100}")
    })?;
    let fuel = late_fuel(builder.to_regex(parsed), budget)?;
    ensure!(
        fuel <= MAX_BYTE_FUEL,
        "a pattern can match one text in too many ways, which makes it too slow: {pattern:.100}"
    );
    Ok(pattern)
}

fn nesting(pattern: &str) -> usize {
    let (mut depth, mut deepest, mut in_class) = (0_usize, 0, false);
    let mut bytes = pattern.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'[' | b']' => in_class = byte == b'[',
            b'(' if !in_class => depth += 1,
            b')' if !in_class => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// For a Lark grammar. The pattern must have been checked.
pub fn as_lark(pattern: &str) -> String {
    match pattern {
        "" => r#""""#.into(),
        _ => format!("/{}/", regex_to_lark(pattern, "dw")),
    }
}

/// Feeds the pattern its costliest byte each time, and gives the mean cost in the second half.
/// A pattern such as `(a{1,999}){1,999}` starts cheap, and would fail in mid-answer.
fn late_fuel(mut regex: Regex, budget: &mut Budget) -> Result<u64> {
    let (mut state, mut late) = (regex.initial_state(), 0);
    for place in 0..TRIAL_BYTES {
        let mut costliest = None;
        for byte in 0..=u8::MAX {
            let before = regex.cost();
            let next = regex.transition(state, byte);
            let after = regex.cost();
            budget.spend((after / FUEL_PER_UNIT - before / FUEL_PER_UNIT) as usize)?;
            if !next.is_dead() && after - before > costliest.map_or(0, |(fuel, _)| fuel) {
                costliest = Some((after - before, next));
            }
        }
        let Some((fuel, next)) = costliest else { break };
        state = next;
        late += if place < TRIAL_BYTES / 2 { 0 } else { fuel };
    }
    Ok(late / (TRIAL_BYTES / 2) as u64)
}
