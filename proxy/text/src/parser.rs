//! The reasoning parser and the tool-call parser, as one state machine. It sorts a chat answer into
//! reasoning, content and tool calls as its text arrives.

use std::mem::take;
use std::sync::{Arc, LazyLock};

use brim_backend::{Delta, OutputFormat, ToolCallDelta};
use regex::Regex;
use serde_json::Value;

use crate::markup::{CALL, CALLS, Reasoning, THINK, ToolCallFormat};

/// A call as far as the opening brace of its arguments, from where it can be streamed.
static HEAD: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"^\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{"#).ok()
});

/// The same for a call that starts with its name.
static NAME: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"^\s*([^\s\[{]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{").ok());
/// No name and id are longer.
const NAME_BYTES: usize = 256;

#[derive(Clone)]
pub struct OutputParser {
    state: State,
    /// Text that can't be sorted until more arrives.
    held: String,
    /// The text that opened the current call. It becomes content if this turns out not to be a call.
    opening: String,
    skips_space: bool,
    format: ToolCallFormat,
    names: Arc<[String]>,
    calls: usize,
    at_most_one_call: bool,
    must_call: bool,
}

#[derive(Clone, Copy)]
enum State {
    Start,
    Reasoning,
    /// Content, where a call may yet begin.
    Answer,
    /// Content, to the end of the answer.
    Prose,
    /// A call before its arguments, with how much of the held text has been scanned.
    Head(Scanner, usize),
    /// The same for a call that starts with its name.
    Name,
    Arguments(Scanner),
    /// A call after its arguments.
    Tail(Scanner),
    AfterCall,
}

impl OutputParser {
    /// `None` if all of the answer is content.
    pub fn new(
        reasoning: Reasoning,
        format: ToolCallFormat,
        output: &OutputFormat,
    ) -> Option<Self> {
        let state = match reasoning {
            Reasoning::Never if output.tools.is_empty() => return None,
            Reasoning::Never => State::Answer,
            Reasoning::Maybe => State::Start,
            Reasoning::Begun => State::Reasoning,
        };
        Some(Self {
            state,
            held: String::new(),
            opening: String::new(),
            skips_space: reasoning == Reasoning::Begun,
            format,
            names: output.tools.iter().map(|tool| tool.name.clone()).collect(),
            calls: 0,
            at_most_one_call: output.at_most_one_call,
            must_call: output.must_call,
        })
    }

    pub fn push(&mut self, text: &str) -> Delta {
        let mut delta = Delta::default();
        self.held += text;
        loop {
            if self.skips_space {
                self.cut(self.held.len() - self.held.trim_start().len());
                self.skips_space = self.held.is_empty();
            }
            if self.held.is_empty() || self.is_complete() {
                return delta;
            }
            match self.advance(&mut delta) {
                Some(state) => self.state = state,
                None => return delta,
            }
        }
    }

    /// Adds what was held back when the output ended, and says whether it ended with whole calls.
    pub fn flush(&mut self, delta: &mut Delta) -> bool {
        match self.state {
            State::Reasoning => delta.reasoning += &self.held,
            State::Arguments(_) => return false,
            _ if self.must_call => {}
            State::Start | State::Answer | State::Head(..) | State::Name => {
                delta.content += &(take(&mut self.opening) + &self.held)
            }
            State::Prose | State::Tail(_) | State::AfterCall => {}
        }
        self.calls > 0
    }

    pub fn is_complete(&self) -> bool {
        self.at_most_one_call && matches!(self.state, State::AfterCall)
    }

    /// `None` when it needs more text.
    fn advance(&mut self, delta: &mut Delta) -> Option<State> {
        match self.state {
            State::Start => match self.held.trim_start() {
                text if text.starts_with(THINK[0]) => {
                    self.cut(self.held.len() - text.len() + THINK[0].len());
                    self.skips_space = true;
                    Some(State::Reasoning)
                }
                text => (!THINK[0].starts_with(text)).then_some(State::Answer),
            },
            State::Reasoning => {
                self.pass_until(THINK[1], &mut delta.reasoning)?;
                self.skips_space = true;
                Some(State::Answer)
            }
            State::Answer if self.names.is_empty() => Some(State::Prose),
            State::Answer if self.format == ToolCallFormat::Tagged => {
                self.opening = self.pass_until(CALL[0], &mut delta.content)?;
                Some(State::Head(Scanner::default(), 0))
            }
            State::Answer if self.format == ToolCallFormat::Named => {
                self.opening = self.pass_until(CALLS, &mut delta.content)?;
                Some(State::Name)
            }
            State::Answer => {
                let start = self.held.find(|c: char| !c.is_whitespace() && c != '[')?;
                self.opening = self.cut(start);
                Some(State::Head(Scanner::default(), 0))
            }
            State::Prose => {
                delta.content += &take(&mut self.held);
                None
            }
            State::Head(scanner, scanned) => self.read_head(scanner, scanned, delta),
            State::Name => self.read_name(delta),
            State::Arguments(mut scanner) => {
                let end = scanner.end_in(&self.held);
                let arguments = self.cut(end.unwrap_or(self.held.len()));
                delta.add_call(ToolCallDelta {
                    index: self.calls - 1,
                    name: None,
                    arguments,
                });
                Some(match end {
                    None => State::Arguments(scanner),
                    Some(_) if self.format == ToolCallFormat::Named => State::AfterCall,
                    Some(_) => State::Tail(Scanner {
                        depth: 1,
                        ..Scanner::default()
                    }),
                })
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
        delta: &mut Delta,
    ) -> Option<State> {
        let is_tool = |name: &str| self.names.iter().any(|known| known == name);
        if let Some(head) = HEAD
            .as_ref()?
            .captures(&self.held)
            .filter(|head| is_tool(&head[1]))
        {
            let (name, brace) = (head[1].to_owned(), head[0].len() - 1);
            self.cut(brace);
            self.begin_call(name, String::new(), delta);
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
            delta.content += &(take(&mut self.opening) + &text);
            return Some(if self.format == ToolCallFormat::Tagged {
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
        self.begin_call(name.into(), arguments, delta);
        Some(State::AfterCall)
    }

    fn read_name(&mut self, delta: &mut Delta) -> Option<State> {
        let start = &self.held[..self.held.floor_char_boundary(NAME_BYTES)];
        if !start.contains('{') && self.held.len() <= NAME_BYTES {
            return None;
        }
        let head = NAME.as_ref()?.captures(start);
        let Some(head) = head.filter(|head| self.names.iter().any(|name| *name == head[1])) else {
            delta.content += &take(&mut self.opening);
            return Some(State::Answer);
        };
        let (name, brace) = (head[1].to_owned(), head[0].len() - 1);
        self.cut(brace);
        self.begin_call(name, String::new(), delta);
        Some(State::Arguments(Scanner::default()))
    }

    fn begin_call(&mut self, name: String, arguments: String, delta: &mut Delta) {
        delta.add_call(ToolCallDelta {
            index: self.calls,
            name: Some(name),
            arguments,
        });
        self.calls += 1;
        self.opening.clear();
    }

    /// Moves text to `out`, up to where `marker` starts or may start. White space before the marker
    /// is held too. Once the marker is whole, gives it with that white space.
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
    use brim_backend::Tool;
    use proptest::prelude::*;

    use super::*;

    const BARE: ToolCallFormat = ToolCallFormat::Bare;
    const NAMED: ToolCallFormat = ToolCallFormat::Named;

    fn split(format: ToolCallFormat, pieces: impl IntoIterator<Item = String>) -> Delta {
        let tool = |name: &str| Tool {
            name: name.into(),
            parameters: Default::default(),
            strict: false,
        };
        let output = OutputFormat {
            tools: vec![tool("f"), tool("g")],
            ..OutputFormat::default()
        };
        let (mut parser, mut delta) = (
            OutputParser::new(Reasoning::Maybe, format, &output).unwrap(),
            Delta::default(),
        );
        pieces
            .into_iter()
            .for_each(|piece| delta.append(parser.push(&piece)));
        parser.flush(&mut delta);
        delta
    }

    #[test]
    fn answers_are_sorted_as_models_write_them() {
        let tagged = ToolCallFormat::Tagged;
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
            (
                NAMED,
                r#"So.[TOOL_CALLS]f[ARGS]{"a": {}}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}"#,
                r#"|So.|f{"a": {}}g{}"#,
            ),
            (
                NAMED,
                "f{} [TOOL_CALLS]h[ARGS]{}",
                "|f{} [TOOL_CALLS]h[ARGS]{}|",
            ),
        ] {
            let delta = split(format, text.chars().map(String::from));
            let calls: String = delta
                .calls
                .iter()
                .map(|call| call.name.clone().unwrap() + &call.arguments)
                .collect();
            assert_eq!(
                format!("{}|{}|{calls}", delta.reasoning, delta.content),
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
                THINK[0], THINK[1], CALL[0], CALL[1], r#"{"name": "f", "arguments": {"#, r#"{"name": "g"}"#, "{", "}", "\"", "\\", "[", " ", "\n", "é", "<", CALLS, "f[ARGS]",
            ]), 0..12),
            format in prop::sample::select(vec![ToolCallFormat::Tagged, BARE, NAMED]),
        ) {
            let text = parts.concat();
            prop_assert_eq!(split(format, text.chars().map(String::from)), split(format, [text.clone()]));
        }
    }
}
