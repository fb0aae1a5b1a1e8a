//! Charts as SVG. They hold only numbers and fixed words; users' names go in a page's legend.

use anyhow::Result;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;

use crate::text::number;

/// Told apart with any kind of colour vision.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const INK: RGBColor = RGBColor(90, 98, 110);
const GRID: RGBColor = RGBColor(232, 235, 239);
const SIZE: (u32, u32) = (500, 290);

/// The colour of a chart's line, in CSS.
pub fn colour(line: usize) -> String {
    let RGBColor(red, green, blue) = COLOURS[line % COLOURS.len()];
    format!("rgb({red},{green},{blue})")
}

pub struct Chart {
    pub x_label: &'static str,
    pub y_label: &'static str,
    pub lines: Vec<Vec<(f64, f64)>>,
    /// Drawn as a dashed level.
    pub target: Option<f64>,
    pub dots: bool,
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub fn svg(&self) -> Result<Option<String>> {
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
        let mut chart = frame(&area).build_cartesian_2d(left..right, 0.0..top)?;
        draw_axes(&mut chart, self.x_label, self.y_label)?;
        if let Some(level) = target {
            chart.draw_series(DashedLineSeries::new(
                [(left, level), (right, level)],
                6,
                5,
                INK.into(),
            ))?;
        }
        for (line, colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
            let series = LineSeries::new(line.iter().copied(), colour.filled().stroke_width(2));
            chart.draw_series(series.point_size(if self.dots { 3 } else { 0 }))?;
        }
        drop((chart, area));
        Ok(Some(svg))
    }
}

/// A device's two ceilings, with a dot for each kind of step at its FLOPs a byte and FLOP/s.
pub fn roofline(
    flops_per_second: f64,
    bytes_per_second: f64,
    dots: &[(&'static str, f64, f64)],
) -> Result<String> {
    let (unit, y_label) = if flops_per_second < 1e13 {
        (1e9, "GFLOP/s")
    } else {
        (1e12, "TFLOP/s")
    };
    let (peak, slope) = (flops_per_second / unit, bytes_per_second / unit);
    let dots = dots
        .iter()
        .enumerate()
        .filter(|(_, dot)| dot.1.is_normal() && dot.2.is_normal());
    let (left, right) = (
        0.3,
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
    let top = dots
        .clone()
        .map(|(_, dot)| dot.2 / unit)
        .fold(peak, f64::max)
        * 2.0;

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    let mut chart =
        frame(&area).build_cartesian_2d((left..right).log_scale(), (bottom..top).log_scale())?;
    draw_axes(&mut chart, "FLOPs for each byte read", y_label)?;
    let roof = [
        (left, (left * slope).min(peak)),
        (peak / slope, peak),
        (right, peak),
    ];
    chart.draw_series(LineSeries::new(roof, INK.stroke_width(2)))?;
    chart.draw_series(dots.map(|(index, &(name, intensity, speed))| {
        let colour = COLOURS[index % COLOURS.len()];
        EmptyElement::at((intensity, speed / unit))
            + Circle::new((0, 0), 6, colour.filled())
            + Text::new(
                name,
                (-12, 12),
                ("sans-serif", 19).into_font().color(&colour),
            )
    }))?;
    drop((chart, area));
    Ok(svg)
}

fn frame<'a, 'b, B: DrawingBackend>(
    area: &'a DrawingArea<B, plotters::coord::Shift>,
) -> ChartBuilder<'a, 'b, B> {
    let mut builder = ChartBuilder::on(area);
    builder
        .margin(10)
        .x_label_area_size(44)
        .y_label_area_size(66);
    builder
}

fn draw_axes<A: Ranged<ValueType = f64> + ValueFormatter<f64>>(
    chart: &mut ChartContext<SVGBackend, Cartesian2d<A, A>>,
    x_label: &str,
    y_label: &str,
) -> Result<()> {
    let tick = |value: &f64| match number(*value) {
        text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').into(),
        text => text,
    };
    (chart
        .configure_mesh()
        .x_labels(7)
        .y_labels(6)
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
