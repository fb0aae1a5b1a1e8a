//! Anthropic's Messages API.

mod content;
mod error;
mod history;
mod request;
mod response;
mod routes;
mod signature;
mod stream;
mod tools;

pub use error::reshape as reshape_errors;
pub use routes::routes;
