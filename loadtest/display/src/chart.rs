//! Charts as SVG. They hold only numbers and fixed words; users' names go in a legend beside them.

use anyhow::Result;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;
use serde::Serialize;

use crate::text::number;

/// The style sheet has the real colours, for light and dark pages. These stand for them until [`styled`].
const LINES: usize = 6;
const INK: RGBColor = RGBColor(1, 0, 0);
const GRID: RGBColor = RGBColor(2, 0, 0);
/// Small enough that its words can be read on a phone.
const SIZE: (u32, u32) = (400, 230);

/// The colour of a chart's line, in CSS.
pub fn colour(line: usize) -> String {
    format!("var(--line-{})", line % LINES)
}

fn stand_in(line: usize) -> RGBColor {
    RGBColor(3, 0, (line % LINES) as u8)
}

fn styled(svg: String) -> String {
    let lines = (0..LINES).map(|line| (stand_in(line), colour(line)));
    let others = [(INK, "var(--muted)".into()), (GRID, "var(--grid)".into())];
    (lines.chain(others)).fold(svg, |svg, (RGBColor(red, green, blue), css)| {
        svg.replace(&format!("#{red:02X}{green:02X}{blue:02X}"), &css)
    })
}

#[derive(Default, Serialize)]
pub struct Drawing {
    pub title: String,
    /// What it shows.
    pub note: String,
    /// The name of each line.
    pub legend: Vec<String>,
    has_target: bool,
    svg: String,
}

#[derive(Default)]
pub struct Chart {
    pub x_label: &'static str,
    pub y_label: &'static str,
    /// A line breaks at a point whose height is NaN. An x below zero is a time ago, and shows no sign.
    pub lines: Vec<Vec<(f64, f64)>>,
    /// Drawn as a dashed level.
    pub target: Option<f64>,
    pub dots: bool,
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub fn draw(&self, title: impl Into<String>) -> Result<Option<Drawing>> {
        let points = || self.lines.iter().flatten();
        let left = points().map(|point| point.0).fold(0.0, f64::min);
        let right = 1.04 * points().map(|point| point.0).fold(0.0, f64::max);
        let highest = points().map(|point| point.1).fold(0.0, f64::max);
        // A target far above the data would flatten it.
        let target = self.target.filter(|&target| target <= 4.0 * highest);
        let top = 1.08 * highest.max(target.unwrap_or(0.0));
        if !(right > left && top > 0.0 && ((right - left) * top).is_finite()) {
            return Ok(None);
        }

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = frame(&area, top).build_cartesian_2d(left..right, 0.0..top)?;
        draw_axes(&mut chart, self.x_label, self.y_label)?;
        if let Some(level) = target {
            let ends = [(left, level), (right, level)];
            chart.draw_series(DashedLineSeries::new(ends, 6, 5, INK.into()))?;
        }
        for (index, line) in self.lines.iter().enumerate() {
            for part in line
                .split(|point| point.1.is_nan())
                .filter(|part| !part.is_empty())
            {
                let style = stand_in(index).filled().stroke_width(2);
                let dot = if self.dots || part.len() == 1 { 3 } else { 0 };
                chart.draw_series(LineSeries::new(part.iter().copied(), style).point_size(dot))?;
            }
        }
        drop((chart, area));
        Ok(Some(Drawing {
            title: title.into(),
            has_target: target.is_some(),
            svg: styled(svg),
            ..Drawing::default()
        }))
    }
}

/// A device's two ceilings, with a dot for each kind of step at its FLOPs a byte and FLOP/s.
pub fn roofline(
    flops_per_second: f64,
    bytes_per_second: f64,
    named: &[(&'static str, f64, f64)],
) -> Result<Drawing> {
    let (unit, y_label) = if flops_per_second < 1e13 {
        (1e9, "GFLOP/s")
    } else {
        (1e12, "TFLOP/s")
    };
    let (peak, slope) = (flops_per_second / unit, bytes_per_second / unit);
    let dots = named.iter().enumerate();
    let (left, right) = (
        dots.clone().map(|(_, dot)| dot.1 / 2.0).fold(0.3, f64::min),
        dots.clone()
            .map(|(_, dot)| dot.1)
            .fold(peak / slope, f64::max)
            * 8.0,
    );
    let bottom = dots
        .clone()
        .map(|(_, dot)| dot.2 / unit / 2.0)
        .fold(left * slope, f64::min)
        .min(peak / 20.0);
    // From a power of ten, so that the axis has at least two ticks.
    let bottom = 10f64.powf(bottom.log10().floor());
    let top = dots
        .clone()
        .map(|(_, dot)| dot.2 / unit)
        .fold(peak, f64::max)
        * 2.0;

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    let mut chart = frame(&area, bottom)
        .build_cartesian_2d((left..right).log_scale(), (bottom..top).log_scale())?;
    draw_axes(&mut chart, "FLOPs for each byte read", y_label)?;
    let roof = [
        (left, (left * slope).min(peak)),
        (peak / slope, peak),
        (right, peak),
    ];
    chart.draw_series(LineSeries::new(roof, INK.stroke_width(2)))?;
    chart.draw_series(dots.map(|(index, &(_, intensity, speed))| {
        Circle::new((intensity, speed / unit), 5, stand_in(index).filled())
    }))?;
    drop((chart, area));
    Ok(Drawing {
        legend: named.iter().map(|dot| dot.0.into()).collect(),
        svg: styled(svg),
        ..Drawing::default()
    })
}

fn frame<'a, 'b, B: DrawingBackend>(
    area: &'a DrawingArea<B, plotters::coord::Shift>,
    small_tick: f64,
) -> ChartBuilder<'a, 'b, B> {
    // A tick such as 0.00025 needs more room.
    let zeros = (-small_tick.log10()).clamp(0.0, 9.0) as u32;
    let mut builder = ChartBuilder::on(area);
    builder
        .margin(8)
        .margin_right(16)
        .x_label_area_size(40)
        .y_label_area_size(66 + 8 * zeros);
    builder
}

fn draw_axes<A: Ranged<ValueType = f64> + ValueFormatter<f64>>(
    chart: &mut ChartContext<SVGBackend, Cartesian2d<A, A>>,
    x_label: &str,
    y_label: &str,
) -> Result<()> {
    let tick = |value: &f64| {
        let (size, suffix) = match value.abs() {
            size @ 1e6.. => (size / 1e6, "M"),
            size @ 1e4.. => (size / 1e3, "k"),
            size => (size, ""),
        };
        match number(size) {
            text if text.contains('.') => {
                text.trim_end_matches('0').trim_end_matches('.').to_owned() + suffix
            }
            text => text + suffix,
        }
    };
    (chart
        .configure_mesh()
        .x_labels(6)
        .y_labels(5)
        .max_light_lines(0))
    .bold_line_style(GRID)
    .axis_style(GRID)
    .label_style(("sans-serif", 17).into_font().color(&INK))
    .x_label_formatter(&tick)
    .y_label_formatter(&tick)
    .x_desc(x_label)
    .y_desc(y_label)
    .draw()?;
    Ok(())
}
