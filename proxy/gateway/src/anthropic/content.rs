//! Sorts an answer's pieces into content blocks. A stream and a whole answer get the same blocks.

use brim_backend::{Delta, ToolCallDelta};
use serde_json::{Map, Value};

use crate::answer::new_call_id;

#[derive(PartialEq)]
pub enum Kind {
    Thinking,
    Text,
    ToolUse {
        id: String,
        name: String,
        /// Its index among the backend's calls.
        call: usize,
    },
}

pub struct Block {
    pub kind: Kind,
    /// Of a call, the JSON of its input.
    pub text: String,
}

/// The index of a block, and text that was added to it.
pub type Piece = (usize, String);

#[derive(Default)]
pub struct Content {
    pub blocks: Vec<Block>,
    /// White space that waits for text. Around calls it would be a blank block, which Anthropic refuses in a history.
    space: String,
}

impl Content {
    pub fn add(&mut self, delta: Delta) -> Vec<Piece> {
        let (mut pieces, mut calls) = (Vec::new(), delta.calls.into_iter().peekable());
        // The end of an open call comes before any text that shares its delta.
        if let Some(rest) = calls.next_if(|call| call.name.is_none()) {
            pieces.extend(self.add_call(rest));
        }
        if !delta.reasoning.is_empty() {
            pieces.push(self.append(Kind::Thinking, delta.reasoning));
        }
        if !delta.content.is_empty() {
            self.space += &delta.content;
            if self.ends_with(&Kind::Text) || !delta.content.trim().is_empty() {
                let text = std::mem::take(&mut self.space);
                pieces.push(self.append(Kind::Text, text));
            }
        }
        pieces.extend(calls.filter_map(|call| self.add_call(call)));
        pieces
    }

    /// Lets go of the white space, if that is all that the answer says.
    pub fn finish(&mut self) -> Option<Piece> {
        let space = std::mem::take(&mut self.space);
        (!space.is_empty() && self.calls().next().is_none()).then(|| self.append(Kind::Text, space))
    }

    pub fn calls(&self) -> impl Iterator<Item = &Block> {
        (self.blocks.iter()).filter(|block| matches!(block.kind, Kind::ToolUse { .. }))
    }

    fn add_call(&mut self, piece: ToolCallDelta) -> Option<Piece> {
        if let Some(name) = piece.name {
            let (id, call) = (format!("toolu_{}", new_call_id()), piece.index);
            self.space.clear();
            return Some(self.append(Kind::ToolUse { id, name, call }, piece.arguments));
        }
        let index = self.blocks.iter().rposition(
            |block| matches!(block.kind, Kind::ToolUse { call, .. } if call == piece.index),
        )?;
        self.blocks[index].text += &piece.arguments;
        Some((index, piece.arguments))
    }

    fn ends_with(&self, kind: &Kind) -> bool {
        self.blocks.last().is_some_and(|last| last.kind == *kind)
    }

    fn append(&mut self, kind: Kind, text: String) -> Piece {
        if !self.ends_with(&kind) {
            let text = String::new();
            self.blocks.push(Block { kind, text });
        }
        let index = self.blocks.len() - 1;
        self.blocks[index].text += &text;
        (index, text)
    }
}

impl Block {
    /// `None` for a call that was cut short or is not a JSON object.
    pub fn input(&self) -> Option<Map<String, Value>> {
        match self.text.trim() {
            "" => Some(Map::new()),
            json => serde_json::from_str(json).ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_between_the_pieces_of_calls_neither_splits_them_nor_leaves_blank_blocks() {
        let mut content = Content::default();
        for (text, index, name, arguments) in [
            ("\n", 0, Some("f"), "{"),
            ("\n", 0, None, "}"),
            ("\n", 1, Some("g"), "{"),
            (" Done", 1, None, "}"),
        ] {
            let call = ToolCallDelta {
                index,
                name: name.map(Into::into),
                arguments: arguments.into(),
            };
            content.add(Delta {
                content: text.into(),
                calls: vec![call],
                ..Delta::default()
            });
        }
        let texts = Vec::from_iter(content.blocks.iter().map(|block| &block.text));
        assert_eq!(texts, ["{}", "{}", " Done"]);
    }
}
