//! The plot: Keel's ratios against their targets, and below them the growth curves.

use std::ops::Range;

use crate::contender::{BASELINE, KEEL};
use crate::measures::growth;
use crate::results::{Bound, Figure, Results};
use crate::tables::number;

const WIDTH: f64 = 900.0;
const ROW: f64 = 22.0;
const PANEL_HEIGHT: f64 = 150.0;
const INK: &str = "#222";
const GRID: &str = "#ddd";
const GREY: &str = "#777";
const BLUE: &str = "#0b62b4";
const ORANGE: &str = "#d55e00";
const DASHED: &str = r#"stroke-dasharray="5 3""#;

#[derive(Default)]
struct Canvas(String);

/// A logarithmic axis.
struct Axis {
    values: Range<f64>,
    pixels: Range<f64>,
}

impl Axis {
    /// From and to whole powers of `base`.
    fn around(values: impl Iterator<Item = f64>, base: f64, pixels: Range<f64>) -> Self {
        // The slack keeps an exact power from rounding outwards.
        let (low, high) = values
            .filter(|&value| value > 0.0)
            .map(|value| value.log(base))
            .fold((f64::MAX, f64::MIN), |(low, high), power| {
                (low.min((power + 1e-9).floor()), high.max((power - 1e-9).ceil()))
            });
        let low = low.min(high.max(0.0));
        Self { values: base.powf(low)..base.powf(high.max(low + 1.0)), pixels }
    }

    fn at(&self, value: f64) -> f64 {
        let share =
            (value.max(self.values.start) / self.values.start).log(self.values.end / self.values.start);
        self.pixels.start + share * (self.pixels.end - self.pixels.start)
    }

    fn ticks(&self, base: f64) -> impl Iterator<Item = f64> {
        let powers = std::iter::successors(Some(self.values.start), move |tick| Some(tick * base));
        powers.take_while(|&tick| tick < 1.01 * self.values.end)
    }
}

impl Canvas {
    fn text(&mut self, (x, y): (f64, f64), anchor: &str, colour: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        self.0 += &format!(
            "<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\" fill=\"{colour}\">{text}</text>\n"
        );
    }

    fn line(&mut self, points: &[(f64, f64)], colour: &str, width: f64, style: &str) {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let points = points.join(" ");
        self.0 += &format!(
            "<polyline points=\"{points}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{width}\" {style}/>\n"
        );
    }

    fn dot(&mut self, (x, y): (f64, f64), radius: f64, colour: &str) {
        self.0 += &format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius}\" fill=\"{colour}\"/>\n");
    }
}

pub fn draw(results: &Results) -> String {
    let mut canvas = Canvas::default();
    let is_emulated = results.measurements.iter().any(|measurement| measurement.machine.is_emulated);
    let caveat = if is_emulated { " (emulated verbs, not a real NIC)" } else { "" };
    canvas.0 += "<g font-size=\"15\" font-weight=\"bold\">\n";
    canvas.text(
        (20.0, 26.0),
        "start",
        INK,
        &format!("How many times better Keel is than {BASELINE}{caveat}"),
    );
    canvas.0 += "</g>\n";
    let key = "Dot: median. Line: range of the rounds. Black bar: target. Blue meets it, orange misses it.";
    canvas.text((20.0, 46.0), "start", GREY, key);
    let figures: Vec<_> = results.measurements.iter().flat_map(|measurement| &measurement.figures).collect();
    let top = ratios(&mut canvas, &figures, 60.0) + 56.0;
    let key = format!(
        "Growth on softverbs. Blue: Keel. Grey: {BASELINE}. Solid: one progress thread. Dashed: two."
    );
    canvas.text((20.0, top), "start", GREY, &key);
    for (index, cost) in growth::COSTS.iter().enumerate() {
        curves(&mut canvas, &figures, cost, (70.0 + 290.0 * index as f64, top + 42.0));
    }
    let height = top + PANEL_HEIGHT + 92.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
         font-family=\"sans-serif\" font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}</svg>\n",
        canvas.0
    )
}

/// Costs are inverted, so that better is always to the right. Gives the bottom edge.
fn ratios(canvas: &mut Canvas, figures: &[&Figure], top: f64) -> f64 {
    let row = |figure: &&Figure| {
        let target = figure.targets.iter().find(|target| target.against.as_deref() == Some(BASELINE))?;
        let ratio = figure.outcome(target)?;
        let gains = match target.bound {
            Bound::AtLeast(limit) => [ratio.low, ratio.median, ratio.high, limit],
            Bound::AtMost(limit) | Bound::Under(limit) => {
                [ratio.high, ratio.median, ratio.low, limit].map(f64::recip)
            }
        };
        let colour = if target.bound.admits(ratio.median) { BLUE } else { ORANGE };
        gains.iter().all(|gain| gain.is_normal()).then(|| (figure.name.clone(), gains, colour))
    };
    let rows: Vec<_> = figures.iter().filter_map(row).collect();
    let axis = Axis::around(rows.iter().flat_map(|row| row.1).chain([0.5, 2.0]), 2.0, 260.0..WIDTH - 80.0);
    let bottom = top + ROW * rows.len() as f64;
    for tick in axis.ticks(2.0) {
        let x = axis.at(tick);
        canvas.line(&[(x, top), (x, bottom)], if tick == 1.0 { GREY } else { GRID }, 1.0, "");
        canvas.text((x, bottom + 16.0), "middle", GREY, &format!("{tick}x"));
    }
    for (index, (name, gains, colour)) in rows.iter().enumerate() {
        let (y, [low, median, high, target]) =
            (top + ROW * (index as f64 + 0.5), gains.map(|gain| axis.at(gain)));
        canvas.text((axis.pixels.start - 12.0, y + 4.0), "end", INK, name);
        canvas.line(&[(target, y - 8.0), (target, y + 8.0)], INK, 2.5, "");
        canvas.line(&[(low, y), (high, y)], colour, 2.0, "");
        canvas.dot((median, y), 4.5, colour);
        canvas.text((WIDTH - 20.0, y + 4.0), "end", colour, &format!("{}x", number(gains[1])));
    }
    bottom
}

fn curves(canvas: &mut Canvas, figures: &[&Figure], (cost, unit): &(&str, &str), (left, top): (f64, f64)) {
    let mut lines = Vec::new();
    for (contender, colour) in [(BASELINE, GREY), (KEEL, BLUE)] {
        for (threads, style) in growth::THREADS.into_iter().zip(["", DASHED]) {
            let prefix = growth::curve(cost, threads);
            let point = |figure: &&Figure| {
                Some((figure.name.strip_prefix(&prefix)?.parse().ok()?, figure.value(contender)?.median))
            };
            lines.push((figures.iter().filter_map(point).collect::<Vec<(f64, f64)>>(), colour, style));
        }
    }
    let (right, bottom) = (left + 215.0, top + PANEL_HEIGHT);
    let points = || lines.iter().flat_map(|line| &line.0);
    let across = Axis::around(points().map(|point| point.0), 10.0, left..right);
    let up = Axis::around(points().map(|point| point.1), 10.0, bottom..top);
    canvas.text((left.midpoint(right), top - 14.0), "middle", INK, &format!("{cost} ({unit})"));
    canvas.text((left.midpoint(right), bottom + 36.0), "middle", GREY, "connections");
    for tick in across.ticks(10.0) {
        canvas.text((across.at(tick), bottom + 18.0), "middle", GREY, &tick.to_string());
    }
    for tick in up.ticks(10.0) {
        canvas.line(&[(left, up.at(tick)), (right, up.at(tick))], GRID, 1.0, "");
        canvas.text((left - 8.0, up.at(tick) + 4.0), "end", GREY, &tick.to_string());
    }
    for (points, colour, style) in &lines {
        let points: Vec<_> = points.iter().map(|&(count, value)| (across.at(count), up.at(value))).collect();
        canvas.line(&points, colour, 2.0, style);
        points.into_iter().for_each(|point| canvas.dot(point, 2.5, colour));
    }
}
