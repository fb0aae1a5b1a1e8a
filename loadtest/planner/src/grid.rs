//! The settings that a simulation tries.

use brim_batcher::{Policy, Settings};

/// Every combination, each with a name. An empty list stands for all policies, or for `base`'s limit.
pub fn grid(
    base: Settings,
    policies: &[Policy],
    sequences: &[usize],
    step_tokens: &[usize],
) -> Vec<(String, Settings)> {
    fn or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
        if given.is_empty() { default } else { given }
    }
    let mut grid = Vec::new();
    for &policy in or(policies, &Policy::ALL) {
        for &max_sequences in or(sequences, &[base.max_sequences]) {
            for &max_step_tokens in or(step_tokens, &[base.max_step_tokens]) {
                let name = match sequences.len() + step_tokens.len() {
                    0 => policy.name().into(),
                    _ => format!("{} {max_sequences}/{max_step_tokens}", policy.name()),
                };
                if grid.iter().all(|(other, _)| *other != name) {
                    grid.push((
                        name,
                        Settings {
                            policy,
                            max_sequences,
                            max_step_tokens,
                            ..base
                        },
                    ));
                }
            }
        }
    }
    grid
}
