//! Arguments as Qwen3.5 writes them: each is `<parameter=name>`, lines of text, and `</parameter>`.

use super::argument::{Argument, quoted};
use super::held::Held;
use crate::markup::CALL;
use crate::markup::xml::{FUNCTION, PARAMETER, VALUE_END};
use crate::types::{Signature, Types};

#[derive(Clone, Default)]
pub struct Reader {
    state: State,
    has_arguments: bool,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Between,
    Name(String),
    LineBreak(Types),
    Value(Argument),
}

impl Reader {
    /// `None` until the arguments have ended.
    pub fn read(&mut self, held: &mut Held, tool: &Signature, json: &mut String) -> Option<()> {
        loop {
            self.state = match &mut self.state {
                State::Between => {
                    if held.through(&[PARAMETER[0], FUNCTION[1], CALL[1]]).1? != PARAMETER[0] {
                        *json += if self.has_arguments { "}" } else { "{}" };
                        return Some(());
                    }
                    State::Name(String::new())
                }
                State::Name(name) => {
                    let (text, end) = held.through(&[">"]);
                    *name += text;
                    end?;
                    json.push(if self.has_arguments { ',' } else { '{' });
                    json.extend([&quoted(name.trim()), ":"]);
                    self.has_arguments = true;
                    State::LineBreak(tool.types(name.trim()))
                }
                State::LineBreak(types) => {
                    held.eat("\n")?;
                    State::Value(Argument::new(*types))
                }
                State::Value(argument) => {
                    let (text, end) = held.through(&[VALUE_END, PARAMETER[1]]);
                    argument.push(text, json);
                    end?;
                    argument.finish(json);
                    State::Between
                }
            };
        }
    }
}
