//! OpenAI's API, with vLLM's routes for tokenizing and brim's own for receipts.

mod body;
mod error;
mod logprobs;
mod message;
mod receipts;
mod request;
mod response;
mod responses;
mod routes;
mod structured;
mod tools;
mod unsupported;
mod verbatim;

pub use error::{ApiError, body as error_body};
pub use message::RawMessage;
pub use responses::ResponseStore;
pub use routes::routes;
pub use tools::{RawTool, read as read_tools};
