//! Results as Markdown tables.

use crate::contender::{BASELINE, KEEL, USUAL};
use crate::results::{Bound, Figure, Measurement, Spread, Target};

/// A row for each figure, and for each further target of it.
pub fn figures(measurements: &[&Measurement]) -> String {
    let figures = || measurements.iter().flat_map(|measurement| &measurement.figures);
    let mut contenders: Vec<&str> =
        figures().flat_map(|figure| figure.samples.keys()).map(|name| &**name).collect();
    contenders
        .sort_by_key(|name| (USUAL.iter().position(|usual| usual == name).unwrap_or(USUAL.len()), *name));
    contenders.dedup();
    let names = contenders.iter().map(|name| name.to_string());
    let mut rows =
        vec![row("Figure".into(), names, ["Ratio or value (range)", "Target", "Verdict"].map(String::from))];
    for figure in figures() {
        let values = contenders.iter().map(|name| figure.value(name).map(|value| number(value.median)));
        let mut judgements = figure.targets.iter().map(|target| judge(figure, target));
        let first =
            judgements.next().unwrap_or_else(|| [ratio(figure, BASELINE), String::new(), String::new()]);
        let unit = if figure.unit.is_empty() { String::new() } else { format!(" ({})", figure.unit) };
        rows.push(row(figure.name.clone() + &unit, values.map(Option::unwrap_or_default), first));
        rows.extend(
            judgements.map(|more| row(String::new(), contenders.iter().map(|_| String::new()), more)),
        );
    }
    let mut text = markdown(&rows);
    for Measurement { measure, wrong_sizes, restarts, .. } in measurements {
        for (what, counts) in [("Wrong sizes reported", wrong_sizes), ("Turns failed and retaken", restarts)]
        {
            text.extend(
                counts.iter().map(|(who, count)| format!("\n{what} by {who} in `{measure}`: {count}.\n")),
            );
        }
    }
    text
}

fn row(name: String, values: impl Iterator<Item = String>, judgement: [String; 3]) -> Vec<String> {
    [name].into_iter().chain(values).chain(judgement).collect()
}

fn ratio(figure: &Figure, against: &str) -> String {
    figure.ratio(against).map(|ratio| with_range(ratio, "x")).unwrap_or_default()
}

/// The ratio, the target and the verdict.
fn judge(figure: &Figure, target: &Target) -> [String; 3] {
    let (sign, limit) = match target.bound {
        Bound::Under(limit) => ("<", limit),
        Bound::AtMost(limit) => ("≤", limit),
        Bound::AtLeast(limit) => ("≥", limit),
    };
    let (shown, wanted) = match target.against.as_deref() {
        Some(BASELINE) => (ratio(figure, BASELINE), format!("{sign} {limit}x")),
        Some(other) => (ratio(figure, other), format!("{sign} {limit}x {other}")),
        None => {
            let value = figure.value(KEEL).map(|value| with_range(value, ""));
            (value.unwrap_or_default(), format!("{sign} {limit} {}", figure.unit).trim_end().into())
        }
    };
    let verdict = figure.outcome(target).map_or("not measured", |outcome| verdict(target.bound, outcome));
    [shown, wanted, verdict.into()]
}

/// The median decides.
fn verdict(bound: Bound, outcome: Spread) -> &'static str {
    match (bound.admits(outcome.median), bound.admits(outcome.low) == bound.admits(outcome.high)) {
        (true, true) => "met",
        (true, false) => "met, not in every round",
        (false, false) => "**missed**, not in every round",
        (false, true) => "**missed**",
    }
}

fn with_range(spread: Spread, suffix: &str) -> String {
    let [low, median, high] = [spread.low, spread.median, spread.high].map(number);
    if low == high { format!("{median}{suffix}") } else { format!("{median}{suffix} ({low} to {high})") }
}

/// Three significant digits, or all those before the point.
pub fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) };
    format!("{value:.*}", decimals as usize)
}

/// The first row is the heading. Columns are padded, since the table is also read in a terminal.
pub fn markdown(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).max(3);
    let line = |cells: &Vec<String>| {
        let padded = cells.iter().enumerate().map(|(column, cell)| format!("| {cell:0$} ", width(column)));
        padded.collect::<String>() + "|\n"
    };
    let rule = (0..rows[0].len()).map(|column| "-".repeat(width(column))).collect();
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_decides_and_dissenting_rounds_show() {
        let outcome = Spread { low: 0.4, median: 0.5, high: 0.7 };
        assert_eq!(verdict(Bound::AtMost(0.7), outcome), "met");
        assert_eq!(verdict(Bound::AtMost(0.5), outcome), "met, not in every round");
        assert_eq!(verdict(Bound::Under(0.5), outcome), "**missed**, not in every round");
        assert_eq!(verdict(Bound::AtLeast(0.8), outcome), "**missed**");
    }
}
