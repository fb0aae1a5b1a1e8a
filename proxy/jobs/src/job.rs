//! A job, in the shape of OpenAI's batch. It is stored as this JSON too, so a new field needs a default.

use std::collections::BTreeMap;

use brim_backend::Error;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

const LONGEST_WINDOW_SECONDS: i64 = 7 * 86_400;

pub struct NewJob {
    pub input_file_id: String,
    pub endpoint: String,
    pub completion_window: String,
    pub metadata: Option<BTreeMap<String, String>>,
    /// In seconds.
    pub output_lifetime: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Validating,
    InProgress,
    Finalizing,
    Cancelling,
    Completed,
    Failed,
    Expired,
    Cancelled,
}

impl Status {
    pub fn has_ended(self) -> bool {
        matches!(
            self,
            Self::Completed | Self::Failed | Self::Expired | Self::Cancelled
        )
    }

    pub fn name(self) -> String {
        json!(self).as_str().unwrap_or_default().into()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(tag = "object", rename = "batch")]
pub struct Job {
    pub id: String,
    pub endpoint: String,
    pub input_file_id: String,
    pub completion_window: String,
    pub status: Status,
    pub output_file_id: Option<String>,
    pub error_file_id: Option<String>,
    /// Why the whole job failed.
    pub errors: Option<Value>,
    pub created_at: i64,
    pub expires_at: i64,
    pub in_progress_at: Option<i64>,
    pub finalizing_at: Option<i64>,
    pub cancelling_at: Option<i64>,
    pub completed_at: Option<i64>,
    pub failed_at: Option<i64>,
    pub expired_at: Option<i64>,
    pub cancelled_at: Option<i64>,
    pub request_counts: RequestCounts,
    pub usage: Usage,
    pub metadata: Option<BTreeMap<String, String>>,
    /// This and the next three are brim's own, and only for a job that is running.
    pub expected_at: Option<i64>,
    pub expected_cost: Option<f64>,
    pub at_risk: bool,
    pub waiting_for: Option<String>,
    #[serde(skip)]
    pub tenant: String,
    /// The file that its lines are read from: the input, or a copy of that in UTF-8.
    #[serde(skip)]
    pub(crate) source: String,
    /// In seconds.
    #[serde(skip)]
    pub(crate) output_lifetime: i64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RequestCounts {
    pub total: u64,
    pub completed: u64,
    pub failed: u64,
}

impl RequestCounts {
    pub fn done(self) -> u64 {
        self.completed + self.failed
    }
}

/// Of one answer, or of all that a job has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: usize,
    pub input_tokens_details: InputDetails,
    pub output_tokens: usize,
    pub output_tokens_details: OutputDetails,
    pub total_tokens: usize,
    pub cost: f64,
    pub charge: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct InputDetails {
    pub cached_tokens: usize,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OutputDetails {
    /// Typed clients need the field. A receipt doesn't count these apart, so it is 0.
    pub reasoning_tokens: usize,
}

impl From<brim_backend::Usage> for Usage {
    fn from(usage: brim_backend::Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputDetails {
                cached_tokens: usage.cached_tokens,
            },
            output_tokens: usage.completion_tokens,
            output_tokens_details: OutputDetails::default(),
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            cost: usage.cost,
            charge: usage.receipt.charge,
        }
    }
}

impl Job {
    pub(crate) fn new(tenant: &str, new: NewJob, output_lifetime: i64) -> Result<Self, Error> {
        let (window, created_at) = (window_seconds(&new.completion_window)?, crate::now());
        Ok(Self {
            id: format!("batch_{}", Uuid::now_v7().simple()),
            endpoint: new.endpoint,
            source: new.input_file_id.clone(),
            input_file_id: new.input_file_id,
            completion_window: new.completion_window,
            created_at,
            expires_at: created_at + window,
            metadata: new.metadata,
            tenant: tenant.into(),
            output_lifetime,
            ..Self::default()
        })
    }

    pub(crate) fn enter(&mut self, status: Status) {
        let since = match status {
            Status::Validating => return,
            Status::InProgress => &mut self.in_progress_at,
            Status::Finalizing => &mut self.finalizing_at,
            Status::Cancelling => &mut self.cancelling_at,
            Status::Completed => &mut self.completed_at,
            Status::Failed => &mut self.failed_at,
            Status::Expired => &mut self.expired_at,
            Status::Cancelled => &mut self.cancelled_at,
        };
        since.get_or_insert_with(crate::now);
        // Only its end takes a job out of `Cancelling`.
        if self.status != Status::Cancelling || status.has_ended() {
            self.status = status;
        }
        if status.has_ended() {
            (self.expected_at, self.expected_cost) = (None, None);
            (self.at_risk, self.waiting_for) = (false, None);
        }
    }

    pub(crate) fn fail(&mut self, code: &str, message: &str) {
        let error = json!({"code": code, "message": message, "param": null, "line": null});
        self.errors = Some(json!({"object": "list", "data": [error]}));
        self.enter(Status::Failed);
    }

    pub(crate) fn count_answer(&mut self, more: Usage) {
        let usage = &mut self.usage;
        usage.input_tokens += more.input_tokens;
        usage.input_tokens_details.cached_tokens += more.input_tokens_details.cached_tokens;
        usage.output_tokens += more.output_tokens;
        usage.total_tokens += more.total_tokens;
        usage.cost += more.cost;
        usage.charge = (usage.charge.into_iter().chain(more.charge)).reduce(|a, b| a + b);
        self.request_counts.completed += 1;
    }
}

fn window_seconds(window: &str) -> Result<i64, Error> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)];
    let seconds = units.into_iter().find_map(|(unit, seconds)| {
        let count: u32 = window.strip_suffix(unit)?.parse().ok()?;
        Some(i64::from(count) * seconds)
    });
    let is_allowed = |seconds: &i64| (1..=LONGEST_WINDOW_SECONDS).contains(seconds);
    let is_short = window.len() <= 8;
    (seconds.filter(is_allowed).filter(|_| is_short)).ok_or_else(|| {
        let problem = format!("must be a time such as 24h or 30m, up to 7d, not {window:.40}");
        Error::invalid("completion_window", problem)
    })
}
