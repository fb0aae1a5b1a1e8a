//! What to send, and when.
//!
//! The seed fixes arrivals and lengths. The prompts' own tokens come from a salt that is new for each
//! run, so that no cache flatters a later run or a later target.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use brim_meter::Targets;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::{Distribution, Gamma, StandardNormal, weighted::WeightedIndex};
use serde::Serialize;

use crate::prompt::Prompt;
use crate::trace::Trace;

/// The fewest requests in a run that is bounded by time, so that attainment means something.
const FEWEST_TIMED: usize = 20;
/// A normal distribution's 90th percentile, in standard deviations.
const NORMAL_P90: f64 = 1.2816;

#[derive(Clone, Debug)]
pub struct Workload {
    pub source: Source,
    pub arrivals: Arrivals,
    /// The most requests in flight.
    pub clients: Option<usize>,
    pub extent: Extent,
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub enum Source {
    Synthetic(Vec<Group>),
    /// All in one group, whose lengths serve only where the trace gives none.
    Trace(Arc<Trace>, Group),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrivals {
    /// Each client sends its next request when its last one ends.
    Closed,
    /// Gamma-distributed gaps with this coefficient of variation: 1 is Poisson, 0 is evenly spaced.
    /// A rate of zero is left for a sweep to choose.
    Random { rate: f64, burstiness: f64 },
    /// The trace's own times, this many times as fast.
    Replay { speed: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    Requests(usize),
    /// How long to send for; those in flight then finish. A rate sends at least [`FEWEST_TIMED`].
    Time(Duration),
}

/// One kind of traffic: a tenant, a class, or a use.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: String,
    pub share: f64,
    pub prompt_tokens: Length,
    pub output_tokens: Length,
    /// Each prompt begins with one of `prefixes` shared beginnings of this many tokens.
    pub prefix_tokens: usize,
    pub prefixes: usize,
    pub targets: Targets,
    /// Whether the server is told the targets.
    pub sends_targets: bool,
    pub service_tier: Option<String>,
    pub api_key: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Length {
    Uniform {
        min: usize,
        max: usize,
    },
    LogNormal {
        median: usize,
        p90: usize,
        max: usize,
    },
}

#[derive(Clone, Debug)]
pub struct Planned {
    /// From the start of the run. `None` is as soon as a client is free.
    pub due: Option<Duration>,
    pub group: usize,
    pub prompt: Prompt,
    pub output_tokens: usize,
}

/// What a workload adds up to. Real prompts' tokens are not known until a server counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Totals {
    pub requests: usize,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    pub longest_prompt: usize,
    pub span_seconds: f64,
}

impl Group {
    /// `flex` work has no targets unless it is given its own, so it can't miss them.
    pub fn has_targets(&self) -> bool {
        self.sends_targets || self.service_tier.as_deref() != Some("flex")
    }
}

impl Length {
    pub fn fixed(tokens: usize) -> Self {
        Self::Uniform {
            min: tokens,
            max: tokens,
        }
    }

    fn sample(self, random: &mut StdRng) -> usize {
        match self {
            Self::Uniform { min, max } => random.random_range(min..=max),
            Self::LogNormal { median, p90, max } => {
                let spread = (p90 as f64 / median as f64).ln() / NORMAL_P90;
                let deviations: f64 = StandardNormal.sample(random);
                ((median as f64 * (spread * deviations).exp()).round() as usize).clamp(1, max)
            }
        }
    }
}

impl std::fmt::Display for Length {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Uniform { min, max } if min == max => write!(f, "{min}"),
            Self::Uniform { min, max } => write!(f, "{min} to {max}"),
            Self::LogNormal { median, .. } => write!(f, "about {median}"),
        }
    }
}

impl std::fmt::Display for Totals {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "{} prompt tokens (the longest prompt has {}) and {} output tokens, over {:.1} s",
            self.prompt_tokens, self.longest_prompt, self.output_tokens, self.span_seconds
        )
    }
}

impl Workload {
    pub fn groups(&self) -> &[Group] {
        match &self.source {
            Source::Synthetic(groups) => groups,
            Source::Trace(_, group) => std::slice::from_ref(group),
        }
    }

    /// Requests a second, unless the loop is closed.
    pub fn rate(&self) -> Option<f64> {
        match (self.arrivals, &self.source) {
            (Arrivals::Random { rate, .. }, _) => (rate > 0.0).then_some(rate),
            (Arrivals::Replay { speed }, Source::Trace(trace, _)) => Some(speed * trace.rate()?),
            _ => None,
        }
    }

    /// The same traffic at another mean rate. A trace keeps its bursts.
    pub fn at_rate(&self, rate: f64) -> Self {
        let arrivals = match (self.arrivals, self.rate()) {
            (Arrivals::Replay { speed }, Some(own)) => Arrivals::Replay {
                speed: speed * rate / own,
            },
            (Arrivals::Random { burstiness, .. }, _) => Arrivals::Random { rate, burstiness },
            _ => Arrivals::Random {
                rate,
                burstiness: 1.0,
            },
        };
        Self {
            arrivals,
            ..self.clone()
        }
    }

    /// `None` for a closed loop that is bounded by time.
    pub fn requests(&self) -> Option<usize> {
        let wanted = match (self.extent, self.arrivals) {
            (Extent::Requests(requests), _) => requests,
            (Extent::Time(_), Arrivals::Closed) => return None,
            (Extent::Time(time), _) => {
                ((time.as_secs_f64() * self.rate().unwrap_or(0.0)) as usize).max(FEWEST_TIMED)
            }
        };
        Some(match (&self.source, self.arrivals, self.extent) {
            (Source::Trace(trace, _), Arrivals::Replay { speed }, Extent::Time(time)) => trace
                .count_before(time.as_secs_f64() * speed)
                .max(FEWEST_TIMED)
                .min(trace.len()),
            (Source::Trace(trace, _), Arrivals::Replay { .. }, _) => wanted.min(trace.len()),
            _ => wanted,
        })
    }

    pub fn plan(&self, salt: u64) -> Result<impl Iterator<Item = Planned> + '_> {
        let shares = WeightedIndex::new(self.groups().iter().map(|group| group.share))?;
        let gaps = match self.arrivals {
            Arrivals::Random { burstiness, .. } if burstiness > 0.0 => {
                Some(Gamma::new(burstiness.powi(-2), burstiness.powi(2))?)
            }
            _ => None,
        };
        // Two streams, so that a change of rate keeps the same requests.
        let (mut random, mut clock) = (
            StdRng::seed_from_u64(self.seed),
            StdRng::seed_from_u64(!self.seed),
        );
        // Gaps are scaled to a mean of exactly 1, or a short run would offer another rate than it says.
        let gap_count = self.requests().unwrap_or(0).saturating_sub(1).min(1 << 20);
        let total = gaps.map_or(0.0, |gaps| {
            gaps.sample_iter(clock.clone()).take(gap_count).sum()
        });
        let gap_scale = if total > 1e-9 {
            gap_count as f64 / total
        } else {
            1.0
        };
        let mut next_due = 0.0;
        Ok(
            (0..self.requests().unwrap_or(usize::MAX)).map(move |index| {
                let group_index = shares.sample(&mut random);
                let group = &self.groups()[group_index];
                let output_tokens = group.output_tokens.sample(&mut random);
                let (at, prompt, output_tokens) = match &self.source {
                    Source::Trace(trace, _) => {
                        let entry = trace.entry(index);
                        (
                            entry.at,
                            entry.prompt(salt, index, trace),
                            entry.output_tokens.unwrap_or(output_tokens),
                        )
                    }
                    Source::Synthetic(_) => {
                        let prefix = [
                            0,
                            group_index as u64,
                            random.random_range(0..group.prefixes as u64),
                        ];
                        let own = group.prompt_tokens.sample(&mut random);
                        let parts = [(prefix, group.prefix_tokens), ([1, index as u64, 0], own)];
                        (0.0, Prompt::random(salt, parts), output_tokens)
                    }
                };
                let due = match self.arrivals {
                    Arrivals::Closed => None,
                    Arrivals::Replay { speed } => Some(at / speed),
                    Arrivals::Random { rate, .. } => {
                        let due = next_due;
                        next_due +=
                            gaps.map_or(1.0, |gaps| gap_scale * gaps.sample(&mut clock)) / rate;
                        Some(due)
                    }
                };
                let due = due.map(|seconds| Duration::from_secs_f64(seconds.min(u32::MAX.into())));
                Planned {
                    due,
                    group: group_index,
                    prompt,
                    output_tokens,
                }
            }),
        )
    }

    pub fn totals(&self) -> Result<Totals> {
        let unchosen = matches!(self.arrivals, Arrivals::Random { rate: 0.0, .. });
        ensure!(
            self.requests().is_some() && !unchosen,
            "a sweep, or a closed loop that is bounded by time, has no totals until it has run"
        );
        let mut totals = Totals::default();
        for planned in self.plan(0)? {
            let prompt_tokens = planned.prompt.tokens().unwrap_or(0);
            totals.requests += 1;
            totals.prompt_tokens += prompt_tokens as u64;
            totals.output_tokens += planned.output_tokens as u64;
            totals.longest_prompt = totals.longest_prompt.max(prompt_tokens);
            totals.span_seconds = planned.due.unwrap_or_default().as_millis() as f64 / 1e3;
        }
        Ok(totals)
    }

    /// In a sentence.
    pub fn describe(&self, swept: bool) -> String {
        let extent = match (self.requests(), self.extent) {
            (Some(requests), extent) if !swept || matches!(extent, Extent::Requests(_)) => {
                format!("{requests} requests")
            }
            (_, Extent::Time(time)) => format!("{time:?} of requests"),
            _ => "Requests".into(),
        };
        let rate = self
            .rate()
            .filter(|_| !swept)
            .map_or("at each rate".into(), |rate| {
                format!("at {rate:.2} a second")
            });
        let arrivals = match self.arrivals {
            Arrivals::Closed => "in a closed loop".into(),
            Arrivals::Replay { .. } => format!("replayed {rate}"),
            Arrivals::Random {
                burstiness: 1.0, ..
            } => format!("{rate} (Poisson)"),
            Arrivals::Random { burstiness, .. } => format!("{rate} (burstiness {burstiness})"),
        };
        let clients = self
            .clients
            .map_or(String::new(), |clients| format!(", {clients} at a time"));
        let content = match &self.source {
            Source::Trace(trace, _) => format!("from {}", trace.name),
            Source::Synthetic(groups) => {
                let describe = |group: &Group| {
                    let name = if groups.len() > 1 {
                        format!("{}: ", group.name)
                    } else {
                        String::new()
                    };
                    let shared = if group.prefix_tokens > 0 {
                        format!("{} shared and ", group.prefix_tokens)
                    } else {
                        String::new()
                    };
                    format!(
                        "{name}{shared}{} tokens in, {} out",
                        group.prompt_tokens, group.output_tokens
                    )
                };
                groups.iter().map(describe).collect::<Vec<_>>().join("; ")
            }
        };
        format!("{extent} {arrivals}{clients}; {content}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(name: &str, share: f64) -> Group {
        Group {
            name: name.into(),
            share,
            prompt_tokens: Length::LogNormal {
                median: 200,
                p90: 800,
                max: 5000,
            },
            output_tokens: Length::Uniform { min: 10, max: 20 },
            prefix_tokens: 0,
            prefixes: 1,
            targets: Targets {
                ttft: Duration::MAX,
                tpot: Duration::MAX,
            },
            sends_targets: false,
            service_tier: None,
            api_key: None,
        }
    }

    fn plan(burstiness: f64, seed: u64) -> Vec<Planned> {
        let workload = Workload {
            source: Source::Synthetic(vec![group("a", 9.0), group("b", 1.0)]),
            arrivals: Arrivals::Random {
                rate: 50.0,
                burstiness,
            },
            clients: None,
            extent: Extent::Requests(40_000),
            seed,
        };
        workload.plan(0).unwrap().collect()
    }

    #[track_caller]
    fn assert_near(found: f64, expected: f64) {
        assert!(
            (found - expected).abs() <= 0.05 * expected + 1e-6,
            "{found} is not {expected}"
        );
    }

    #[test]
    fn arrivals_have_the_rate_and_burstiness_asked_for() {
        for burstiness in [0.0, 1.0, 3.0] {
            let plan = plan(burstiness, 1);
            let gaps: Vec<_> = plan
                .windows(2)
                .map(|two| (two[1].due.unwrap() - two[0].due.unwrap()).as_secs_f64())
                .collect();
            let mean = gaps.iter().sum::<f64>() / gaps.len() as f64;
            let variance =
                gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / gaps.len() as f64;
            assert!((mean - 0.02).abs() < 1e-9);
            assert_near(variance.sqrt() / mean, burstiness);
        }
    }

    #[test]
    fn lengths_and_shares_follow_their_description_and_the_seed() {
        let lengths = |plan: &[Planned]| {
            plan.iter()
                .map(|p| p.prompt.tokens().unwrap())
                .collect::<Vec<_>>()
        };
        let first = plan(1.0, 1);
        let mut sorted = lengths(&first);
        assert!(sorted == lengths(&plan(3.0, 1)) && sorted != lengths(&plan(1.0, 2)));
        sorted.sort_unstable();
        assert_near(sorted[20_000] as f64, 200.0);
        assert_near(sorted[36_000] as f64, 800.0);
        assert_eq!(sorted.last(), Some(&5000));
        assert_near(first.iter().filter(|p| p.group == 1).count() as f64, 4000.0);
        assert!(first.iter().all(|p| (10..=20).contains(&p.output_tokens)));
    }
}
