//! A stored file, in OpenAI's shape.

use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "object", rename = "file")]
pub struct File {
    pub id: String,
    pub bytes: u64,
    pub created_at: i64,
    pub expires_at: i64,
    /// Only a label. On disk a file has its id for a name.
    pub filename: String,
    pub purpose: String,
    status: &'static str,
}

impl File {
    pub const INPUT: &str = "batch";
    pub(crate) const OUTPUT: &str = "batch_output";

    pub(crate) fn new(
        id: String,
        bytes: u64,
        [created_at, expires_at]: [i64; 2],
        filename: String,
        purpose: String,
    ) -> Self {
        Self {
            id,
            bytes,
            created_at,
            expires_at,
            filename,
            purpose,
            status: "processed",
        }
    }
}
