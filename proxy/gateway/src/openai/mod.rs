//! OpenAI's API, with vLLM's routes for tokenizing and brim's own for receipts and budgets.

mod batch;
mod body;
mod budgets;
mod document;
mod error;
mod logprobs;
mod message;
mod pooling;
mod receipts;
mod request;
mod response;
mod responses;
mod routes;
mod structured;
mod tools;
mod unsupported;
mod verbatim;
mod whole;

pub use body::{FromJson, List, Parsed, parse};
pub use error::{ApiError, status_and_code};
pub use message::RawMessage;
pub use receipts::response_id;
pub use request::{Label, check_template_kwargs, labelled};
pub use responses::ResponseStore;
pub use routes::{KEEP_ALIVE, identify, routes};
pub use tools::{RawTool, ToolChoice, read as read_tools};
