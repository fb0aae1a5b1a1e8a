//! How each family of models marks reasoning and tool calls in its output. The parser and the
//! grammar both work from these tables, and a model's chat template says which rows are its own.

/// Whether the answer opens with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    Never,
    Maybe,
    /// The prompt ends with the opening tag, so the answer starts inside it.
    Begun,
}

pub const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

pub mod mistral {
    pub const CALLS: &str = "[TOOL_CALLS]";
    pub const CALL_ID: &str = "[CALL_ID]";
    pub const ARGUMENTS: &str = "[ARGS]";
}

pub mod xml {
    pub const FUNCTION: [&str; 2] = ["<function=", "</function>"];
    pub const PARAMETER: [&str; 2] = ["<parameter=", "</parameter>"];
    /// A value has lines of its own, and the breaks around them are not part of it.
    pub const VALUE_END: &str = "\n</parameter>";
}

pub mod gemma {
    pub const CALL: [&str; 2] = ["<|tool_call>", "<tool_call|>"];
    pub const NAME: &str = "call:";
    /// Stands on both sides of a string, which has no escapes.
    pub const QUOTE: &str = "<|\"|>";
}

pub mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const RECIPIENT: &str = "to=functions.";
}

/// How a call's name and arguments are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// `{"name": "f", "arguments": {"a": "b"}}`, with this key for the arguments.
    Json(&'static str),
    /// `f[ARGS]{"a": "b"}`
    Named,
    /// `<function=f><parameter=a>b</parameter></function>`
    Xml,
    /// `call:f{a:<|"|>b<|"|>}`
    Gemma,
    /// `<|channel|>commentary to=functions.f<|message|>{"a": "b"}`. Reasoning and content have
    /// channels too.
    Harmony,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToolCallFormat {
    /// A template of this format has all of these in its source.
    signs: &'static [&'static str],
    pub(crate) syntax: Syntax,
    /// Any of these opens a call, anywhere in the answer. The first is the proper one.
    pub(crate) open: &'static [&'static str],
    pub(crate) close: Option<&'static str>,
    /// Between a call and its tags, and between two calls.
    pub(crate) gap: &'static str,
    /// The tags stand around a JSON list of all the calls.
    pub(crate) is_list: bool,
    /// A call that starts the answer needs no tag.
    pub(crate) may_be_bare: bool,
    /// A special token that may come before a bare call. It stays hidden.
    pub(crate) hidden_marker: Option<&'static str>,
    /// These models may call a tool without closing their reasoning.
    pub(crate) interrupts_reasoning: bool,
    /// The markup inside a call that may be special tokens.
    inner_tags: &'static [&'static str],
    /// The template has no place for two calls in one turn.
    pub at_most_one_call: bool,
}

impl ToolCallFormat {
    /// Hermes, Qwen up to 3, SmolLM3 and Granite 4, and any template with no format of its own.
    pub const TAGGED: Self = Self {
        open: &[CALL[0]],
        close: Some(CALL[1]),
        gap: "\n",
        ..Self::new(&[CALL[0]], Syntax::Json("arguments"))
    };
    /// Qwen3.5 and later, and Qwen3-Coder.
    pub const XML: Self = Self {
        signs: &[CALL[0], xml::FUNCTION[0], xml::PARAMETER[0]],
        syntax: Syntax::Xml,
        interrupts_reasoning: true,
        ..Self::TAGGED
    };
    /// Llama 3.
    pub const BARE: Self = Self {
        may_be_bare: true,
        hidden_marker: Some("<|python_tag|>"),
        at_most_one_call: true,
        ..Self::new(&["ipython"], Syntax::Json("parameters"))
    };
    /// Mistral 7B, Mixtral and Mistral Nemo.
    pub const LISTED: Self = Self {
        is_list: true,
        may_be_bare: true,
        hidden_marker: Some(mistral::CALLS),
        ..Self::new(&[mistral::CALLS], Syntax::Json("arguments"))
    };
    /// Mistral Small 3.2, Ministral 3 and later.
    pub const NAMED: Self = Self {
        open: &[mistral::CALLS],
        inner_tags: &[mistral::CALL_ID, mistral::ARGUMENTS],
        ..Self::new(&[mistral::CALLS, mistral::ARGUMENTS], Syntax::Named)
    };
    /// Granite 3. Version 3.1 often writes the second tag, though its prompt asks for the first.
    pub const GRANITE: Self = Self {
        signs: &["<|tool_call|>"],
        open: &["<|tool_call|>", CALL[0]],
        hidden_marker: None,
        ..Self::LISTED
    };
    /// Phi-4-mini.
    pub const PHI: Self = Self {
        signs: &["<|/tool|>"],
        open: &["<|tool_call|>"],
        close: Some("<|/tool_call|>"),
        ..Self::GRANITE
    };
    /// Gemma 4.
    pub const GEMMA: Self = Self {
        open: &[gemma::CALL[0]],
        close: Some(gemma::CALL[1]),
        interrupts_reasoning: true,
        inner_tags: &[gemma::QUOTE],
        ..Self::new(&[gemma::CALL[0]], Syntax::Gemma)
    };
    /// gpt-oss.
    pub const HARMONY: Self = Self {
        inner_tags: &[
            harmony::START,
            harmony::CHANNEL,
            harmony::CONSTRAIN,
            harmony::MESSAGE,
            harmony::END,
        ],
        at_most_one_call: true,
        ..Self::new(&[harmony::CHANNEL, harmony::MESSAGE], Syntax::Harmony)
    };

    /// The first that fits a template is its format.
    pub(crate) const ALL: [Self; 9] = [
        Self::HARMONY,
        Self::GEMMA,
        Self::XML,
        Self::TAGGED,
        Self::BARE,
        Self::NAMED,
        Self::LISTED,
        Self::PHI,
        Self::GRANITE,
    ];

    const fn new(signs: &'static [&'static str], syntax: Syntax) -> Self {
        Self {
            signs,
            syntax,
            open: &[],
            close: None,
            gap: "",
            is_list: false,
            may_be_bare: false,
            hidden_marker: None,
            interrupts_reasoning: false,
            inner_tags: &[],
            at_most_one_call: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// Around the content that follows.
    pub content: Option<[&'static str; 2]>,
}

impl ReasoningTags {
    pub const THINK: Self = Self::new("<think>", "</think>");
    pub const MISTRAL: Self = Self::new("[THINK]", "[/THINK]");
    pub const GEMMA: Self = Self::new("<|channel>thought", "<channel|>");
    pub const GRANITE_3_2: Self = Self::new("Here is my thought process:", "Here is my response:");
    pub const GRANITE_3_3: Self = Self {
        content: Some(["<response>", "</response>"]),
        ..Self::THINK
    };

    /// The first that fits a template is its own.
    pub const ALL: [Self; 5] = [
        Self::GRANITE_3_3,
        Self::THINK,
        Self::MISTRAL,
        Self::GEMMA,
        Self::GRANITE_3_2,
    ];

    const fn new(open: &'static str, close: &'static str) -> Self {
        Self {
            open,
            close,
            content: None,
        }
    }

    fn are_in(&self, source: &str) -> bool {
        (source.contains(self.open) || source.contains(self.close))
            && self.content.is_none_or(|[open, _]| source.contains(open))
    }
}

/// One model's markup.
#[derive(Clone, Copy, Debug)]
pub struct Markup {
    pub calls: ToolCallFormat,
    pub(crate) reasoning: Option<ReasoningTags>,
}

impl Default for Markup {
    fn default() -> Self {
        Self::of_template("", "")
    }
}

impl Markup {
    /// `for_tools` is the source of the template that serves chats with tools.
    pub(crate) fn of_template(source: &str, for_tools: &str) -> Self {
        let fits = |format: &ToolCallFormat| format.signs.iter().all(|s| for_tools.contains(s));
        let calls = ToolCallFormat::ALL.into_iter().find(fits);
        Self {
            calls: calls.unwrap_or(ToolCallFormat::TAGGED),
            reasoning: (ReasoningTags::ALL.into_iter()).find(|tags| tags.are_in(source)),
        }
    }

    /// The output parser needs such a token as text, even where it is special.
    pub(crate) fn is_tag(&self, token: &str) -> bool {
        let reasoning = [self.reasoning.unwrap_or(ReasoningTags::THINK)];
        let calls = self.calls;
        (reasoning.iter().flat_map(|tags| [tags.open, tags.close]))
            .chain(CALL)
            .chain(calls.open.iter().chain(calls.inner_tags).copied())
            .chain(calls.close)
            .any(|tag| tag.starts_with(token))
    }

    /// `continued` is the text of the final message, if the answer is to go on from it.
    pub(crate) fn reasoning_after(&self, prompt: &str, continued: Option<&str>) -> Reasoning {
        let end = prompt.trim_end();
        match (self.reasoning, continued) {
            (_, None) if self.calls.syntax == Syntax::Harmony => Reasoning::Maybe,
            (None, _) => Reasoning::Never,
            (Some(tags), _) if end.ends_with(tags.close) => Reasoning::Never,
            (Some(tags), _) if end.ends_with(tags.open) => Reasoning::Begun,
            (Some(_), None) => Reasoning::Maybe,
            (Some(tags), Some(text)) => match text.rfind(tags.open) > text.rfind(tags.close) {
                true => Reasoning::Begun,
                false => Reasoning::Never,
            },
        }
    }
}
