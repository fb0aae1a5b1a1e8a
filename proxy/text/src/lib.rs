//! Text to tokens and back: chat templates, tokenizers, grammars, stop strings, and the parser for
//! reasoning and tool calls. Nothing here is async.

mod detokenizer;
mod grammar;
mod lark;
mod markup;
mod parser;
mod python;
mod size;
mod template;
mod tokenizer;
mod vocabulary;

pub use detokenizer::Detokenizer;
pub use grammar::{GrammarCompiler, GrammarMatcher};
pub use markup::{Reasoning, ToolCallFormat};
pub use parser::OutputParser;
pub use size::{chat_bytes, schema_bytes};
pub use tokenizer::Tokenizer;
