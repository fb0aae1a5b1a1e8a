//! The cards that the page opens on, and the figures below them.

use brim_display::count;
use serde::Serialize;

#[derive(Serialize)]
pub struct Answer {
    /// Its element's id.
    pub id: &'static str,
    pub question: &'static str,
    pub claims: Vec<Claim>,
}

#[derive(Serialize)]
pub struct Claim {
    /// In large type.
    pub figure: String,
    /// Goes on from the figure.
    pub caption: String,
    pub detail: String,
    pub tone: Tone,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    Plain,
    Good,
    Bad,
}

impl Claim {
    pub fn new(
        figure: impl Into<String>,
        caption: impl Into<String>,
        detail: impl Into<String>,
    ) -> Self {
        Self {
            figure: figure.into(),
            caption: caption.into(),
            detail: detail.into(),
            tone: Tone::Plain,
        }
    }

    pub fn toned(self, tone: Tone) -> Self {
        Self { tone, ..self }
    }
}

/// A figure with its meaning.
#[derive(Serialize)]
pub struct Figure {
    label: &'static str,
    text: String,
    /// Unrounded, for a program that reads the page.
    value: f64,
    meaning: String,
}

impl Figure {
    pub fn new(
        label: &'static str,
        value: f64,
        show: impl Fn(f64) -> String,
        meaning: impl Into<String>,
    ) -> Self {
        Self {
            label,
            text: show(value),
            value,
            meaning: meaning.into(),
        }
    }
}

/// Such as "1 request" or "1,200 requests".
pub fn requests(number: f64) -> String {
    let plural = if number == 1.0 { "" } else { "s" };
    format!("{} request{plural}", count(number))
}

/// Short of a whole, it never rounds up to one.
pub fn share(share: f64) -> String {
    match share {
        0.9995..1.0 => "99.9%".into(),
        _ => brim_display::percent(share).replace(".0%", "%"),
    }
}

/// In the unit that suits it.
pub fn time(ms: f64) -> String {
    let (amount, unit) = match ms {
        ..1e3 => (ms, "ms"),
        ..1.2e5 => (ms / 1e3, "s"),
        ..7.2e6 => (ms / 6e4, "minutes"),
        _ => (ms / 3.6e6, "hours"),
    };
    let text = brim_display::number(amount);
    match text.contains('.') {
        true => format!(
            "{}\u{a0}{unit}",
            text.trim_end_matches('0').trim_end_matches('.')
        ),
        false => format!("{text}\u{a0}{unit}"),
    }
}
