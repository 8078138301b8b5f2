//! Line and bar plots as SVG, in colours that read on a light page and on a dark one.

use std::ops::Range;

use braid_results::Spread;
use braid_text::{printable, show};
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const SIZE: (u32, u32) = (480, 340);
const LEGEND_HEIGHT: u32 = 60;
/// The grey with the same contrast against white as against near-black.
pub const INK: RGBColor = RGBColor(0x78, 0x7d, 0x85);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b, Y> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, Y>>;
type Drawn<T = ()> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

#[derive(Clone, Copy)]
pub struct Style {
    pub colour: RGBColor,
    pub is_limit: bool,
}

/// One contender's values, at sizes or in numbered groups.
pub struct Trace {
    pub label: String,
    pub style: Style,
    pub points: Vec<(u64, Spread)>,
}

/// The least and greatest value, within bounds that keep an axis finite whatever a saved file holds.
fn extent(traces: &[Trace]) -> (f64, f64) {
    let values = traces.iter().flat_map(|trace| &trace.points).flat_map(|(_, it)| [it.least, it.most]);
    let range = Spread::of(values.filter(|value| value.is_finite()).map(|value| value.clamp(1e-9, 1e12)));
    range.map_or((1.0, 1.0), |range| (range.least, range.most))
}

pub enum Shape {
    /// Values against size, each with a bar from its least to its greatest.
    Lines,
    /// Likewise, on a logarithmic scale, which for ratios has a rule at 1.
    LogLines { rules_one: bool },
    /// A bar for each trace in each of these groups. A limit is a line across its group.
    Bars(Vec<String>),
}

pub struct Plot {
    pub title: String,
    pub shape: Shape,
    pub traces: Vec<Trace>,
    pub label: fn(f64) -> String,
}

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

/// The plots side by side, over a `note`.
pub fn image(plots: &[Plot], note: &str) -> String {
    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (SIZE.0 * plots.len() as u32, SIZE.1)).into_drawing_area();
    let drawn = page.split_evenly((1, plots.len())).iter().zip(plots).try_for_each(|(area, plot)| plot.draw(area));
    let noted = drawn.and_then(|()| page.draw_text(&printable(note), &font(14), (12, SIZE.1 as i32 - 16)));
    noted.and_then(|()| page.present()).expect("a string takes any drawing");
    drop(page);
    svg
}

impl Plot {
    fn draw(&self, area: &Area) -> Drawn {
        let (area, legend) = area.split_vertically(SIZE.1 - LEGEND_HEIGHT);
        for (cell, Trace { label, style, .. }) in legend.split_evenly((4, 4)).iter().zip(&self.traces) {
            cell.draw(&Rectangle::new([(12, 4), (26, if style.is_limit { 6 } else { 10 })], style.colour.filled()))?;
            cell.draw_text(label, &font(14), (30, 2))?;
        }
        let (least, most) = extent(&self.traces);
        match &self.shape {
            Shape::Lines => self.lines(&area, 0.0..most * 1.05, false),
            Shape::LogLines { rules_one: false } => self.lines(&area, (least / 1.2..most * 1.2).log_scale(), false),
            Shape::LogLines { .. } => self.lines(&area, (least.min(1.0) / 1.2..most.max(1.0) * 1.2).log_scale(), true),
            Shape::Bars(groups) => self.bars(&area, groups, most * 1.05),
        }
    }

    /// Axes, with `name` for each whole number in `across`.
    fn chart<'a, 'b, Y>(
        &self,
        area: &'a Area<'b>,
        across: Range<f64>,
        name: &dyn Fn(f64) -> String,
        up: Y,
    ) -> Drawn<Chart<'a, 'b, Y::CoordDescType>>
    where
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let mut chart = ChartBuilder::on(area)
            .caption(printable(&self.title), font(17))
            .margin(8)
            .margin_right(24)
            .x_label_area_size(24)
            .y_label_area_size(64)
            .build_cartesian_2d(across, up)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.25))
            .axis_style(INK)
            .label_style(font(14))
            .x_labels(8)
            .y_labels(12)
            .x_label_formatter(&|&at| if (at - at.round()).abs() < 1e-6 { name(at.round()) } else { String::new() })
            .y_label_formatter(&|&value| (self.label)(value))
            .draw()?;
        Ok(chart)
    }

    fn lines<Y>(&self, area: &Area, up: Y, rules_one: bool) -> Drawn
    where
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let x = |bytes: u64| (bytes.max(1) as f64).log2();
        let sizes = Spread::of(self.traces.iter().flat_map(|trace| &trace.points).map(|&(bytes, _)| x(bytes)));
        let across = sizes.map_or(0.0..1.0, |sizes| sizes.least - 0.5..sizes.most + 0.5);
        let mut chart = self.chart(area, across.clone(), &|power| show::size(power.exp2() as u64), up)?;
        chart.draw_series(
            rules_one.then(|| PathElement::new([(across.start, 1.0), (across.end, 1.0)], INK.stroke_width(2))),
        )?;
        // The first is drawn on top.
        for Trace { style: Style { colour, is_limit }, points, .. } in self.traces.iter().rev() {
            let medians = points.iter().map(|&(bytes, it)| (x(bytes), it.median));
            match is_limit {
                true => chart.draw_series(DashedLineSeries::new(medians, 5, 3, colour.stroke_width(2)))?,
                false => chart.draw_series(LineSeries::new(medians, colour.filled().stroke_width(2)).point_size(3))?,
            };
            chart.draw_series(
                points.iter().map(|&(bytes, it)| PathElement::new([(x(bytes), it.least), (x(bytes), it.most)], colour)),
            )?;
        }
        Ok(())
    }

    fn bars(&self, area: &Area, groups: &[String], most: f64) -> Drawn {
        let name = |group: f64| groups.get(group as usize).map(|name| printable(name)).unwrap_or_default();
        let mut chart = self.chart(area, -0.5..groups.len() as f64 - 0.5, &name, 0.0..most)?;
        let (limits, solid): (Vec<&Trace>, Vec<&Trace>) = self.traces.iter().partition(|trace| trace.style.is_limit);
        let width = 0.8 / solid.len() as f64;
        let figure = ("sans-serif", 30 / solid.len().max(2) as u32)
            .into_font()
            .color(&WHITE)
            .pos(Pos::new(HPos::Center, VPos::Bottom));
        for (place, trace) in (0..).zip(solid) {
            for &(group, Spread { median, least, most: top }) in &trace.points {
                let x = group as f64 - 0.4 + width * (f64::from(place) + 0.5);
                chart.draw_series([Rectangle::new(
                    [(x - 0.47 * width, 0.0), (x + 0.47 * width, median)],
                    trace.style.colour.filled(),
                )])?;
                chart.draw_series([PathElement::new([(x, least), (x, top)], INK.stroke_width(2))])?;
                chart.draw_series([Text::new((self.label)(median), (x, 0.02 * most), &figure)])?;
            }
        }
        for (trace, &(group, it)) in
            limits.into_iter().flat_map(|trace| trace.points.iter().map(move |point| (trace, point)))
        {
            let ends = [-0.4, 0.4].map(|side| (group as f64 + side, it.median));
            chart.draw_series(DashedLineSeries::new(ends, 5, 3, trace.style.colour.stroke_width(2)))?;
        }
        Ok(())
    }
}
