//! The header of a GGUF file: its metadata, and where its tensors are. It reads no tensor, and knows
//! no block type.

mod header;
mod reader;
mod sampling;
mod split;
pub mod tokenizer;
mod value;

pub use header::{Header, TensorInfo, is_gguf};
pub use sampling::SamplingDefaults;
pub use split::{parts, split_name};
pub use value::Value;
