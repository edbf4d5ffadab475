//! Keeps a Markdown page's tables and plot in step with its results.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::machine::Place;
use crate::measures::{self, growth};
use crate::results::{Machine, Measurement, Results};
use crate::{plot, tables};

pub fn show(results: &Path) -> Result<()> {
    sections(&read(results)?).iter().for_each(|(_, table)| println!("{table}"));
    Ok(())
}

pub fn render(page: &Path, pieces: &[PathBuf]) -> Result<()> {
    let mut text = fs::read_to_string(page).with_context(|| format!("cannot read {}", page.display()))?;
    let stored = page.with_extension("json");
    let mut results = Results::read(&stored)?;
    for piece in pieces {
        read(piece)?
            .measurements
            .into_iter()
            .for_each(|measurement| results.merge(measurement, measures::position));
    }
    for (name, table) in sections(&results) {
        text = replace_section(&text, name, &table)?;
    }
    results.write(&stored)?;
    fs::write(page.with_extension("svg"), plot::draw(&results))?;
    Ok(fs::write(page, text)?)
}

fn read(path: &Path) -> Result<Results> {
    ensure!(path.exists(), "there is no {}", path.display());
    Results::read(path)
}

fn sections(results: &Results) -> [(&'static str, String); 4] {
    let table = |place, is_growth| {
        let belongs = |one: &&Measurement| {
            measures::find(&one.measure).is_some_and(|measure| measure.place == place)
                && (one.measure == growth::NAME) == is_growth
        };
        let chosen: Vec<_> = results.measurements.iter().filter(belongs).collect();
        if chosen.is_empty() { "Not measured.\n".into() } else { tables::figures(&chosen) }
    };
    [
        ("machines", machines(results)),
        ("softverbs", table(Place::Softverbs, false)),
        ("rdma", table(Place::Rdma, false)),
        ("growth", table(Place::Softverbs, true)),
    ]
}

fn machines(results: &Results) -> String {
    let mut groups: Vec<(&Machine, Vec<&str>)> = Vec::new();
    for Measurement { measure, machine, .. } in &results.measurements {
        match groups.iter_mut().find(|(known, _)| *known == machine) {
            Some((_, names)) => names.push(measure),
            None => groups.push((machine, vec![measure])),
        }
    }
    let mut rows = vec![["Measures", "Verbs", "Machine", "Settings", "Date"].map(String::from).to_vec()];
    rows.extend(groups.into_iter().map(|(machine, names)| {
        let Machine { processor, cores, memory_gib, kernel, verbs, is_emulated, date, settings } = machine;
        vec![
            names.join(", "),
            if *is_emulated { format!("**Emulated**: {verbs}") } else { verbs.clone() },
            format!("{processor}, {cores} cores, {memory_gib} GiB, Linux {kernel}"),
            if settings.is_empty() { "default".into() } else { settings.join(" ") },
            date.clone(),
        ]
    }));
    tables::markdown(&rows)
}

fn replace_section(page: &str, name: &str, content: &str) -> Result<String> {
    let (open, close) = (format!("<!-- bench:{name} -->\n"), format!("<!-- /bench:{name} -->"));
    let parts = page.split_once(&open).and_then(|(head, rest)| Some((head, rest.split_once(&close)?.1)));
    let (head, tail) = parts.with_context(|| format!("the page lacks {} or {close}", open.trim()))?;
    Ok(format!("{head}{open}\n{content}\n{close}{tail}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_text_between_the_markers_changes() {
        let page = "before\n<!-- bench:a -->\nold\n<!-- /bench:a -->\nafter\n";
        let fresh = replace_section(page, "a", "new\n").unwrap();
        assert_eq!(fresh, "before\n<!-- bench:a -->\n\nnew\n\n<!-- /bench:a -->\nafter\n");
        assert_eq!(replace_section(&fresh, "a", "new\n").unwrap(), fresh);
        assert!(replace_section(page, "b", "new\n").is_err());
    }
}
