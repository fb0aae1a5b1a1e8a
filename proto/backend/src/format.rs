//! What an answer may be, and the tools that it may call.

use serde_json::{Map, Value};

/// For a request's constraint and its strict tools together.
pub const MAX_SCHEMA_BYTES: usize = 512 << 10;

/// A JSON schema.
pub type Schema = Map<String, Value>;

/// What an answer may be: free text, text under a constraint, or tool calls.
#[derive(Clone, Default)]
pub struct OutputFormat {
    /// What an answer must fit unless it is a tool call.
    pub constraint: Option<Constraint>,
    /// The request's field that gave the constraint, if it is not `response_format`.
    pub constraint_field: Option<&'static str>,
    /// The tools that may be called.
    pub tools: Vec<Tool>,
    /// The model is also shown tools that it may not call.
    pub shows_other_tools: bool,
    pub must_call: bool,
    pub at_most_one_call: bool,
}

impl OutputFormat {
    /// Whether it takes a grammar to hold the model to it.
    pub fn is_enforced(&self) -> bool {
        self.constraint.is_some()
            || self.must_call
            || self.shows_other_tools
            || self.tools.iter().any(|tool| tool.strict)
    }
}

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Schema,
    pub strict: bool,
}

#[derive(Clone)]
pub enum Constraint {
    Json(Schema),
    /// A regular expression that all of the answer must match.
    Regex(String),
    /// The answer is one of these.
    Choice(Vec<String>),
    /// A grammar in GBNF or in Lark.
    Grammar(String),
}
