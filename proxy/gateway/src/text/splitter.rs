//! Sorts a chat answer into reasoning, content and tool calls, as its text arrives.

use std::mem::take;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde_json::Value;

use super::chat::{CALL, CallFormat, THINK, Thinking};
use super::form::Form;

/// A call as far as the opening brace of its arguments, from where it can be streamed.
static HEAD: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"^\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{"#).ok()
});

#[derive(Debug, Default, PartialEq)]
pub struct Said {
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
}

/// A call, or a piece of one.
#[derive(Debug, PartialEq)]
pub struct Call {
    pub index: usize,
    /// In its first piece.
    pub name: Option<String>,
    pub arguments: String,
}

impl Said {
    pub fn append(&mut self, more: Self) {
        self.content += &more.content;
        self.reasoning += &more.reasoning;
        more.calls.into_iter().for_each(|call| self.add(call));
    }

    fn add(&mut self, call: Call) {
        match self.calls.last_mut() {
            Some(last) if last.index == call.index => last.arguments += &call.arguments,
            _ => self.calls.push(call),
        }
    }
}

#[derive(Clone)]
pub struct Splitter {
    state: State,
    held: String,
    /// What led up to the call in hand, in case it turns out not to be one.
    opening: String,
    skips_space: bool,
    format: CallFormat,
    names: Arc<[String]>,
    calls: usize,
    at_most_one_call: bool,
    must_call: bool,
}

#[derive(Clone, Copy)]
enum State {
    Start,
    Thinking,
    /// Content, where a call may yet begin.
    Answer,
    Prose,
    /// With how much of the held text has been scanned.
    Head(Scanner, usize),
    Arguments(Scanner),
    Tail(Scanner),
    AfterCall,
}

impl Splitter {
    /// `None` if all of the answer is content.
    pub fn new(thinking: Thinking, format: CallFormat, form: &Form) -> Option<Self> {
        let state = match thinking {
            Thinking::Never if form.tools.is_empty() => return None,
            Thinking::Never => State::Answer,
            Thinking::Maybe => State::Start,
            Thinking::Begun => State::Thinking,
        };
        Some(Self {
            state,
            held: String::new(),
            opening: String::new(),
            skips_space: thinking == Thinking::Begun,
            format,
            names: form.tools.iter().map(|tool| tool.name.clone()).collect(),
            calls: 0,
            at_most_one_call: form.at_most_one_call,
            must_call: form.must_call,
        })
    }

    pub fn push(&mut self, text: &str) -> Said {
        let mut said = Said::default();
        self.held += text;
        loop {
            if self.skips_space {
                self.cut(self.held.len() - self.held.trim_start().len());
                self.skips_space = self.held.is_empty();
            }
            if self.held.is_empty() || self.is_complete() {
                return said;
            }
            match self.advance(&mut said) {
                Some(state) => self.state = state,
                None => return said,
            }
        }
    }

    /// Adds what was held back when the output ended, and says whether it ended with whole calls.
    pub fn flush(&mut self, said: &mut Said) -> bool {
        match self.state {
            State::Thinking => said.reasoning += &self.held,
            State::Arguments(_) => return false,
            _ if self.must_call => {}
            State::Start | State::Answer | State::Head(..) => {
                said.content += &(take(&mut self.opening) + &self.held)
            }
            State::Prose | State::Tail(_) | State::AfterCall => {}
        }
        self.calls > 0
    }

    pub fn is_complete(&self) -> bool {
        self.at_most_one_call && matches!(self.state, State::AfterCall)
    }

    /// `None` when it needs more text.
    fn advance(&mut self, said: &mut Said) -> Option<State> {
        match self.state {
            State::Start => match self.held.trim_start() {
                text if text.starts_with(THINK[0]) => {
                    self.cut(self.held.len() - text.len() + THINK[0].len());
                    self.skips_space = true;
                    Some(State::Thinking)
                }
                text => (!THINK[0].starts_with(text)).then_some(State::Answer),
            },
            State::Thinking => {
                self.pass_until(THINK[1], &mut said.reasoning)?;
                self.skips_space = true;
                Some(State::Answer)
            }
            State::Answer if self.names.is_empty() => Some(State::Prose),
            State::Answer if self.format == CallFormat::Tagged => {
                self.opening = self.pass_until(CALL[0], &mut said.content)?;
                Some(State::Head(Scanner::default(), 0))
            }
            State::Answer => {
                let start = self.held.find(|c: char| !c.is_whitespace() && c != '[')?;
                self.opening = self.cut(start);
                Some(State::Head(Scanner::default(), 0))
            }
            State::Prose => {
                said.content += &take(&mut self.held);
                None
            }
            State::Head(scanner, scanned) => self.read_head(scanner, scanned, said),
            State::Arguments(mut scanner) => {
                let end = scanner.end_in(&self.held);
                let arguments = self.cut(end.unwrap_or(self.held.len()));
                said.add(Call {
                    index: self.calls - 1,
                    name: None,
                    arguments,
                });
                Some(end.map_or(State::Arguments(scanner), |_| {
                    State::Tail(Scanner {
                        depth: 1,
                        ..Scanner::default()
                    })
                }))
            }
            State::Tail(mut scanner) => {
                let end = scanner.end_in(&self.held);
                self.cut(end.unwrap_or(self.held.len()));
                Some(end.map_or(State::Tail(scanner), |_| State::AfterCall))
            }
            State::AfterCall => {
                let rest = self
                    .held
                    .trim_start_matches(|c: char| c.is_whitespace() || ";,]".contains(c));
                self.cut(self.held.len() - rest.len());
                if self.held.starts_with(CALL[1]) {
                    self.cut(CALL[1].len());
                    return Some(State::AfterCall);
                }
                (!CALL[1].starts_with(&self.held)).then_some(State::Answer)
            }
        }
    }

    fn read_head(
        &mut self,
        mut scanner: Scanner,
        scanned: usize,
        said: &mut Said,
    ) -> Option<State> {
        let is_tool = |name: &str| self.names.iter().any(|known| known == name);
        if let Some(head) = HEAD
            .as_ref()?
            .captures(&self.held)
            .filter(|head| is_tool(&head[1]))
        {
            let (name, brace) = (head[1].to_owned(), head[0].len() - 1);
            self.cut(brace);
            self.begin_call(name, String::new(), said);
            return Some(State::Arguments(Scanner::default()));
        }
        let mut end = 0;
        if self.held.trim_start().chars().next()? == '{' {
            let found = scanner.end_in(&self.held[scanned..]);
            self.state = State::Head(scanner, self.held.len());
            end = scanned + found?;
        }
        // Its keys are in another order, it has no arguments, or it is no call.
        let call = self.held[..end].parse::<Value>().unwrap_or_default();
        let name = call["name"].as_str().filter(|name| is_tool(name));
        let text = self.cut(end);
        let Some(name) = name else {
            said.content += &(take(&mut self.opening) + &text);
            return Some(if self.format == CallFormat::Tagged {
                State::Answer
            } else {
                State::Prose
            });
        };
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            None | Some(Value::Null) => "{}".into(),
            Some(Value::String(json)) => json.clone(),
            Some(arguments) => arguments.to_string(),
        };
        self.begin_call(name.into(), arguments, said);
        Some(State::AfterCall)
    }

    fn begin_call(&mut self, name: String, arguments: String, said: &mut Said) {
        said.add(Call {
            index: self.calls,
            name: Some(name),
            arguments,
        });
        self.calls += 1;
        self.opening.clear();
    }

    /// Moves text to `out` up to where `marker`, with the space before it, is or may be. Gives those once found.
    fn pass_until(&mut self, marker: &str, out: &mut String) -> Option<String> {
        let found = self.held.find(marker);
        let partial = || {
            (0..marker.len())
                .rev()
                .find(|&length| self.held.ends_with(&marker[..length]))
        };
        let start = found.unwrap_or_else(|| self.held.len() - partial().unwrap_or(0));
        let passed = self.held[..start].trim_end().len();
        *out += &self.cut(passed);
        found.map(|start| self.cut(start + marker.len() - passed))
    }

    fn cut(&mut self, bytes: usize) -> String {
        self.held.drain(..bytes).collect()
    }
}

/// Finds where a JSON object ends.
#[derive(Clone, Copy, Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    /// A tag ends an object that the model forgot to close.
    fn end_in(&mut self, text: &str) -> Option<usize> {
        for (index, byte) in text.bytes().enumerate() {
            match byte {
                _ if take(&mut self.escaped) => {}
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = byte == b'\\',
                b'{' => self.depth += 1,
                b'}' if self.depth > 1 => self.depth -= 1,
                b'}' => return Some(index + 1),
                b'<' => return Some(index),
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::text::Tool;

    const BARE: CallFormat = CallFormat::Bare;

    fn split(format: CallFormat, pieces: impl IntoIterator<Item = String>) -> Said {
        let tool = |name: &str| Tool {
            name: name.into(),
            parameters: Default::default(),
            strict: false,
        };
        let form = Form {
            tools: vec![tool("f"), tool("g")],
            ..Form::default()
        };
        let (mut splitter, mut said) = (
            Splitter::new(Thinking::Maybe, format, &form).unwrap(),
            Said::default(),
        );
        pieces
            .into_iter()
            .for_each(|piece| said.append(splitter.push(&piece)));
        splitter.flush(&mut said);
        said
    }

    #[test]
    fn answers_are_sorted_as_models_write_them() {
        let tagged = CallFormat::Tagged;
        for (format, text, sorted) in [
            (
                tagged,
                "\n<think>\nHm é\n</think>\n\nYes <b> ",
                "Hm é|Yes <b> |",
            ),
            (tagged, "<think>cut </th", "cut </th||"),
            (tagged, " No <think>x</think>", "| No <think>x</think>|"),
            (
                tagged,
                "So:\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"}\\\"<\"}}\n</tool_call>\n<tool_call>{\"arguments\": {\"b\": 1}, \"name\": \"g\"}</tool_call>",
                r#"|So:|f{"a": "}\"<"}g{"b":1}"#,
            ),
            (
                tagged,
                r#"<tool_call>{"name": "f", "arguments": {}</tool_call> Done"#,
                "|Done|f{}",
            ),
            (
                tagged,
                r#"a <tool_call>{"name": "h"}</tool_call>"#,
                r#"|a <tool_call>{"name": "h"}</tool_call>|"#,
            ),
            (
                tagged,
                r#"<tool_call>{"name": "f"#,
                r#"|<tool_call>{"name": "f|"#,
            ),
            (
                BARE,
                r#"{"type": "function", "name": "f", "parameters": {"a": {}}}; {"name": "g"}"#,
                r#"||f{"a": {}}g{}"#,
            ),
            (
                BARE,
                r#" [{"name": "f", "arguments": {}, "id": "x"}]"#,
                "||f{}",
            ),
            (BARE, r#"[{"name": "Ann"}, 2]"#, r#"|[{"name": "Ann"}, 2]|"#),
            (BARE, r#"Use {"name": "f"}"#, r#"|Use {"name": "f"}|"#),
        ] {
            let said = split(format, text.chars().map(String::from));
            let calls: String = said
                .calls
                .iter()
                .map(|call| call.name.clone().unwrap() + &call.arguments)
                .collect();
            assert_eq!(
                format!("{}|{}|{calls}", said.reasoning, said.content),
                sorted
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            cases: 3000,
            ..ProptestConfig::default()
        })]

        #[test]
        fn where_the_tokens_break_changes_nothing(
            parts in prop::collection::vec(prop::sample::select(vec![
                THINK[0], THINK[1], CALL[0], CALL[1], r#"{"name": "f", "arguments": {"#, r#"{"name": "g"}"#, "{", "}", "\"", "\\", "[", " ", "\n", "é", "<",
            ]), 0..12),
            format in prop::sample::select(vec![CallFormat::Tagged, BARE]),
        ) {
            let text = parts.concat();
            prop_assert_eq!(split(format, text.chars().map(String::from)), split(format, [text.clone()]));
        }
    }
}
