//! What each server calls the quantities that an audit needs, and how to read its metrics page.

use std::collections::HashMap;

use brim_scrape::Sample;
use regex::Regex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantity {
    PromptTokens,
    OutputTokens,
    Running,
    Waiting,
    CachedTokens,
    Requests,
    KvUsage,
    Preemptions,
    /// The most tokens that a request has had, prompt and answer together.
    Longest,
}

use Quantity::*;

impl Quantity {
    pub fn is_counter(self) -> bool {
        matches!(
            self,
            PromptTokens | OutputTokens | CachedTokens | Requests | Preemptions
        )
    }

    /// What follows if its metric is missing. `None` if no audit can be made.
    pub fn without_it(self) -> Option<&'static str> {
        match self {
            PromptTokens | OutputTokens | Running => None,
            Waiting => Some("no request is taken to have waited"),
            CachedTokens => Some("no token is taken to have come from the cache"),
            Requests | Longest => Some("lengths are guessed from how often the counters moved"),
            KvUsage | Preemptions => Some("a full KV pool may be taken for a batch limit"),
        }
    }
}

#[derive(Debug)]
pub struct Dialect {
    pub server: &'static str,
    pub prefix: &'static str,
    pub prompts_include_cached: bool,
    /// The first of each quantity's names that a page has is used.
    pub names: &'static [(Quantity, &'static [&'static str])],
}

pub const DIALECTS: [Dialect; 3] = [
    Dialect {
        server: "vLLM",
        prefix: "vllm",
        prompts_include_cached: true,
        names: &[
            (PromptTokens, &["prompt_tokens_total"]),
            (OutputTokens, &["generation_tokens_total"]),
            (Running, &["num_requests_running"]),
            (Waiting, &["num_requests_waiting"]),
            (
                CachedTokens,
                &[
                    "prompt_tokens_cached_total",
                    "prefix_cache_hits_total",
                    "gpu_prefix_cache_hits_total",
                ],
            ),
            (Requests, &["request_success_total"]),
            (KvUsage, &["kv_cache_usage_perc", "gpu_cache_usage_perc"]),
            (Preemptions, &["num_preemptions_total"]),
        ],
    },
    Dialect {
        server: "SGLang",
        prefix: "sglang",
        prompts_include_cached: true,
        names: &[
            (PromptTokens, &["prompt_tokens_total"]),
            (OutputTokens, &["generation_tokens_total"]),
            (Running, &["num_running_reqs"]),
            (Waiting, &["num_queue_reqs"]),
            (CachedTokens, &["cached_tokens_total"]),
            (Requests, &["num_requests_total"]),
            (KvUsage, &["token_usage"]),
        ],
    },
    Dialect {
        server: "llama.cpp",
        prefix: "llamacpp",
        prompts_include_cached: false,
        names: &[
            (PromptTokens, &["prompt_tokens_total"]),
            (OutputTokens, &["tokens_predicted_total"]),
            (Running, &["requests_processing"]),
            (Waiting, &["requests_deferred"]),
            (CachedTokens, &["prompt_tokens_cached_total"]),
            (Longest, &["n_tokens_max"]),
        ],
    },
];

/// By quantity, then by the labels that tell one engine or model from another.
pub type Readings = HashMap<Quantity, HashMap<String, f64>>;

pub struct Parser {
    /// The ranks of one model-parallel engine each report the same requests.
    rank: Regex,
}

impl Parser {
    pub fn new() -> Result<Self, regex::Error> {
        Ok(Self {
            rank: Regex::new(r#"\b(?:tp|pp|moe_ep|ep)_rank="[^"]*""#)?,
        })
    }

    pub fn read(&self, dialect: &Dialect, samples: &[Sample]) -> Readings {
        let mut readings = Readings::new();
        for &(quantity, names) in dialect.names {
            let of = |wanted: &'static str| {
                samples
                    .iter()
                    .filter(move |sample| dialect.own_name(sample.name) == Some(wanted))
            };
            let found = names.iter().find(|name| of(name).next().is_some());
            for Sample { labels, value, .. } in found.into_iter().flat_map(|name| of(name)) {
                let series = readings
                    .entry(quantity)
                    .or_default()
                    .entry(self.rank.replace_all(labels, "").into())
                    .or_default();
                *series = value.max(*series);
            }
        }
        readings
    }
}

impl Dialect {
    /// Some proxies and versions turn the colon into an underscore.
    pub fn own_name<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(self.prefix)?.strip_prefix([':', '_'])
    }
}
