//! Learns the step-time model: a fit at start-up, then a Kalman filter over its coefficients.
//!
//! A machine's memory and its arithmetic change speed apart, as when a neighbour takes half a core.
//! So the one-row time drifts by itself, and all the other coefficients drift together, which
//! carries the shapes that traffic doesn't visit. Each coefficient also moves slowly on its own.

use std::array::from_fn;
use std::time::Duration;

use crate::step_time::{FIRST_SEGMENT, StepTime, TERMS, Terms, dot};
use crate::typical::Typical;
use crate::work::Work;

/// Standard deviations, as shares: of one step's time, and of a second's drift in each part.
const NOISE: f64 = 0.05;
const ONE_ROW_DRIFT: f64 = 0.1;
const REST_DRIFT: f64 = 0.35;
/// The same for a coefficient's own error, and the seconds over which what is known of it fades.
const DOUBT: f64 = 0.3;
const MEMORY: f64 = 100.0;
/// A step that is more standard deviations off was interrupted; it counts as only this far off.
const OUTLIER: f64 = 3.0;
/// While only large steps run, the one-row time follows a lasting change of their speed, once that
/// is past this factor. Less is usual, and says nothing of it.
const TETHER: f64 = 1.3;
const LASTING_SECONDS: f64 = 15.0;

#[derive(Clone, Debug)]
pub struct StepTimeModel {
    current: StepTime,
    at_start: StepTime,
    covariance: [Terms; TERMS],
    /// The variances that the covariance fades back to.
    doubt: Terms,
    /// How many times as long large steps have lately taken as at start-up.
    slowness: f64,
    typical: Typical,
}

impl StepTimeModel {
    /// Fits start-up measurements, which should cover each power of two of rows up to the largest.
    pub fn fit(measurements: &[(Work, Duration)]) -> Self {
        let most_rows = measurements.iter().map(|(work, _)| work.rows).max();
        let mut fitted = StepTime::zero(most_rows.unwrap_or(0));
        // Each measurement's terms over its time, so that errors are relative.
        let relative: Vec<Terms> = (measurements.iter())
            .map(|&(work, elapsed)| {
                fitted
                    .terms(work, 1.0)
                    .map(|term| term / elapsed.as_secs_f64().max(1e-9))
            })
            .collect();
        fitted.coefficients = least_squares(&relative);

        // No coefficient can be more than a whole step's time over its term.
        let ceiling = |i: usize| {
            relative
                .iter()
                .map(|terms| terms[i])
                .reduce(f64::max)
                .filter(|&most| most > 0.0)
                .map_or(0.0, f64::recip)
        };
        let a_row = fitted.predict(Work {
            rows: most_rows.unwrap_or(1),
            ..Work::NONE
        }) / most_rows.unwrap_or(1) as f64;
        let doubt: Terms = from_fn(|i| {
            let size = match i {
                0 => fitted.coefficients[0] / 4.0,
                1..FIRST_SEGMENT => fitted.coefficients[i].max(ceiling(i) / 4.0),
                _ => fitted.coefficients[i].max(ceiling(i).min(a_row) / 2.0),
            };
            (DOUBT * size).powi(2)
        });
        Self {
            current: fitted,
            at_start: fitted,
            covariance: from_fn(|i| from_fn(|j| if i == j { doubt[i] } else { 0.0 })),
            doubt,
            slowness: 1.0,
            typical: Typical::new(fitted),
        }
    }

    pub fn current(&self) -> &StepTime {
        &self.current
    }

    pub fn typical(&self) -> &Typical {
        &self.typical
    }

    pub fn observe(&mut self, work: Work, elapsed: Duration) {
        let (terms, predicted) = (self.current.terms(work, 1.0), self.current.predict(work));
        let seconds = predicted.min(1.0);
        self.typical
            .observe(&self.current, work, elapsed.as_secs_f64());
        let rows_only = Work {
            rows: work.rows,
            ..Work::NONE
        };
        let further_rows = |model: &StepTime| model.predict(rows_only) - model.coefficients[0];
        let (further, further_at_start) =
            (further_rows(&self.current), further_rows(&self.at_start));
        let coefficients = &mut self.current.coefficients;
        // A part drifts only as far as steps show it, or an unseen one would take up every surprise.
        let one_row_share = coefficients[0] / predicted;
        for (i, row) in self.covariance.iter_mut().enumerate() {
            for (j, covariance) in row.iter_mut().enumerate() {
                let drift = match (i, j) {
                    (0, 0) => ONE_ROW_DRIFT.powi(2) * one_row_share,
                    (0, _) | (_, 0) => 0.0,
                    _ => REST_DRIFT.powi(2) * further / predicted,
                };
                let unknown = if i == j { self.doubt[i] } else { 0.0 };
                *covariance += seconds
                    * (drift * coefficients[i] * coefficients[j]
                        + (unknown - *covariance) / MEMORY);
            }
        }

        let gain = self.covariance.map(|row| dot(&row, &terms));
        let variance = dot(&gain, &terms) + (NOISE * predicted).powi(2);
        let furthest = OUTLIER * variance.sqrt();
        let surprise = (elapsed.as_secs_f64() - predicted)
            .max(-furthest)
            .min(furthest);
        for (i, row) in self.covariance.iter_mut().enumerate() {
            // No step more than halves a coefficient, so none turns negative.
            coefficients[i] =
                (coefficients[i] + gain[i] * surprise / variance).max(coefficients[i] / 2.0);
            // What steps can't tell apart would otherwise wander without bound.
            if i > 0 {
                coefficients[i] +=
                    (self.slowness * self.at_start.coefficients[i] - coefficients[i]) * seconds
                        / (3.0 * MEMORY);
            }
            // Tiny numbers are slow to multiply.
            coefficients[i] = if coefficients[i] < 1e-30 {
                0.0
            } else {
                coefficients[i]
            };
            row.iter_mut()
                .zip(gain)
                .for_each(|(covariance, other)| *covariance -= gain[i] * other / variance);
        }

        if further_at_start > self.at_start.coefficients[0] {
            self.slowness +=
                (further / further_at_start - self.slowness) * seconds / LASTING_SECONDS;
            let expected = self.slowness * self.at_start.coefficients[0];
            coefficients[0] += (coefficients[0].clamp(expected / TETHER, expected * TETHER)
                - coefficients[0])
                * seconds
                / LASTING_SECONDS;
        }
    }
}

/// The non-negative coefficients that bring each row's sum nearest to 1, by coordinate descent.
fn least_squares(rows: &[Terms]) -> Terms {
    let sum = |term: &dyn Fn(&Terms) -> f64| rows.iter().map(term).sum::<f64>();
    let products: [Terms; TERMS] = from_fn(|i| from_fn(|j| sum(&|row| row[i] * row[j])));
    let targets: Terms = from_fn(|i| sum(&|row| row[i]));
    let mut coefficients = [0.0; TERMS];
    for i in (0..5000 * TERMS)
        .map(|turn| turn % TERMS)
        .filter(|&i| products[i][i] > 0.0)
    {
        let slope = targets[i] - dot(&products[i], &coefficients);
        coefficients[i] = (coefficients[i] + slope / products[i][i]).max(0.0);
    }
    coefficients
}
