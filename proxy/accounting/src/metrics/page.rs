//! Writes one scrape's series through a recorder of its own.
//!
//! A new recorder for each scrape means that a series which isn't set is absent, and that several
//! servers can share a process. The `metrics` crate's counters are 64-bit integers, which can hold
//! neither dollars nor a day's FLOPs. So a total is recorded as a gauge, and a name that ends in
//! `_total` is then declared a counter.

use std::collections::BTreeMap;

use metrics::{Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use crate::settings::Deployment;

pub const METADATA: Metadata = Metadata::new("brim", Level::INFO, None);

pub fn key(name: &str, labels: &[(&'static str, &str)]) -> Key {
    // The exporter takes a backslash to be the start of an escape, unless it is doubled.
    let label =
        |&(name, value): &(&'static str, &str)| Label::new(name, value.replace('\\', r"\\"));
    Key::from_parts(
        name.to_owned(),
        labels.iter().map(label).collect::<Vec<_>>(),
    )
}

/// The labels that every series of a model's books has.
pub fn labels(deployment: &Deployment) -> Vec<(&'static str, &str)> {
    let replica = deployment.place.as_deref().map(|place| ("replica", place));
    [("model", &*deployment.model)]
        .into_iter()
        .chain(replica)
        .collect()
}

pub struct Scrape(PrometheusRecorder);

/// The part of a scrape that is one model's on one device.
pub struct Page<'a> {
    recorder: &'a PrometheusRecorder,
    labels: Vec<(&'static str, &'a str)>,
}

/// The series that share a name.
pub struct Family<'a> {
    page: &'a Page<'a>,
    name: String,
}

impl Scrape {
    pub fn new() -> Self {
        Self(PrometheusBuilder::new().build_recorder())
    }

    pub fn page<'a>(&'a self, deployment: &'a Deployment) -> Page<'a> {
        Page {
            recorder: &self.0,
            labels: labels(deployment),
        }
    }

    /// Merges in the rendered `histograms`, which may hold a family more than once. Families and series
    /// are sorted, so that two scrapes line up.
    pub fn render(self, histograms: &str) -> String {
        let gauges = self.0.handle().render();
        let gauges = gauges.replace("_total gauge\n", "_total counter\n");
        let mut families: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
        for (text, is_ordered) in [(&*gauges, false), (histograms, true)] {
            for family in text.split_terminator("\n\n") {
                let (heading, mut series): (_, Vec<_>) =
                    family.lines().partition(|line| line.starts_with('#'));
                if !is_ordered {
                    series.sort_unstable();
                }
                families.entry(heading).or_default().extend(series);
            }
        }
        let lines = families
            .iter()
            .flat_map(|(heading, series)| heading.iter().chain(series));
        lines.flat_map(|line| [*line, "\n"]).collect()
    }
}

impl Page<'_> {
    /// `name` comes without the prefix `brim_`.
    pub fn family(&self, name: &str, help: &'static str) -> Family<'_> {
        self.family_named(format!("brim_{name}"), help)
    }

    pub fn family_named(&self, name: String, help: &'static str) -> Family<'_> {
        self.recorder
            .describe_gauge(name.clone().into(), None, help.into());
        Family { page: self, name }
    }

    /// A family of one series.
    pub fn set(&self, name: &str, help: &'static str, value: impl Into<Option<f64>>) {
        self.family(name, help).set(&[], value);
    }
}

impl Family<'_> {
    /// Adds the page's labels. With no value there is no series.
    pub fn set(&self, labels: &[(&'static str, &str)], value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.set_exactly(&[labels, &self.page.labels].concat(), value);
        }
    }

    /// With only these labels.
    pub fn set_exactly(&self, labels: &[(&'static str, &str)], value: f64) {
        let key = key(&self.name, labels);
        self.page
            .recorder
            .register_gauge(&key, &METADATA)
            .set(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_holds_fractions_and_totals_past_64_bits_and_a_missing_value_has_no_series() {
        let (scrape, deployment) = (Scrape::new(), Deployment::named("m", None, ""));
        let page = scrape.page(&deployment);
        page.set("flops_total", "Large.", 3e19);
        page.set("cost_total", "Small.", 0.25);
        page.set("power", "Absent.", None);
        let expected = [
            "# HELP brim_cost_total Small.",
            "# TYPE brim_cost_total counter",
            r#"brim_cost_total{model="m"} 0.25"#,
            "# HELP brim_flops_total Large.",
            "# TYPE brim_flops_total counter",
            r#"brim_flops_total{model="m"} 30000000000000000000"#,
        ];
        assert_eq!(scrape.render(""), expected.join("\n") + "\n");
    }

    #[test]
    fn every_backslash_quote_and_line_end_in_a_label_is_escaped() {
        let scrape = Scrape::new();
        let deployment = Deployment::named("\\\\ \\\" \\\n", None, "");
        scrape.page(&deployment).set("up", "Up.", 1.0);
        assert!(
            scrape
                .render("")
                .ends_with(concat!(r#"{model="\\\\ \\\" \\\n"} 1"#, "\n"))
        );
    }
}
