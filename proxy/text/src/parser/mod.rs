//! The reasoning parser and the tool-call parser. They sort a chat answer into reasoning, content
//! and tool calls as its text arrives.
//!
//! Where the text is cut into pieces changes nothing, and the work is linear in its length.

mod argument;
mod gemma;
mod harmony;
mod held;
mod inline;
mod json;
mod xml;

use std::sync::Arc;

use brim_backend::{Delta, OutputFormat, ToolCallDelta};

use crate::markup::{Markup, Reasoning, Syntax};
use crate::types::Signature;
use harmony::Harmony;
use held::Held;
use inline::Inline;

#[derive(Clone)]
pub struct OutputParser {
    held: Held,
    calls: Calls,
    layout: Layout,
}

/// How reasoning, content and calls follow one another.
#[derive(Clone)]
enum Layout {
    Inline(Box<Inline>),
    Harmony(Harmony),
}

/// The calls of one answer.
#[derive(Clone)]
struct Calls {
    tools: Arc<[(String, Signature)]>,
    count: usize,
    /// The last call's place in `tools`.
    tool: usize,
    at_most_one: bool,
    is_required: bool,
}

impl OutputParser {
    /// `None` if all of the answer is content.
    pub fn new(reasoning: Reasoning, markup: Markup, output: &OutputFormat) -> Option<Self> {
        if reasoning == Reasoning::Never && output.tools.is_empty() {
            return None;
        }
        let tools = output.tools.iter();
        Some(Self {
            held: Held::default(),
            calls: Calls {
                tools: (tools.map(|tool| (tool.name.clone(), Signature::of(tool)))).collect(),
                count: 0,
                tool: 0,
                at_most_one: output.at_most_one_call,
                is_required: output.must_call,
            },
            layout: match markup.calls.syntax {
                Syntax::Harmony => Layout::Harmony(Harmony::new(reasoning, output)),
                _ => Layout::Inline(Inline::new(reasoning, markup, output).into()),
            },
        })
    }

    pub fn push(&mut self, text: &str) -> Delta {
        let mut delta = Delta::default();
        self.held.push(text);
        while !self.held.text().is_empty() && !self.is_complete() {
            let (held, calls) = (&mut self.held, &mut self.calls);
            let advanced = match &mut self.layout {
                Layout::Inline(inline) => inline.advance(held, calls, &mut delta),
                Layout::Harmony(harmony) => harmony.advance(held, calls, &mut delta),
            };
            if advanced.is_none() {
                break;
            }
        }
        delta
    }

    /// Adds what was held back when the output ended, and says whether it ended with whole calls.
    pub fn flush(&mut self, delta: &mut Delta) -> bool {
        let rest = self.held.cut_all();
        let is_whole = match &mut self.layout {
            Layout::Inline(inline) => inline.flush(rest, &self.calls, delta),
            Layout::Harmony(harmony) => harmony.flush(rest, delta),
        };
        is_whole && self.calls.count > 0
    }

    pub fn is_complete(&self) -> bool {
        match &self.layout {
            Layout::Inline(inline) => self.calls.at_most_one && inline.is_after_call(),
            Layout::Harmony(harmony) => harmony.is_over(),
        }
    }
}

impl Calls {
    /// False if there is no such tool.
    fn begin(&mut self, name: &str, delta: &mut Delta) -> bool {
        let Some(tool) = self.tools.iter().position(|(known, _)| known == name) else {
            return false;
        };
        delta.add_call(ToolCallDelta {
            index: self.count,
            name: Some(name.into()),
            arguments: String::new(),
        });
        (self.tool, self.count) = (tool, self.count + 1);
        true
    }

    /// Adds to the arguments of the last call.
    fn add(&self, arguments: String, delta: &mut Delta) {
        if !arguments.is_empty() {
            delta.add_call(ToolCallDelta {
                index: self.count - 1,
                name: None,
                arguments,
            });
        }
    }

    fn signature(&self) -> &Signature {
        &self.tools[self.tool].1
    }
}
