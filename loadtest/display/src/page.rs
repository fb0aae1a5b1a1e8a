//! One layout for every report: a sentence, then bars, charts and tables. It needs no network.

use anyhow::Result;
use minijinja::{Environment, context};
use serde::Serialize;

use crate::chart::colour;
use crate::text::{Table, plain};

#[derive(Default, Serialize)]
pub struct Page {
    pub title: String,
    /// The result in a sentence, for whoever pays.
    pub verdict: String,
    pub setting: Vec<String>,
    pub warnings: Vec<String>,
    pub panels: Vec<Bars>,
    /// The names of the charts' lines.
    pub legend: Vec<String>,
    pub charts: Vec<Drawing>,
    pub tables: Vec<Table>,
    pub footer: String,
    /// Whether it fetches itself again every two seconds. No other page runs a script.
    pub is_live: bool,
}

#[derive(Serialize)]
pub struct Drawing {
    pub title: String,
    pub svg: String,
}

#[derive(Serialize)]
pub struct Bars {
    title: String,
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
            bars,
            longest,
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

impl Page {
    pub fn html(&self) -> Result<String> {
        let colours: Vec<_> = (0..self.legend.len()).map(colour).collect();
        let page = context! { colours, ..minijinja::Value::from_serialize(self) };
        // The name's ending turns on escaping.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), page)?)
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
            .chain(self.tables.iter().map(Table::to_string))
            .chain([plain(&self.footer)])
            .chain(warnings);
        parts
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join("\n")
    }
}
