//! Writes one scrape's series through a recorder of its own.
//!
//! A new recorder for each scrape means that a series which isn't set is absent, and that several
//! servers can share a process. The `metrics` crate's counters are 64-bit integers, which can hold
//! neither dollars nor a day's FLOPs. So a total is recorded as a gauge, and a name that ends in
//! `_total` is then declared a counter.

use metrics::{Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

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

pub struct Page<'a> {
    recorder: PrometheusRecorder,
    pub model: &'a str,
}

/// The series that share a name.
pub struct Family<'a> {
    page: &'a Page<'a>,
    name: String,
}

impl<'a> Page<'a> {
    pub fn new(model: &'a str) -> Self {
        Self {
            recorder: PrometheusBuilder::new().build_recorder(),
            model,
        }
    }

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

    /// Merges in the rendered `histograms`. Families and series are sorted, so that two scrapes line up.
    pub fn render(self, histograms: &str) -> String {
        let gauges = self.recorder.handle().render();
        let gauges = gauges.replace("_total gauge\n", "_total counter\n");
        let sorted = |family: &str| {
            let mut lines: Vec<_> = family.lines().collect();
            lines.sort_unstable();
            lines.join("\n")
        };
        let mut families: Vec<_> = gauges.split_terminator("\n\n").map(sorted).collect();
        families.extend(histograms.split_terminator("\n\n").map(String::from));
        families.sort_unstable();
        families.join("\n") + "\n"
    }
}

impl Family<'_> {
    /// Adds the label `model`. With no value there is no series.
    pub fn set(&self, labels: &[(&'static str, &str)], value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.set_exactly(&[labels, &[("model", self.page.model)]].concat(), value);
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
        let page = Page::new("m");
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
        assert_eq!(page.render(""), expected.join("\n") + "\n");
    }

    #[test]
    fn every_backslash_quote_and_line_end_in_a_label_is_escaped() {
        let page = Page::new("\\\\ \\\" \\\n");
        page.set("up", "Up.", 1.0);
        assert!(
            page.render("")
                .ends_with(concat!(r#"{model="\\\\ \\\" \\\n"} 1"#, "\n"))
        );
    }
}
