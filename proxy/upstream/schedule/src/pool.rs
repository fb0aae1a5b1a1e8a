//! The time that an upstream has spent on prompts, and each prompt's part of it.
//!
//! Which of several waiting prompts a step computed can't be seen. But once none waits, the pool holds
//! exactly the time of those that are done. So prompts are settled a window at a time, each in proportion
//! to what the model expects of it, and the model learns only from whole windows.

use brim_meter::{Measurement, TokenKind, Work};

use crate::learner::Learner;

/// Under load some prompt always waits, so a window ends after this many seconds at the latest.
const WINDOW_SECONDS: f64 = 2.0;
/// A prompt takes up what earlier ones left, up to this many times its own part.
const MOST_CATCH_UP: f64 = 1.3;

/// In seconds: how long prompts count as recent.
const MEMORY: f64 = 4.0;

/// The seconds that the model expects of prompts.
#[derive(Clone, Copy)]
pub struct Expected {
    /// Those that are done and have not claimed their time.
    pub owed: f64,
    pub pending: f64,
}

#[derive(Default)]
pub struct Pool {
    /// All that was ever added.
    pub total: f64,
    unclaimed: f64,
    window: Window,
    /// The share of recent time that went to prompts.
    pub recent_share: f64,
}

#[derive(Default)]
struct Window {
    /// Its steps, with their decodes and the prompts that have claimed.
    steps: Measurement,
    pooled: f64,
    /// The time that pending prompts had used before it began.
    brought: f64,
    /// The prompts that have claimed, and what was expected of them.
    prompts: Work,
    expected: f64,
    /// It holds work that could not be counted.
    is_murky: bool,
}

impl Pool {
    /// `seconds` of those steps went to prompts.
    pub fn add(&mut self, steps: Measurement, seconds: f64) {
        let all = &mut self.window.steps;
        (all.work, all.steps, all.seconds) = (
            all.work + steps.work,
            all.steps + steps.steps,
            all.seconds + steps.seconds,
        );
        self.window.pooled += seconds;
        self.unclaimed += seconds;
        self.total += seconds;
    }

    /// A step has taken `seconds`, and `total` was `before` when it began.
    pub fn end_step(&mut self, seconds: f64, before: f64) {
        let weight = 1.0 - (-seconds / MEMORY).exp();
        let share = (self.total - before) / seconds.max(1e-9);
        self.recent_share += weight * (share - self.recent_share);
    }

    pub fn is_overdue(&self) -> bool {
        self.window.steps.seconds > WINDOW_SECONDS
    }

    /// The seconds that a prompt may claim for each one that is expected of it.
    pub fn rate(&self, Expected { owed, pending }: Expected) -> f64 {
        // Pending prompts may have had none of their time, or all of it.
        let within = |rate: f64, seconds: f64, done: f64| {
            rate.min(seconds / done).max(seconds / (done + pending))
        };
        let window = &self.window;
        let of_window = within(1.0, window.brought + window.pooled, window.expected + owed);
        within(of_window, self.unclaimed, owed).min(MOST_CATCH_UP * of_window)
    }

    /// `work` is `None` if the time is also for tokens that were not seen.
    pub fn claim(&mut self, work: Option<Work>, expected: f64, seconds: f64) {
        self.unclaimed = (self.unclaimed - seconds).max(0.0);
        let window = &mut self.window;
        (window.prompts, window.expected) = (
            window.prompts + work.unwrap_or(Work::NONE),
            window.expected + expected,
        );
        window.is_murky |= work.is_none();
    }

    /// Once every prompt that is done has claimed.
    pub fn end_window(&mut self, pending: f64, learner: &mut Learner, now: f64) {
        let next = Window {
            brought: self.unclaimed.min(pending),
            ..Window::default()
        };
        let Window {
            mut steps,
            pooled,
            prompts,
            expected,
            is_murky,
            ..
        } = std::mem::replace(&mut self.window, next);
        if !is_murky && pending < expected {
            let alone = learner.seconds(TokenKind::Prompt, prompts);
            learner.follow(TokenKind::Prompt, prompts, alone * pooled / expected);
            (steps.work, steps.steps) = (steps.work + prompts, steps.steps.max(1.0));
            learner.record(TokenKind::Prompt, steps, now);
        }
    }
}
