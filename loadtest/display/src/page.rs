//! One layout for every report: a sentence, then bars, charts and tables. It needs no network, and runs no script.

use anyhow::Result;
use minijinja::Environment;
use serde::Serialize;

use crate::chart::{Drawing, colour};
use crate::text::{Table, plain};

#[derive(Default, Serialize)]
pub struct Page {
    pub title: String,
    /// The result in a sentence, for whoever pays.
    pub verdict: String,
    pub setting: Vec<String>,
    pub warnings: Vec<String>,
    pub panels: Vec<Bars>,
    pub charts: Vec<Drawing>,
    pub tables: Vec<Table>,
    pub footer: String,
}

#[derive(Serialize)]
pub struct Bars {
    title: String,
    /// What its figures mean.
    note: String,
    bars: Vec<Bar>,
    longest: f64,
}

#[derive(Serialize)]
pub struct Bar {
    label: String,
    text: String,
    colour: String,
    length: f64,
    start: f64,
}

impl Bar {
    pub fn new(
        label: impl Into<String>,
        value: Option<f64>,
        show: impl Fn(f64) -> String,
        line: usize,
    ) -> Self {
        let value = value.filter(|value| value.is_finite());
        Self {
            label: label.into(),
            text: value.map_or("not known".into(), show),
            colour: colour(line),
            length: value.unwrap_or(0.0).max(0.0),
            start: 0.0,
        }
    }
}

impl Bars {
    /// The panel's width stands for `full`, or for the longest bar if that is more.
    pub fn new(title: impl Into<String>, full: f64, bars: impl IntoIterator<Item = Bar>) -> Self {
        let bars: Vec<_> = bars.into_iter().collect();
        let longest = bars
            .iter()
            .map(|bar| bar.length)
            .fold(full.max(f64::MIN_POSITIVE), f64::max);
        Self {
            title: title.into(),
            note: String::new(),
            bars,
            longest,
        }
    }

    pub fn noted(self, note: impl Into<String>) -> Self {
        Self {
            note: note.into(),
            ..self
        }
    }

    /// Each bar is taken off what the ones above it have left.
    pub fn waterfall(title: impl Into<String>, bars: impl IntoIterator<Item = Bar>) -> Self {
        let (mut bars, mut total) = (Vec::from_iter(bars), 0.0);
        for bar in bars.iter_mut().rev() {
            (bar.start, total) = (total, total + bar.length);
        }
        Self::new(title, total, bars)
    }
}

/// `template` may extend `base.html`, and import `parts.html` to draw bars, charts and tables.
pub fn render(template: &str, page: &impl Serialize) -> Result<String> {
    let mut templates = Environment::new();
    templates.add_template("base.html", include_str!("base.html"))?;
    templates.add_template("parts.html", include_str!("parts.html"))?;
    templates.add_template("style.css", include_str!("style.css"))?;
    templates.add_function("colour", colour);
    // The name's ending turns on escaping.
    Ok(templates.render_named_str("page.html", template, page)?)
}

impl Page {
    pub fn html(&self) -> Result<String> {
        render(include_str!("page.html"), self)
    }

    /// For a terminal: the words and the tables.
    pub fn text(&self) -> String {
        let warnings = self
            .warnings
            .iter()
            .map(|warning| format!("Warning: {}", plain(warning)));
        let words = [&self.verdict]
            .into_iter()
            .chain(&self.setting)
            .map(|line| plain(line));
        let parts = words
            .chain(
                self.tables
                    .iter()
                    .filter(|table| table.rows.len() > 1)
                    .map(Table::to_string),
            )
            .chain([plain(&self.footer)])
            .chain(warnings);
        parts
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join("\n")
    }
}
