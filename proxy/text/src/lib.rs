//! Text to tokens and back: chat templates, tokenizers, grammars, stop strings, and the parser for
//! reasoning and tool calls. Nothing here is async.

mod budget;
mod detokenizer;
mod ebnf;
mod expansion;
#[cfg(test)]
mod format_tests;
mod gguf;
mod grammar;
mod lark;
mod markup;
mod parser;
mod pattern;
mod pooling;
mod python;
mod references;
mod schema;
mod size;
mod template;
mod tokenizer;
mod types;
mod vocabulary;

pub use detokenizer::Detokenizer;
pub use grammar::{GrammarCompiler, GrammarMatcher};
pub use markup::{Markup, Reasoning, ToolCallFormat};
pub use parser::OutputParser;
pub use pooling::{Encoded, Framed, Framing};
pub use size::chat_bytes;
pub use tokenizer::Tokenizer;
