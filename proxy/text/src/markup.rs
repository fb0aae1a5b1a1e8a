//! How models mark reasoning and tool calls in their output.

/// Whether the answer opens with reasoning between `<think>` and `</think>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    Never,
    Maybe,
    /// The prompt ends with `<think>`, so the answer starts inside it.
    Begun,
}

pub const THINK: [&str; 2] = ["<think>", "</think>"];
pub const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ToolCallFormat {
    /// JSON between tags, anywhere in the answer: Hermes, Qwen and SmolLM3.
    #[default]
    Tagged,
    /// JSON as the whole answer: Llama 3, whose template refuses a message with two calls.
    Bare,
    /// A list of them as the whole answer: Mistral.
    Listed,
}

impl ToolCallFormat {
    /// The special token that may come before a call.
    pub(crate) fn marker(self) -> Option<&'static str> {
        match self {
            Self::Tagged => None,
            Self::Bare => Some("<|python_tag|>"),
            Self::Listed => Some("[TOOL_CALLS]"),
        }
    }

    pub(crate) fn of_template(source: &str) -> Self {
        match source {
            _ if source.contains(CALL[0]) => Self::Tagged,
            _ if source.contains("ipython") => Self::Bare,
            _ if source.contains("[TOOL_CALLS]") => Self::Listed,
            _ => Self::Tagged,
        }
    }
}
