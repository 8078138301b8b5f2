//! Line and bar plots as SVG, in colours that read on a light page and on a dark one.

use braid_results::Spread;

use super::escape;

pub const WIDTH: f64 = 480.0;
pub const HEIGHT: f64 = 340.0;
/// The plotting area. The title is above it, and the labels and the legend below.
const LEFT: f64 = 68.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 34.0;
const BOTTOM: f64 = HEIGHT - 76.0;
/// The grey with the same contrast against white as against near-black.
pub const INK: &str = "#787d85";
/// Of the 12 px text, on the wide side.
const CHARACTER_WIDTH: f64 = 7.0;

#[derive(Clone, Copy)]
pub struct Style {
    pub colour: &'static str,
    pub is_limit: bool,
}

/// One contender's values, at sizes or in numbered groups.
pub struct Trace {
    pub label: String,
    pub style: Style,
    pub points: Vec<(u64, Spread)>,
}

pub struct Axis {
    ticks: Vec<f64>,
    is_logarithmic: bool,
    label: fn(f64) -> String,
}

impl Axis {
    /// From zero, in steps of 1, 2 or 5 times a power of ten.
    pub fn linear(traces: &[Trace], label: fn(f64) -> String) -> Axis {
        let most = extent(traces).1;
        let unit = 10f64.powf((most / 5.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].map(|it| it * unit).into_iter().find(|step| most / step <= 6.0).unwrap_or(10.0 * unit);
        Axis {
            ticks: (0..=(most / step).ceil() as u32).map(|it| f64::from(it) * step).collect(),
            is_logarithmic: false,
            label,
        }
    }

    /// With ticks at powers of ten, and at 2 and 5 too over a short range. It reaches `anchor`, if there is one.
    pub fn logarithmic(traces: &[Trace], anchor: Option<f64>, label: fn(f64) -> String) -> Axis {
        let (least, most) = extent(traces);
        let (least, most) = (least.min(anchor.unwrap_or(least)), most.max(anchor.unwrap_or(most)));
        let steps: &[f64] = if most / least > 300.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
        let all: Vec<f64> =
            (-10..=13).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect();
        let first = all.iter().rposition(|&tick| tick <= least).unwrap_or(0);
        let last = all.iter().position(|&tick| tick >= most).unwrap_or(0).max(first + 1);
        Axis { ticks: all[first..=last].to_vec(), is_logarithmic: true, label }
    }

    fn y(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let (low, high) = (scale(self.ticks[0]), scale(self.ticks[self.ticks.len() - 1]));
        BOTTOM - (BOTTOM - TOP) * ((scale(value) - low) / (high - low)).clamp(0.0, 1.0)
    }

    fn grid(&self) -> String {
        let rule = |&tick: &f64| {
            let y = self.y(tick);
            format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{INK}" opacity=".25"/>"#)
                + &text(LEFT - 6.0, y + 4.0, "end", &(self.label)(tick))
        };
        self.ticks.iter().map(rule).collect()
    }
}

/// The least and greatest value, within bounds that keep an axis finite whatever a saved file holds.
fn extent(traces: &[Trace]) -> (f64, f64) {
    let values = traces.iter().flat_map(|trace| &trace.points).flat_map(|(_, it)| [it.least, it.most]);
    let range = Spread::of(values.filter(|value| value.is_finite()).map(|value| value.clamp(1e-9, 1e12)));
    range.map_or((1.0, 1.0), |range| (range.least, range.most))
}

pub fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#, escape(words))
}

/// A whole image around `body`.
pub fn image(width: f64, height: f64, title: &str, body: &str) -> String {
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" role="img" aria-label="{}" font-family="system-ui,-apple-system,Segoe UI,Helvetica,Arial,sans-serif" font-size="12" fill="{INK}">{body}</svg>"#,
        escape(title)
    ) + "\n"
}

fn frame(title: &str, axis: &Axis, traces: &[Trace]) -> String {
    let mut svg =
        format!(r#"<text x="8" y="18" font-size="14" font-weight="600">{}</text>{}"#, escape(title), axis.grid());
    let (mut x, mut y) = (12.0, BOTTOM + 44.0);
    for Trace { label, style, .. } in traces {
        let width = 34.0 + CHARACTER_WIDTH * label.chars().count() as f64;
        if x + width > WIDTH + 10.0 {
            (x, y) = (12.0, y + 18.0);
        }
        svg += &format!(
            r#"<path d="M{x} {}h18" {} stroke-width="3"/>{}"#,
            y - 4.0,
            stroke(*style),
            text(x + 23.0, y, "start", label)
        );
        x += width;
    }
    svg
}

fn stroke(Style { colour, is_limit }: Style) -> String {
    format!(r#"fill="none" stroke="{colour}"{}"#, if is_limit { r#" stroke-dasharray="5 3""# } else { "" })
}

/// Values against size, on a logarithmic scale, each with a bar from its least to its greatest.
pub fn lines(title: &str, axis: &Axis, traces: &[Trace], rule: Option<f64>) -> String {
    let mut sizes: Vec<u64> = traces.iter().flat_map(|trace| &trace.points).map(|&(bytes, _)| bytes).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let log = |bytes: u64| (bytes.max(1) as f64).log2();
    let (low, high) = (sizes.first().map_or(0.0, |&it| log(it)), sizes.last().map_or(0.0, |&it| log(it)));
    let x =
        |bytes| LEFT + 12.0 + (RIGHT - LEFT - 24.0) * if high > low { (log(bytes) - low) / (high - low) } else { 0.5 };
    let mut svg = frame(title, axis, traces);
    // From the largest, so that it is never the one that has no room.
    let mut taken_from = f64::INFINITY;
    for &bytes in sizes.iter().rev() {
        let label = braid_results::units::size(bytes);
        let half = CHARACTER_WIDTH * label.len() as f64 / 2.0;
        if x(bytes) + half < taken_from {
            svg += &text(x(bytes), BOTTOM + 18.0, "middle", &label);
            taken_from = x(bytes) - half - 2.0;
        }
    }
    svg.extend(
        rule.map(|value| {
            format!(r#"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="{INK}" stroke-width="1.5"/>"#, axis.y(value))
        }),
    );
    // The first is drawn on top.
    for Trace { label, style: style @ Style { colour, .. }, points } in traces.iter().rev() {
        let corners: String =
            points.iter().map(|&(bytes, it)| format!("{:.1},{:.1} ", x(bytes), axis.y(it.median))).collect();
        svg += &format!(r#"<polyline points="{corners}" {} stroke-width="2"/>"#, stroke(*style));
        for &(bytes, Spread { median, least, most }) in points {
            let (x, tip) =
                (x(bytes), format!("{label}, {}: {}", braid_results::units::size(bytes), (axis.label)(median)));
            svg += &format!(r#"<path d="M{x:.1} {:.1}V{:.1}" stroke="{colour}"/>"#, axis.y(least), axis.y(most));
            svg += &format!(
                r#"<circle cx="{x:.1}" cy="{:.1}" r="3" fill="{colour}"><title>{}</title></circle>"#,
                axis.y(median),
                escape(&tip)
            );
        }
    }
    svg
}

/// A bar for each trace in each group, under its value. A limit is a line across its group.
pub fn bars(title: &str, axis: &Axis, groups: &[String], traces: &[Trace]) -> String {
    let (limits, solid): (Vec<&Trace>, Vec<&Trace>) = traces.iter().partition(|trace| trace.style.is_limit);
    let span = (RIGHT - LEFT) / groups.len() as f64;
    let (start, width) = (|group: u64| LEFT + span * (group as f64 + 0.1), 0.8 * span / solid.len() as f64);
    let mut svg = frame(title, axis, traces);
    svg.extend((0..).zip(groups).map(|(group, label)| text(start(group) + 0.4 * span, BOTTOM + 18.0, "middle", label)));
    for (place, trace) in solid.iter().enumerate() {
        for &(group, Spread { median, least, most }) in &trace.points {
            let (x, y, colour) = (start(group) + width * place as f64, axis.y(median), trace.style.colour);
            svg += &format!(
                r#"<rect x="{:.1}" y="{y:.1}" width="{:.1}" height="{:.1}" fill="{colour}"/>"#,
                x + 1.0,
                width - 2.0,
                BOTTOM - y
            );
            svg += &format!(
                r#"<path d="M{:.1} {:.1}V{:.1}" stroke="{INK}" stroke-width="1.5"/>"#,
                x + width / 2.0,
                axis.y(least),
                axis.y(most)
            );
            // Inside the bar, where it is clear of the limit's line, if there is room.
            let (fill, y) = if BOTTOM - y > 22.0 { ("#fff", BOTTOM - 7.0) } else { (INK, y - 5.0) };
            let size = (width / 2.2).min(12.0);
            svg += &format!(
                r#"<g fill="{fill}" font-size="{size:.1}">{}</g>"#,
                text(x + width / 2.0, y, "middle", &(axis.label)(median))
            );
        }
    }
    for trace in limits {
        let across =
            |&(group, it): &(u64, Spread)| format!("M{:.1} {:.1}h{:.1}", start(group), axis.y(it.median), 0.8 * span);
        svg += &format!(
            r#"<path d="{}" {} stroke-width="2"/>"#,
            trace.points.iter().map(across).collect::<String>(),
            stroke(trace.style)
        );
    }
    svg
}
