//! Reads a Prometheus metrics page: a dcgm-exporter's, or another server's.

pub mod dialect;

use std::sync::LazyLock;

use regex::Regex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample<'a> {
    pub name: &'a str,
    /// As the page has them, braces included.
    pub labels: &'a str,
    pub value: f64,
}

impl<'a> Sample<'a> {
    /// The names and values of its labels. Values keep their escapes.
    pub fn pairs(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        static PAIR: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(\w+)[ \t]*=[ \t]*"((?:[^"\\]|\\.)*)""#).expect("the pattern is valid")
        });
        PAIR.captures_iter(self.labels).map(|parts| {
            let (_, [name, value]) = parts.extract();
            (name, value)
        })
    }

    /// To Prometheus, an empty label is the same as none.
    pub fn label(&self, wanted: &str) -> Option<&'a str> {
        let (_, value) = self.pairs().find(|&(name, _)| name == wanted)?;
        Some(value).filter(|value| !value.is_empty())
    }
}

/// A metric's description. OpenMetrics leaves `_total` off a counter's name there.
pub fn help<'a>(page: &'a str, metric: &str) -> Option<&'a str> {
    page.lines().find_map(|line| {
        let (name, text) = line.strip_prefix("# HELP ")?.split_once(' ')?;
        (name == metric || Some(name) == metric.strip_suffix("_total")).then_some(text)
    })
}

/// Skips comments, and any line that is not a sample.
pub fn samples(page: &str) -> impl Iterator<Item = Sample<'_>> {
    static SAMPLE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?m)^[ \t]*([\w:]+)[ \t]*(\{(?:[^"}\n]|"(?:[^"\\\n]|\\.)*")*\})?[ \t]+(\S+)"#)
            .expect("the pattern is valid")
    });
    SAMPLE.captures_iter(page).filter_map(|parts| {
        Some(Sample {
            name: parts.get(1)?.as_str(),
            labels: parts.get(2).map_or("", |labels| labels.as_str()),
            value: parts[3].parse().ok()?,
        })
    })
}

#[test]
fn names_may_hold_colons_and_labels_braces_and_quotes() {
    let page =
        "# HELP up 1\nup 1 1700000000\nvllm:running{model=\"a } \\\" b\"} 2.5e1\r\nbroken{ 3\n";
    assert_eq!(
        Vec::from_iter(samples(page).map(|sample| (sample.name, sample.labels, sample.value))),
        [
            ("up", "", 1.0),
            ("vllm:running", r#"{model="a } \" b"}"#, 25.0)
        ]
    );
}
