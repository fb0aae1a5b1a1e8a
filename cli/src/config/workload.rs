//! A workload file.

use std::path::Path;

use anyhow::Result;
use brim_loadtest::Length;
use serde::{Deserialize, Serialize};

pub use super::values::Burstiness;
use super::{Milliseconds, Positive, Within, file};

pub type Clients = Within<1, 100_000>;
pub type Requests = Within<1, 10_000_000>;
pub type TokenCount = Within<1, 2_000_000>;

#[derive(Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkloadFile {
    pub clients: Option<Clients>,
    pub rate: Option<Positive>,
    pub burstiness: Option<Burstiness>,
    pub requests: Option<Requests>,
    pub seconds: Option<Positive>,
    pub seed: Option<u64>,
    pub traffic: Vec<Traffic>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a [[traffic]] section")]
pub struct Traffic {
    pub name: Option<String>,
    pub share: Option<Positive>,
    pub prompt_tokens: Option<Lengths>,
    pub output_tokens: Option<Lengths>,
    pub prefix_tokens: Option<Within<0, 2_000_000>>,
    pub prefixes: Option<Requests>,
    pub ttft_ms: Option<Milliseconds>,
    pub tpot_ms: Option<Milliseconds>,
    pub service_tier: Option<String>,
    pub api_key_env: Option<String>,
}

impl Default for WorkloadFile {
    fn default() -> Self {
        Self {
            clients: None,
            rate: None,
            burstiness: None,
            requests: None,
            seconds: None,
            seed: None,
            traffic: vec![Traffic::default()],
        }
    }
}

impl file::Keys for WorkloadFile {}

impl WorkloadFile {
    pub fn read(path: &Path) -> Result<Self> {
        file::read(path)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "toml::Value")]
pub struct Lengths(Length);

impl From<Lengths> for Length {
    fn from(lengths: Lengths) -> Self {
        lengths.0
    }
}

impl TryFrom<toml::Value> for Lengths {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let count = |value: toml::Value| {
            value
                .try_into::<TokenCount>()
                .map(usize::from)
                .map_err(|error| error.message().to_owned())
        };
        let toml::Value::Table(mut table) = value else {
            return count(value).map(Length::fixed).map(Self);
        };
        let [min, max, median, p90] =
            ["min", "max", "median", "p90"].map(|key| table.remove(key).map(count).transpose());
        match (min?, max?, median?, p90?, table.is_empty()) {
            (Some(min), Some(max), None, None, true) if min <= max => Ok(Self(Length::Uniform { min, max })),
            (None, max, Some(median), Some(p90), true) if median <= p90 && p90 <= max.unwrap_or(p90) => {
                Ok(Self(Length::LogNormal { median, p90, max: max.unwrap_or(4 * p90) }))
            }
            _ => Err("must be a number, { min, max } or { median, p90, max }, each no less than the one before".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_gives_its_line_and_cause() {
        for (line, words) in [
            (
                "promt_tokens = 5",
                "nearest valid key is traffic.prompt_tokens",
            ),
            ("prompt_tokens = { min = 9, max = 2 }", "no less than"),
            (
                "prompt_tokens = { median = 9, p90 = 20, mean = 3 }",
                "{ median, p90, max }",
            ),
            ("output_tokens = 0", "from 1 to"),
            ("share = -1", "above 0"),
        ] {
            let error = file::parse::<WorkloadFile>(&format!("rate = 2\n[[traffic]]\n{line}"))
                .unwrap_err()
                .to_string();
            assert!(
                error.starts_with("line 3") && error.contains(words),
                "{error}"
            );
        }
    }
}
