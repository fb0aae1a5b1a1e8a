//! Learns an upstream's step-time model from its traffic alone.
//!
//! Steps that are alike are averaged in a bin, and the model is fitted to the bins. A roofline through them
//! fills in the sizes that traffic has not had. The fit is slow to move, so two scales follow the speed of
//! the moment: one for decodes, and one for prompts.

use std::collections::BTreeMap;

use brim_meter::{Measurement, StepTime, TokenKind, Work};
use brim_step::ModelShape;

const REFIT_SECONDS: f64 = 0.5;
/// A bin's sums are halved when it holds this many steps.
const BIN_STEPS: f64 = 64.0;
/// The weight of each point of the roofline, beside 1 for a bin that is half full. Under heavy load nearly
/// every step mixes prompts and decodes, so the roofline must tell their costs apart.
const PRIOR_WEIGHT: f64 = 1.0;
/// With no shape it knows nothing of attention and sampling.
const SHAPELESS_PRIOR_WEIGHT: f64 = 0.02;
/// The steps in the bins that halve that weight.
const PRIOR_STEPS: f64 = 300.0;
/// The time of a shorter prompt is mostly the network's and the tokenizer's.
const LEAST_PROMPT_ROWS: u64 = 32;
/// A time counts as at most this far from the one expected, since a stream can be held up on its way.
const OUTLIER: f64 = 3.0;
/// How far one prompt, and one step of decodes, moves its scale.
const RATES: [f64; 2] = [0.25, 0.1];

#[derive(Clone, Copy)]
struct Scale {
    factor: f64,
    seen: f64,
    /// What it was last learned from.
    work: Work,
}

pub struct Learner {
    pub model: StepTime,
    shape: ModelShape,
    /// By whether it is of decodes, and the powers of two of its rows and of its context.
    bins: BTreeMap<(bool, u32, u32), Measurement>,
    /// In the order of [`TokenKind::ALL`].
    scales: [Scale; 2],
    refit_at: f64,
}

impl Default for Learner {
    fn default() -> Self {
        let scale = Scale {
            factor: 1.0,
            seen: 0.0,
            work: Work::of_rows(1),
        };
        Self {
            model: StepTime::default(),
            shape: ModelShape::UNKNOWN,
            bins: BTreeMap::new(),
            scales: [scale; 2],
            refit_at: 0.0,
        }
    }
}

impl Learner {
    pub fn shape(&self) -> &ModelShape {
        &self.shape
    }

    pub fn set_shape(&mut self, shape: ModelShape) {
        (self.shape, self.model) = (shape, self.model.for_shape(&shape));
    }

    /// For a step of that work, at today's speed.
    pub fn seconds(&self, kind: TokenKind, work: Work) -> f64 {
        self.scales[kind as usize].factor * self.model.predict(work)
    }

    /// Moves a scale. Gives the time, cut back if it is an outlier.
    pub fn follow(&mut self, kind: TokenKind, work: Work, seconds: f64) -> f64 {
        let expected = self.seconds(kind, work);
        let scale = &mut self.scales[kind as usize];
        let most = if scale.seen < 3.0 { 1e3 } else { OUTLIER };
        let ratio = (seconds / expected).clamp(1.0 / most, most);
        let weight = match kind {
            TokenKind::Prompt => (work.rows as f64 / LEAST_PROMPT_ROWS as f64).min(1.0),
            TokenKind::Output => 1.0,
        };
        scale.seen += weight;
        scale.factor *= ratio.powf(weight * RATES[kind as usize].max(1.0 / scale.seen.max(1.0)));
        scale.work = work;
        ratio * expected
    }

    /// Adds steps whose work is known to the fit. Those with a prompt may hold decodes too.
    pub fn record(
        &mut self,
        kind: TokenKind,
        Measurement {
            work,
            steps,
            seconds,
        }: Measurement,
        now: f64,
    ) {
        let is_decode = kind == TokenKind::Output;
        if seconds <= 0.0 || work.rows < if is_decode { 1 } else { LEAST_PROMPT_ROWS } {
            return;
        }
        let (rows, context) = (
            (work.rows / steps as u64).max(1),
            (work.pairs / work.rows).max(1),
        );
        let bin = (self.bins.entry((is_decode, rows.ilog2(), context.ilog2()))).or_default();
        let is_new = bin.steps == 0.0;
        (bin.work, bin.steps, bin.seconds) =
            (bin.work + work, bin.steps + steps, bin.seconds + seconds);
        if bin.steps >= BIN_STEPS {
            bin.work = bin.work.halved();
            (bin.steps, bin.seconds) = (bin.steps / 2.0, bin.seconds / 2.0);
        }
        if is_new || now >= self.refit_at {
            self.refit();
            self.refit_at = now + REFIT_SECONDS;
        }
    }

    fn refit(&mut self) {
        let (one_row, further_row) = self.roofline();
        let steps: f64 = self.bins.values().map(|bin| bin.steps).sum();
        let weight = if self.shape.is_known() {
            PRIOR_WEIGHT
        } else {
            SHAPELESS_PRIOR_WEIGHT
        };
        let weight = weight / (1.0 + steps / PRIOR_STEPS);
        let point = |work: Work| {
            let [weights, arithmetic, memory] = self.in_rows(work);
            let rows = (one_row * weights).hypot(further_row * (work.rows - 1) as f64);
            let seconds = rows + further_row * arithmetic + one_row * memory;
            (
                Measurement {
                    work,
                    steps: 1.0,
                    seconds,
                },
                weight,
            )
        };
        // Contexts grow with the batch, so without these they would be blamed for its rows.
        let decodes = [(16, 32), (16, 512), (64, 32), (64, 512)]
            .map(|(rows, context)| Work::decode(context, self.shape.window).times(rows));
        let sizes = (0..=13).map(|power| Work::of_rows(1 << power));
        let prior = sizes
            .chain(decodes)
            .chain([Work::positions(0, 512).within(self.shape.window)])
            .map(point);
        let bins = self
            .bins
            .values()
            .map(|bin| (*bin, (bin.steps / (BIN_STEPS / 2.0)).min(1.0)));
        let before = self.model;
        self.model.refit(&Vec::from_iter(bins.chain(prior)));
        // What a scale has learned stays true.
        for scale in self.scales.iter_mut().filter(|scale| scale.seen > 0.0) {
            scale.factor *= before.predict(scale.work) / self.model.predict(scale.work);
        }
    }

    /// Over what one row takes: the bytes of a step's layers, the FLOPs of its attention and sampling,
    /// and the bytes of its caches.
    fn in_rows(&self, work: Work) -> [f64; 3] {
        let (shape, one) = (&self.shape, Work::of_rows(1));
        if !shape.is_known() {
            return [1.0, 0.0, 0.0];
        }
        let (flops, bytes) = (one.flops(shape) as f64, one.weight_bytes(shape) as f64);
        [
            Work::of_rows(work.rows as usize).weight_bytes(shape) as f64 / bytes,
            Work { rows: 0, ..work }.flops(shape) as f64 / flops,
            work.cache_bytes(shape) as f64 / bytes,
        ]
    }

    /// The seconds for one row, and for each further row in a large step.
    fn roofline(&self) -> (f64, f64) {
        let mean = |bin: &Measurement| (bin.work.rows as f64 / bin.steps, bin.seconds / bin.steps);
        let large = self
            .bins
            .values()
            .map(mean)
            .filter(|&(rows, _)| rows >= 8.0);
        let further_row = large.map(|(rows, seconds)| seconds / rows).reduce(f64::min);
        let decodes = self.bins.iter().filter(|((is_decode, ..), _)| *is_decode);
        let alone = |(rows, seconds): (f64, f64)| {
            (seconds - further_row.unwrap_or(0.0) * (rows - 1.0)).max(seconds / 4.0)
        };
        let smallest = decodes.map(|(_, bin)| mean(bin)).next();
        let one_row = smallest.map_or(StepTime::default().predict(Work::of_rows(1)), alone);
        (one_row, further_row.unwrap_or(one_row / 128.0))
    }
}
