//! Every run of a session, by target, and the ways to show them.

mod figures;
mod gains;
mod html;
mod requests;
mod rows;
mod threshold;

use brim_display::{Page, Table, percent};
use serde_json::{Value, json};

use crate::run::Record;
use crate::summary::Summary;
use crate::workload::{Group, Workload};
use figures::FIGURES;
pub use threshold::Threshold;

/// Raised only when a field is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;
/// Goodput is the highest rate with this attainment, less a rounding error.
pub const GOOD_ATTAINMENT: f64 = 0.9 - 1e-9;

pub struct Report {
    pub title: String,
    /// The device, where it is known.
    pub device: Option<String>,
    pub interrupted: bool,
    workload: Workload,
    swept: bool,
    /// The target whose gains it leads with.
    leader: Option<String>,
    columns: Vec<Column>,
}

/// One target's runs, in the order that they ran.
struct Column {
    name: String,
    model: String,
    runs: Vec<Measured>,
    /// Against the exact model: the mean KL divergence, and the share of the same top tokens.
    quality: Option<(f64, f64)>,
}

struct Measured {
    summary: Summary,
    records: Vec<Record>,
}

/// The repeats at one rate, from the slowest to the fastest.
struct Point<'a>(Vec<&'a Measured>);

impl<'a> Point<'a> {
    fn median(&self) -> &'a Measured {
        self.0[(self.0.len() - 1) / 2]
    }

    fn attainment(&self) -> f64 {
        self.0
            .iter()
            .filter_map(|run| run.summary.attainment)
            .sum::<f64>()
            / self.0.len() as f64
    }

    /// A run that was cut short proves nothing.
    fn is_good(&self) -> bool {
        self.attainment() >= GOOD_ATTAINMENT && self.0.iter().all(|run| !run.summary.interrupted)
    }

    fn range(&self, figure: impl Fn(&Summary) -> Option<f64>) -> Option<(f64, f64)> {
        let values = self.0.iter().filter_map(|run| figure(&run.summary));
        values
            .map(|value| (value, value))
            .reduce(|(low, high), (value, _)| (low.min(value), high.max(value)))
    }
}

impl Column {
    /// In order of rate.
    fn points(&self) -> Vec<Point<'_>> {
        let mut runs: Vec<_> = self.runs.iter().collect();
        let key = |run: &Measured| {
            (
                run.summary.rate.unwrap_or(0.0),
                run.summary.output_tokens_per_second,
            )
        };
        runs.sort_by(|a, b| {
            key(a)
                .0
                .total_cmp(&key(b).0)
                .then(key(a).1.total_cmp(&key(b).1))
        });
        runs.chunk_by(|a, b| a.summary.rate == b.summary.rate)
            .map(|runs| Point(runs.to_vec()))
            .collect()
    }

    fn goodput(&self) -> Option<f64> {
        self.points()
            .iter()
            .rfind(|point| point.is_good())?
            .median()
            .summary
            .rate
    }

    /// The point that stands for the target: its goodput, or else its lowest rate.
    fn headline(&self) -> Point<'_> {
        let mut points = self.points();
        points.swap_remove(points.iter().rposition(Point::is_good).unwrap_or(0))
    }

    fn result(&self) -> &Summary {
        &self.headline().median().summary
    }
}

impl Report {
    pub fn new(title: &str, workload: &Workload, swept: bool) -> Self {
        Self {
            title: title.into(),
            device: None,
            interrupted: false,
            workload: workload.clone(),
            swept,
            leader: None,
            columns: Vec::new(),
        }
    }

    pub(crate) fn add(
        &mut self,
        target: &str,
        model: &str,
        summary: Summary,
        records: Vec<Record>,
    ) {
        let run = Measured { summary, records };
        match self.columns.iter_mut().find(|column| column.name == target) {
            // A repeat that was cut short would only widen the spread.
            Some(column)
                if run.summary.interrupted
                    && column
                        .runs
                        .iter()
                        .any(|other| other.summary.rate == run.summary.rate) => {}
            Some(column) => column.runs.push(run),
            None => self.columns.push(Column {
                name: target.into(),
                model: model.into(),
                runs: vec![run],
                quality: None,
            }),
        }
    }

    pub(crate) fn runs_of(&self, target: &str) -> usize {
        self.columns
            .iter()
            .filter(|column| column.name == target)
            .map(|column| column.runs.len())
            .sum()
    }

    /// The first error of a target that answered nothing.
    pub fn total_failure(&self) -> Option<String> {
        let answered_nothing = |column: &&Column| {
            column
                .runs
                .iter()
                .all(|run| run.summary.failed == run.summary.requests)
        };
        let column = self.columns.iter().find(answered_nothing)?;
        let errors = column.result().errors.values().next()?;
        Some(format!(
            "every request to {} failed: {}",
            column.name, errors.first
        ))
    }

    /// Goodput for a sweep, and otherwise output tokens a second.
    fn speed(&self, column: &Column) -> Option<f64> {
        match self.swept {
            true => column.goodput(),
            false => Some(column.result().output_tokens_per_second),
        }
    }

    /// Over the first target.
    fn gain(&self, column: &Column) -> Option<f64> {
        Some(self.speed(column)? / self.speed(self.columns.first()?)?)
            .filter(|gain| gain.is_finite())
    }

    /// What was measured, a line for each fact.
    fn setting(&self) -> Vec<String> {
        let mut models: Vec<_> = self
            .columns
            .iter()
            .map(|column| column.model.as_str())
            .filter(|model| !model.is_empty())
            .collect();
        models.dedup();
        let device = self
            .device
            .as_ref()
            .map_or(String::new(), |device| format!(" on {device}"));
        let mut targets: Vec<_> = (self.workload.groups().iter())
            .filter(|group| group.has_targets())
            .map(|group| {
                format!(
                    "TTFT {:?} and TPOT {:?}",
                    group.targets.ttft, group.targets.tpot
                )
            })
            .collect();
        targets.dedup();
        if !self.workload.groups().iter().all(Group::has_targets) {
            targets.push("none for flex".into());
        }
        let model = (!models.is_empty()).then(|| format!("{}{device}", models.join(", ")));
        model
            .into_iter()
            .chain([
                self.workload.describe(self.swept),
                format!("Targets: {}", targets.join("; ")),
            ])
            .collect()
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.interrupted.then(|| {
            "Interrupted: these figures cover only the requests that had finished, which tend to be the quicker ones".into()
        }));
        for column in &self.columns {
            let (name, summaries) = (&column.name, || column.runs.iter().map(|run| &run.summary));
            if let Some(lag) = summaries()
                .find(|summary| summary.generator_fell_behind())
                .map(|summary| summary.generator_lag_ms)
            {
                warnings.push(format!(
                    "{name}: the load generator itself fell behind, by {:.0} ms on average and {:.0} ms at worst, which inflates the latencies; give it a core of its own",
                    lag.mean, lag.max
                ));
            }
            let mut errors = std::collections::BTreeMap::new();
            for (kind, found) in summaries().flat_map(|summary| &summary.errors) {
                errors.entry(kind).or_insert((0, &found.first)).0 += found.count;
            }
            warnings.extend(errors.iter().map(|(kind, (count, first))| {
                format!("{name}: {count} {}, the first with {first}", kind.name())
            }));
            if self.swept && column.goodput().is_none() {
                warnings.push(format!("{name}: no rate that was tried met the targets"));
            } else if self.swept && column.points().iter().all(Point::is_good) {
                warnings.push(format!("{name}: every rate that was tried met the targets, so its goodput is higher than shown"));
            }
        }
        warnings
    }

    pub fn set_quality(&mut self, target: &str, mean_kl_divergence: f64, same_top_token: f64) {
        for column in self
            .columns
            .iter_mut()
            .filter(|column| column.name == target)
        {
            column.quality = Some((mean_kl_divergence, same_top_token));
        }
    }

    pub fn json(&self) -> Value {
        let target = |column: &Column| {
            let headline = column.headline();
            let range =
                |figure: &figures::Figure| Some((figure.key, json!(headline.range(figure.value)?)));
            json!({
                "name": column.name,
                "model": column.model,
                "goodput": column.goodput().filter(|_| self.swept),
                "gain": self.gain(column),
                "quality": column.quality.map(|(kl, same)| json!({"mean_kl_divergence": kl, "same_top_token": same})),
                "result": column.result(),
                "range_over_repeats": FIGURES.iter().filter_map(range).collect::<Value>(),
                "runs": column.runs.iter().map(|run| &run.summary).collect::<Vec<_>>(),
            })
        };
        json!({
            "format_version": FORMAT_VERSION,
            "workload": self.workload.describe(self.swept),
            "seed": self.workload.seed,
            "device": self.device,
            "interrupted": self.interrupted,
            "warnings": self.warnings(),
            "gains": self.gains_json(),
            "targets": self.columns.iter().map(target).collect::<Value>(),
        })
    }

    pub fn text(&self) -> String {
        self.page().text()
    }

    /// For a sweep in which no target had a goodput, or else for a comparison.
    fn headline(&self) -> Option<String> {
        let best = |column: &Column| {
            column
                .points()
                .iter()
                .map(Point::attainment)
                .fold(0.0, f64::max)
        };
        let nearest = self
            .columns
            .iter()
            .max_by(|a, b| best(a).total_cmp(&best(b)))?;
        if !self.swept || self.columns.iter().any(|column| column.goodput().is_some()) {
            return self.gains_in_words();
        }
        let (name, share) = (&nearest.name, percent(best(nearest)));
        let (none, came) = match &self.columns[..] {
            [_] => {
                return Some(format!(
                    "{name} met the targets at no rate that was tried. At best {share} of requests did."
                ));
            }
            [one, other] => (format!("Neither {} nor {}", one.name, other.name), "nearer"),
            all => (format!("None of the {}", all.len()), "nearest"),
        };
        let near = (self
            .columns
            .iter()
            .any(|column| best(column) < best(nearest)))
        .then(|| format!(" {name} came {came}, with {share} of requests on target."));
        Some(format!(
            "{none} met the targets at any rate that was tried.{}",
            near.unwrap_or_default()
        ))
    }

    fn page(&self) -> Page {
        let tables = self.sweep_rows().into_iter().chain([self.side_by_side()]);
        Page {
            title: self.title.clone(),
            verdict: self.headline().unwrap_or_default(),
            setting: self.setting(),
            warnings: self.warnings(),
            tables: tables
                .map(|rows| Table {
                    rows,
                    words: 1,
                    ..Table::default()
                })
                .collect(),
            ..Page::default()
        }
    }
}
