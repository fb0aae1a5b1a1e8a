//! The bounds on what a client can make the server hold or wait for. `docs/operations.md` lists them.

use std::time::Duration;

pub const HTTP_BODY_BYTES: usize = 16 << 20;
/// gRPC's own default. A message is decoded whole, into many times its size.
pub const GRPC_MESSAGE_BYTES: usize = 4 << 20;
pub const JSON_DEPTH: usize = 100;
pub const JSON_VALUES: usize = 1_000_000;
pub const MESSAGES: usize = 10_000;
pub const STOP_STRINGS: usize = 64;
pub const STOP_BYTES: usize = 1024;
/// Prompts times `n`.
pub const CHOICES: usize = 128;
pub const ECHOED_ENTRIES: usize = 1_000_000;
pub const LOGIT_BIASES: usize = 1024;
pub const TOOLS: usize = 512;
/// For all the schemas that one request has enforced.
pub const SCHEMA_BYTES: usize = 512 << 10;
pub const HEADER_BYTES: usize = 64 << 10;

/// A body or a job over this size waits for room, or for a turn.
pub const LARGE_BYTES: usize = 64 << 10;
/// For all large bodies that are being read or tokenized.
pub const ROOM_BYTES: usize = 128 << 20;
/// So that one tenant's slow uploads don't hold up the others'.
pub const TENANT_ROOM_BYTES: usize = ROOM_BYTES / 2;
/// Small jobs, large jobs and grammars' masks that are worked on beside the streams at once.
pub const JOBS: [usize; 3] = [8, 2, 8];
/// For gRPC's health and reflection, which need no key.
pub const KEYLESS_MESSAGE_BYTES: usize = 4 << 10;

/// Those that an operator sets.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// On each address.
    pub connections: usize,
    /// For a request's headers, from the connection or the last response.
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    /// A stream whose client takes nothing for this long is dropped.
    pub reader_timeout: Duration,
    pub step_timeout: Duration,
    /// How long open requests get once the server is asked to stop.
    pub drain: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 8192,
            // Past the 60 s for which load balancers keep an idle connection.
            header_timeout: Duration::from_secs(75),
            body_timeout: Duration::from_secs(60),
            reader_timeout: Duration::from_secs(60),
            step_timeout: Duration::from_secs(60),
            // Within the 30 s that Kubernetes allows by default.
            drain: Duration::from_secs(25),
        }
    }
}
