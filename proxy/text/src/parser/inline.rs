//! An answer that is one text: reasoning between tags, and then content with calls in it.

use std::mem::take;

use brim_backend::{Delta, OutputFormat};

use super::held::Held;
use super::json::{self, Scanner};
use super::{Calls, gemma, xml};
use crate::markup::{self, Markup, Reasoning, ReasoningTags, Syntax, ToolCallFormat};

#[derive(Clone)]
pub struct Inline {
    state: State,
    format: ToolCallFormat,
    tags: ReasoningTags,
    /// White space before what may be a tag, and the tag that opened what may be a call. It becomes
    /// text if they are not.
    pending: String,
    /// Whether text is reasoning.
    is_thinking: bool,
    /// The tags that end text: those of reasoning, and those of content.
    ends_of_reasoning: Vec<&'static str>,
    ends_of_content: Vec<&'static str>,
}

#[derive(Clone)]
enum State {
    Start,
    /// The white space after a tag.
    Space,
    AfterReasoning,
    /// Where a bare call may begin.
    Answer,
    Text,
    /// After the tag that opens a call.
    Opened,
    /// A call before its arguments.
    Head(json::Head),
    Arguments(Arguments),
    /// A JSON call after its arguments.
    Tail(Scanner),
    AfterCall,
}

/// Each turns a call's arguments into JSON.
#[derive(Clone)]
enum Arguments {
    Json(Scanner),
    Xml(xml::Reader),
    Gemma(gemma::Reader),
}

impl Inline {
    pub fn new(reasoning: Reasoning, markup: Markup, output: &OutputFormat) -> Self {
        let mut format = markup.calls;
        if output.tools.is_empty() {
            (format.open, format.may_be_bare) = (&[], false);
        }
        let tags = markup.reasoning.unwrap_or(ReasoningTags::THINK);
        let mut ends_of_reasoning = vec![tags.close];
        // A grammar that decides what follows the reasoning does not look for calls inside it.
        if format.interrupts_reasoning && !output.must_call && output.constraint.is_none() {
            ends_of_reasoning.extend(format.open);
        }
        Self {
            state: match reasoning {
                Reasoning::Never => State::Answer,
                Reasoning::Maybe => State::Start,
                Reasoning::Begun => State::Space,
            },
            format,
            tags,
            pending: String::new(),
            is_thinking: reasoning == Reasoning::Begun,
            ends_of_reasoning,
            ends_of_content: format.open.to_vec(),
        }
    }

    pub fn is_after_call(&self) -> bool {
        matches!(self.state, State::AfterCall)
    }

    /// False if the answer ended inside a call's arguments.
    pub fn flush(&mut self, rest: &str, calls: &Calls, delta: &mut Delta) -> bool {
        let text = take(&mut self.pending) + rest;
        match self.state {
            State::Arguments(_) => return false,
            State::Tail(_) | State::AfterCall => {}
            _ if self.is_thinking => delta.reasoning += &text,
            _ if calls.is_required => {}
            _ => delta.content += &text,
        }
        true
    }

    /// `None` when it needs more text.
    pub fn advance(&mut self, held: &mut Held, calls: &mut Calls, delta: &mut Delta) -> Option<()> {
        self.state = match &mut self.state {
            State::Start => {
                self.pending += held.cut_while(char::is_whitespace);
                self.is_thinking = held.eat(self.tags.open)?;
                if self.is_thinking {
                    self.pending.clear();
                    State::Space
                } else {
                    State::Answer
                }
            }
            State::Space => {
                held.cut_while(char::is_whitespace);
                held.text().chars().next().map(|_| State::Text)?
            }
            State::AfterReasoning => {
                held.cut_while(char::is_whitespace);
                held.text().chars().next()?;
                match self.tags.content {
                    Some([open, close]) if held.eat(open)? => {
                        self.ends_of_content.push(close);
                        State::Space
                    }
                    _ => State::Answer,
                }
            }
            State::Answer if self.format.may_be_bare => State::Opened,
            State::Answer => State::Text,
            State::Text => self.read_text(held, delta)?,
            State::Opened => {
                let skips_bracket = self.format.may_be_bare;
                self.pending += held.cut_while(|c| c.is_whitespace() || skips_bracket && c == '[');
                held.text().chars().next()?;
                self.read_name(held, calls, delta)?
            }
            State::Head(head) => match head.read(held, calls, delta)? {
                json::Read::Begun => self.begun(State::Arguments(Arguments::json())),
                json::Read::Whole => self.begun(State::AfterCall),
                json::Read::NoCall(text) => self.no_call(&text, delta),
            },
            State::Arguments(arguments) => {
                let mut json = String::new();
                let ended = match arguments {
                    Arguments::Json(scanner) => scanner.read(held, &mut json),
                    Arguments::Xml(reader) => reader.read(held, calls.signature(), &mut json),
                    Arguments::Gemma(reader) => reader.read(held, calls.signature(), &mut json),
                };
                calls.add(json, delta);
                ended.map(|()| match self.format.syntax {
                    Syntax::Json(_) => State::Tail(Scanner::inside_object()),
                    _ => State::AfterCall,
                })?
            }
            State::Tail(scanner) => {
                scanner.read(held, &mut String::new())?;
                State::AfterCall
            }
            State::AfterCall => {
                held.cut_while(|c| c.is_whitespace() || ";,]".contains(c));
                let closing = self.format.close.unwrap_or(markup::CALL[1]);
                match held.eat(closing)? || held.eat(self.tags.close)? {
                    true => State::AfterCall,
                    false => State::Answer,
                }
            }
        };
        Some(())
    }

    fn read_text(&mut self, held: &mut Held, delta: &mut Delta) -> Option<State> {
        let ends = match self.is_thinking {
            true => &self.ends_of_reasoning,
            false => &self.ends_of_content,
        };
        if ends.is_empty() {
            delta.content += &(take(&mut self.pending) + held.cut_all());
            return None;
        }
        let (text, tag) = held.through(ends);
        self.write(text, delta);
        if self.format.open.contains(&tag?) {
            self.pending += tag?;
            return Some(State::Opened);
        }
        self.pending.clear();
        Some(match take(&mut self.is_thinking) {
            true => State::AfterReasoning,
            false => State::Space,
        })
    }

    /// It cuts nothing unless this is a call.
    fn read_name(
        &mut self,
        held: &mut Held,
        calls: &mut Calls,
        delta: &mut Delta,
    ) -> Option<State> {
        let (before, after, arguments) = match self.format.syntax {
            Syntax::Json(_) | Syntax::Harmony => return Some(State::Head(json::Head::default())),
            Syntax::Named => ("", '{', Arguments::json()),
            Syntax::Xml => (
                markup::xml::FUNCTION[0],
                '>',
                Arguments::Xml(xml::Reader::default()),
            ),
            Syntax::Gemma => (
                markup::gemma::NAME,
                '{',
                Arguments::Gemma(gemma::Reader::default()),
            ),
        };
        let (head, may_grow) = held.head();
        let end = match (held.starts_with(before)?, head.find(after)) {
            (true, Some(end)) => end,
            (true, None) if may_grow => return None,
            _ => return Some(self.no_call("", delta)),
        };
        // Mistral's tags come between the name and the brace.
        let name = head[before.len()..end].split('[').next()?.trim();
        if !calls.begin(name, delta) {
            return Some(self.no_call("", delta));
        }
        held.cut(end);
        Some(self.begun(State::Arguments(arguments)))
    }

    fn begun(&mut self, next: State) -> State {
        self.pending.clear();
        self.is_thinking = false;
        next
    }

    fn no_call(&mut self, text: &str, delta: &mut Delta) -> State {
        let text = take(&mut self.pending) + text;
        self.write(&text, delta);
        State::Text
    }

    /// Holds back the white space at its end.
    fn write(&mut self, text: &str, delta: &mut Delta) {
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let out = match self.is_thinking {
                true => &mut delta.reasoning,
                false => &mut delta.content,
            };
            out.extend([&take(&mut self.pending), words]);
        }
        self.pending += space;
    }
}

impl Arguments {
    fn json() -> Self {
        Self::Json(Scanner::default())
    }
}
