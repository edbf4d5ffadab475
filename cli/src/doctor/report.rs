//! The findings as a table or as JSON, and the verdict.

use std::io::{self, IsTerminal};

use serde_json::json;

use super::finding::{Finding, Level};
use super::settings;
use crate::nccl::{Environment, Nccl};
use crate::output::{Report, Tone, paint, pretty, printable};
use crate::units::plural;

const FORMAT_VERSION: u32 = 1;
/// The width of the two columns in front of the text.
const MARGIN: usize = 17;

pub struct Diagnosis {
    pub nccl: Nccl,
    pub environment: Environment,
    /// Keel's file, if the job would take it.
    pub plugin: Option<String>,
    pub findings: Vec<Finding>,
}

impl Diagnosis {
    pub fn report(&self, as_json: bool) -> Report {
        let count = |level| self.findings.iter().filter(|finding| finding.level == level).count();
        let (failures, warnings) = (count(Level::Failure), count(Level::Warning));
        let tally = format!("{}, {}", plural(failures, "failure"), plural(warnings, "warning"));
        let text = if as_json {
            pretty(json!({
                "version": FORMAT_VERSION,
                "keel": env!("CARGO_PKG_VERSION"),
                "host": keel::observe::origin::Origin::here().host,
                "passed": failures == 0,
                "failures": failures,
                "warnings": warnings,
                "library": self.nccl,
                "plugin": self.plugin,
                "files": self.environment.files,
                "settings": settings::in_force(&self.environment).collect::<Vec<_>>(),
                "findings": self.findings,
            }))
        } else if failures == 0 {
            format!("{}\nA job would run on Keel here: {tally}.\n", self.table())
        } else {
            self.table()
        };
        let failure = (failures > 0).then(|| format!("a job would fail or fall back here: {tally}"));
        Report { text, failure }
    }

    fn table(&self) -> String {
        let columns =
            io::stdout().is_terminal().then(ratatui::crossterm::terminal::size).and_then(Result::ok);
        let width = columns
            .map(|(columns, _)| usize::from(columns).saturating_sub(MARGIN))
            .filter(|&width| width >= 20);
        let cell = |text: String| wrap(&printable(text), width.unwrap_or(usize::MAX));
        let rows = self.findings.iter().map(|Finding { check, level, text, remedy }| {
            let (word, tone) = match level {
                Level::Ok => ("ok  ", Tone::Good),
                Level::Note => ("note", Tone::Faint),
                Level::Warning => ("WARN", Tone::Warning),
                Level::Failure => ("FAIL", Tone::Bad),
            };
            let check = format!("{check:?}").to_lowercase();
            let remedy =
                remedy.iter().map(|remedy| format!("{:MARGIN$}{}\n", "", cell(format!("-> {remedy}"))));
            format!("{}  {check:11}{}\n{}", paint(word, tone), cell(text.clone()), remedy.collect::<String>())
        });
        rows.collect()
    }
}

/// Breaks at spaces, and indents the further lines.
fn wrap(text: &str, width: usize) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.chars().count() + word.chars().count() < width) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.into()),
        }
    }
    lines.join(&format!("\n{:MARGIN$}", ""))
}
