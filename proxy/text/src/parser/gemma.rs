//! Arguments as Gemma 4 writes them: `{city:<|"|>Oslo<|"|>,days:[1,2]}`.
//!
//! The commas and brackets are written anew, so the result is JSON whatever the model leaves out.

use std::mem::take;

use super::argument::{Argument, quoted};
use super::held::Held;
use crate::markup::gemma::{CALL, QUOTE};
use crate::types::{Signature, Types};

#[derive(Clone, Default)]
pub struct Reader {
    state: State,
    /// What closes each open object and array.
    closers: Vec<char>,
    /// Set between a key and its value.
    expected: Option<Types>,
    needs_comma: bool,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Between,
    /// With whether it is quoted.
    Key(String, bool),
    String(Argument),
    /// A value with no quotes.
    Word(String, Types),
}

impl Reader {
    /// `None` until the arguments have ended.
    pub fn read(&mut self, held: &mut Held, tool: &Signature, json: &mut String) -> Option<()> {
        loop {
            self.state = match &mut self.state {
                State::Between => {
                    let next = self.begin_item(held, json)?;
                    if self.closers.is_empty() {
                        return Some(());
                    }
                    next
                }
                State::Key(key, is_quoted) => {
                    let (text, end) = match is_quoted {
                        true => held.through(&[QUOTE]),
                        false => held.before(&[":", "}", CALL[1]]),
                    };
                    *key += text;
                    end?;
                    let key = match is_quoted {
                        true => key,
                        false => key.trim().trim_matches(['"', '\'']),
                    };
                    json.extend([&quoted(key), ":"]);
                    self.expected = Some(match self.closers.len() {
                        1 => tool.types(key),
                        _ => Types::ANY,
                    });
                    State::Between
                }
                State::String(argument) => {
                    let (text, end) = held.through(&[QUOTE]);
                    argument.push(text, json);
                    end?;
                    argument.finish(json);
                    State::Between
                }
                State::Word(word, types) => {
                    let (text, end) = held.before(&[",", "}", "]", CALL[1]]);
                    *word += text;
                    end?;
                    *json += &types.or_null().json_of(word.trim());
                    State::Between
                }
            };
        }
    }

    fn begin_item(&mut self, held: &mut Held, json: &mut String) -> Option<State> {
        held.cut_while(|c| c.is_whitespace() || c == ',' || c == ':');
        // The call's closing tag is left in place until it has closed all that is open.
        if held.starts_with(CALL[1])? || held.eat("}")? || held.eat("]")? {
            json.extend(self.expected.take().map(|_| "null"));
            json.extend(self.closers.pop());
            self.needs_comma = true;
            return Some(State::Between);
        }
        let is_quoted = held.eat(QUOTE)?;
        json.extend(take(&mut self.needs_comma).then_some(','));
        let types = match self.expected.take() {
            None if self.closers.last() == Some(&'}') => {
                return Some(State::Key(String::new(), is_quoted));
            }
            types => types.unwrap_or(Types::ANY),
        };
        if !is_quoted && held.text().starts_with(['{', '[']) {
            let opener = held.cut(1);
            self.closers.push(if opener == "{" { '}' } else { ']' });
            *json += opener;
            return Some(State::Between);
        }
        self.needs_comma = true;
        Some(match (is_quoted, types.has_string()) {
            (true, true) => State::String(Argument::new(Types::STRING)),
            (true, false) => State::String(Argument::new(types)),
            (false, _) => State::Word(String::new(), types),
        })
    }
}
