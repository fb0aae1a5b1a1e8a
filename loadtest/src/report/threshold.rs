//! A condition such as `ttft_ms.p99<=500`, for a user's CI.

use super::Report;
use brim_display::number;

use super::figures::FIGURES;

const GOODPUT: &str = "goodput";

type Comparison = (&'static str, fn(&f64, &f64) -> bool);

/// Longer signs first, since they hold the shorter.
const COMPARISONS: [Comparison; 5] = [
    ("<=", f64::le),
    (">=", f64::ge),
    ("<", f64::lt),
    (">", f64::gt),
    ("=", f64::eq),
];

#[derive(Clone, Debug)]
pub struct Threshold {
    key: String,
    comparison: Comparison,
    bound: f64,
}

impl std::str::FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "must be a figure, a sign and a number, such as 'ttft_ms.p99<=500'";
        let (comparison, (key, bound)) = (COMPARISONS
            .iter()
            .find_map(|&c| Some((c, text.split_once(c.0)?))))
        .ok_or(form)?;
        let (key, bound) = (
            key.trim().to_lowercase(),
            bound.trim_start_matches('=').trim(),
        );
        let (digits, whole) = bound
            .strip_suffix('%')
            .map_or((bound, 1.0), |digits| (digits.trim(), 100.0));
        let bound = digits
            .parse::<f64>()
            .ok()
            .filter(|bound| bound.is_finite())
            .ok_or(form)?
            / whole;
        let keys: Vec<_> = FIGURES
            .iter()
            .map(|figure| figure.key)
            .chain([GOODPUT])
            .collect();
        if !keys.contains(&key.as_str()) {
            return Err(format!("{key} is not one of {}", keys.join(", ")));
        }
        if matches!(key.as_str(), "attainment" | "mfu") && bound > 1.0 {
            return Err(format!("{key} is a share; write 0.9 or 90%"));
        }
        Ok(Self {
            key,
            comparison,
            bound,
        })
    }
}

impl Threshold {
    pub fn needs_sweep(&self) -> bool {
        self.key == GOODPUT
    }
}

impl Report {
    /// A line for each target that breaks the threshold. A figure that wasn't measured breaks it.
    pub fn breaches(
        &self,
        Threshold {
            key,
            comparison: (sign, holds),
            bound,
        }: &Threshold,
    ) -> Vec<String> {
        let figure = FIGURES.iter().find(|figure| figure.key == key);
        let breach = |column: &super::Column| {
            let value = figure.map_or_else(
                || column.goodput(),
                |figure| (figure.value)(column.result()),
            );
            let found = value.map_or("not known".into(), number);
            (!value.is_some_and(|value| holds(&value, bound))).then(|| {
                format!(
                    "{}: {key} is {found}, and must be {sign} {bound}",
                    column.name
                )
            })
        };
        self.columns.iter().filter_map(breach).collect()
    }
}
