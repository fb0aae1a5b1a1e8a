//! ShareGPT's conversations. As in other load testers, each gives one request: its first question.

use serde::Deserialize;

use crate::chat::Chat;
use crate::prompt::BYTES_A_TOKEN;

#[derive(Deserialize)]
pub struct Turn {
    #[serde(alias = "role")]
    from: String,
    #[serde(alias = "content")]
    value: Option<String>,
}

impl Turn {
    fn is_from(&self, names: &[&str]) -> bool {
        (names.iter()).any(|name| name.eq_ignore_ascii_case(self.from.trim()))
    }

    fn text(&self) -> &str {
        self.value.as_deref().unwrap_or_default()
    }
}

/// With the length of the recorded answer. The published file has conversations that are empty, and
/// long ones that were split, so that they begin with an answer.
pub fn first_question(turns: &[Turn]) -> Option<(Chat, Option<usize>)> {
    let is_question = |turn: &Turn| turn.is_from(&["human", "user"]);
    let asked = (turns.iter()).position(|turn| is_question(turn) && !turn.text().is_empty())?;
    let system = turns[..asked]
        .iter()
        .filter(|turn| turn.is_from(&["system"]));
    let messages = (system.map(|turn| ("system", turn.text().into())))
        .chain([("user", turns[asked].text().into())]);
    let answer = turns.get(asked + 1).filter(|turn| !is_question(turn));
    let tokens = answer.map(|answer| answer.text().len().div_ceil(BYTES_A_TOKEN).max(1));
    Some((Chat::of(messages), tokens))
}
