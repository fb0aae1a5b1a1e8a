//! Numbers in words, and tables.

use std::borrow::Cow;

use comfy_table::{CellAlignment, presets};
use serde::Serialize;

/// The title of one figure wherever it is shown. "A million output tokens" is only their own part of the bill.
pub const WHOLE_BILL: &str = "Whole bill per million output tokens";

/// A whole number, with commas between its thousands.
pub fn count(value: f64) -> String {
    let mut text = format!("{:.0}", value.max(0.0));
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// At least three significant digits.
pub fn number(value: f64) -> String {
    let decimals = if value.is_normal() {
        (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0)
    } else {
        0.0
    };
    format!("{:.*}", decimals as usize, value + 0.0)
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share + 0.0)
}

/// Cents are never left out.
pub fn usd(value: f64) -> String {
    let (sign, size) = (if value <= -1e-9 { "-" } else { "" }, value.abs());
    match size {
        ..1e-9 => "$0".into(),
        ..1.0 => format!("{sign}${}", number(size)),
        _ => format!("{sign}${size:.2}"),
    }
}

/// With an SI prefix, such as "63.6 GFLOP".
pub fn scaled(value: f64, unit: &str) -> String {
    let thousands = (value.abs().log10() / 3.0).clamp(0.0, 8.0) as usize;
    let prefix = ["", "k", "M", "G", "T", "P", "E", "Z", "Y"][thousands];
    format!(
        "{} {prefix}{unit}",
        number(value / 1e3f64.powi(thousands as i32))
    )
}

/// For a terminal, which would obey control codes.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// For a spreadsheet, which would run a cell that starts like a formula, and may split at a semicolon.
#[inline]
pub fn inert(text: &str) -> Cow<'_, str> {
    // A large report has millions of names, nearly all of them like this.
    let is_plain = |all: bool, byte: u8| all & (b' '..=b'~').contains(&byte) & (byte != b';');
    let text = match text.bytes().fold(true, is_plain) {
        true => Cow::from(text),
        false => plain(text).replace(';', "；").into(),
    };
    match text.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{text}").into(),
        false => text,
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Table {
    pub title: String,
    /// The first is the header.
    pub rows: Vec<Vec<String>>,
    /// Columns of words, on the left. The others hold figures.
    pub words: usize,
    /// These two are only for a page: what its columns mean, and where each row's first cell leads.
    pub note: String,
    pub links: Vec<String>,
}

impl Table {
    pub fn new(title: &str, words: usize, header: &[&str]) -> Self {
        Self {
            title: title.into(),
            words,
            rows: vec![header.iter().map(|&cell| cell.into()).collect()],
            ..Self::default()
        }
    }

    pub fn with(mut self, rows: impl IntoIterator<Item = impl Into<Vec<String>>>) -> Self {
        self.rows.extend(rows.into_iter().map(Into::into));
        self
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut rows = self
            .rows
            .iter()
            .map(|row| row.iter().map(|cell| plain(cell)));
        let mut table = comfy_table::Table::new();
        table
            .load_style(presets::UTF8_FULL_CONDENSED)
            .set_header(rows.next().into_iter().flatten())
            .add_rows(rows);
        for column in table.column_iter_mut().skip(self.words) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        if !self.title.is_empty() {
            writeln!(f, "\n{}", plain(&self.title))?;
        }
        table.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_and_their_sign() {
        assert_eq!(
            [1234.5, -0.012345, -0.0].map(number),
            ["1234", "-0.0123", "0"]
        );
        assert_eq!(
            [1234.567, -0.000012345, -1e-17].map(usd),
            ["$1234.57", "-$0.0000123", "$0"]
        );
        assert_eq!(
            [0.0, 999.0, 1000.0, 10_000_000.0].map(count),
            ["0", "999", "1,000", "10,000,000"]
        );
        assert_eq!(
            [63_649_677_312.0, 0.0].map(|value| scaled(value, "FLOP")),
            ["63.6 GFLOP", "0 FLOP"]
        );
    }

    #[test]
    fn no_cell_becomes_a_formula() {
        assert_eq!(
            ["=1+1", "\u{1}@x", "a;=b"].map(inert),
            ["'=1+1", "' @x", "a；=b"]
        );
    }
}
