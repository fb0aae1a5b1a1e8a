//! How far the step-time model has lately been from the truth.

/// The share of steps that the margin covers.
const COVERED: f64 = 0.9;
/// How far one step can move an estimate, as a share of it.
const LEARNING_RATE: f64 = 0.03;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accuracy {
    /// A step, with the host's time around it, seldom takes more than its prediction times this.
    pub margin: f64,
    /// The median of the relative error.
    pub median_error: f64,
    /// The relative error of the last step.
    pub last_error: f64,
}

impl Default for Accuracy {
    fn default() -> Self {
        Self {
            margin: 1.1,
            median_error: 0.05,
            last_error: 0.0,
        }
    }
}

impl Accuracy {
    pub fn observe(&mut self, predicted: f64, on_device: f64, with_host: f64) {
        self.last_error = (predicted / on_device.max(1e-9) - 1.0).abs();
        self.median_error = toward_quantile(self.median_error, self.last_error, 0.5).max(1e-4);
        self.margin = toward_quantile(self.margin, with_host / predicted, COVERED).clamp(1.0, 3.0);
    }
}

/// Moves up and down at rates that balance at the quantile, so no history is kept.
fn toward_quantile(estimate: f64, seen: f64, quantile: f64) -> f64 {
    let direction = quantile - if seen > estimate { 0.0 } else { 1.0 };
    estimate * (1.0 + LEARNING_RATE * direction)
}
