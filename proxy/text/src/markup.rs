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
pub const CALLS: &str = "[TOOL_CALLS]";
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGUMENTS: &str = "[ARGS]";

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
    /// `[TOOL_CALLS]name[ARGS]{...}` for each call, after any content: newer Mistral.
    Named,
}

impl ToolCallFormat {
    /// The special token that may come before a call.
    pub(crate) fn marker(self) -> Option<&'static str> {
        match self {
            Self::Tagged | Self::Named => None,
            Self::Bare => Some("<|python_tag|>"),
            Self::Listed => Some(CALLS),
        }
    }

    /// The output parser needs these as text, even where they are special tokens.
    pub(crate) fn tags(self) -> Vec<&'static str> {
        let own = (self == Self::Named).then_some([CALLS, CALL_ID, ARGUMENTS]);
        let shared = THINK.into_iter().chain(CALL);
        shared.chain(own.into_iter().flatten()).collect()
    }

    pub(crate) fn of_template(source: &str) -> Self {
        match source {
            _ if source.contains(CALL[0]) => Self::Tagged,
            _ if source.contains("ipython") => Self::Bare,
            _ if source.contains(CALLS) && source.contains(ARGUMENTS) => Self::Named,
            _ if source.contains(CALLS) => Self::Listed,
            _ => Self::Tagged,
        }
    }
}
