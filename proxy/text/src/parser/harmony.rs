//! An answer in gpt-oss's Harmony format: several messages, each with a header that names its
//! channel. `analysis` is reasoning, a message to a function is a call, and the rest is content.

use std::mem::replace;

use brim_backend::{Delta, OutputFormat};

use super::Calls;
use super::held::Held;
use super::json::Scanner;
use crate::markup::Reasoning;
use crate::markup::harmony::{CHANNEL, END, MESSAGE, RECIPIENT};

#[derive(Clone)]
pub struct Harmony {
    state: State,
    /// A grammar ends such content, and it may spell a tag.
    is_constrained: bool,
    has_reasoning: bool,
    has_content: bool,
}

#[derive(Clone, Copy)]
enum State {
    Header,
    Analysis,
    /// Content that other messages may follow.
    Commentary,
    Final,
    Arguments(Scanner),
    Over,
}

impl Harmony {
    pub fn new(reasoning: Reasoning, output: &OutputFormat) -> Self {
        let is_constrained = output.constraint.is_some() && !output.must_call;
        Self {
            state: match reasoning {
                Reasoning::Maybe => State::Header,
                // The answer goes on from a message in the prompt.
                _ if is_constrained => State::Final,
                _ => State::Commentary,
            },
            is_constrained,
            has_reasoning: false,
            has_content: false,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Over)
    }

    /// False if the answer ended inside a call's arguments.
    pub fn flush(&mut self, rest: &str, delta: &mut Delta) -> bool {
        match self.state {
            State::Arguments(_) => return false,
            State::Over => {}
            State::Header if rest.starts_with("<|") || rest.starts_with(" to") => {}
            State::Analysis => delta.reasoning += rest,
            State::Header | State::Commentary | State::Final => delta.content += rest,
        }
        true
    }

    /// `None` when it needs more text.
    pub fn advance(&mut self, held: &mut Held, calls: &mut Calls, delta: &mut Delta) -> Option<()> {
        let mut pass = |out: &mut String, next| {
            let (text, end) = held.through(&[END]);
            *out += text;
            end.map(|_| next)
        };
        self.state = match &mut self.state {
            State::Analysis => pass(&mut delta.reasoning, State::Header)?,
            State::Commentary => pass(&mut delta.content, State::Header)?,
            State::Final if !self.is_constrained => pass(&mut delta.content, State::Over)?,
            State::Final => {
                delta.content += held.cut_all();
                State::Final
            }
            State::Header => self.read_header(held, calls, delta)?,
            State::Arguments(scanner) => {
                let mut json = String::new();
                let ended = scanner.read(held, &mut json);
                calls.add(json, delta);
                ended.map(|()| State::Over)?
            }
            State::Over => return None,
        };
        Some(())
    }

    fn read_header(
        &mut self,
        held: &mut Held,
        calls: &mut Calls,
        delta: &mut Delta,
    ) -> Option<State> {
        let (head, may_grow) = held.head();
        let Some(end) = head.find(MESSAGE) else {
            return (!may_grow).then_some(State::Final);
        };
        let header = &held.cut(end + MESSAGE.len())[..end];
        // The recipient may come before the channel or after it.
        if let Some((_, name)) = header.split_once(RECIPIENT)
            && calls.begin(name.split([' ', '<']).next()?, delta)
        {
            return Some(State::Arguments(Scanner::default()));
        }
        let channel = header.rsplit(CHANNEL).next()?;
        let (state, has_text, out) = match channel.split([' ', '<']).next()? {
            "analysis" => (
                State::Analysis,
                &mut self.has_reasoning,
                &mut delta.reasoning,
            ),
            "final" => (State::Final, &mut self.has_content, &mut delta.content),
            _ => (State::Commentary, &mut self.has_content, &mut delta.content),
        };
        out.extend(replace(has_text, true).then_some('\n'));
        Some(state)
    }
}
