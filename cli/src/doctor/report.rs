//! The findings as a table or as JSON, and the verdict.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};

use keel::observe::origin::Origin;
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

/// How the findings are judged and shown.
#[derive(clap::Args)]
pub struct Style {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Print only what fails, each on a line that names the host; with --json, only the verdict
    #[arg(long, short)]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Style {
    pub fn report(&self, diagnosis: anyhow::Result<Diagnosis>) -> Report {
        let host = Origin::here().host;
        let report = diagnosis.map(|diagnosis| diagnosis.report(self, &host));
        report.unwrap_or_else(|error| {
            let json = json!({ "version": FORMAT_VERSION, "host": host, "passed": false, "error": format!("{error:#}") });
            let text = if self.json { pretty(json) } else { String::new() };
            Report { text, ..Report::failure(error.context(host)) }
        })
    }

    fn fails_on(&self, level: Level) -> bool {
        level == Level::Failure || self.strict && level == Level::Warning
    }
}

impl Diagnosis {
    fn report(&self, style: &Style, host: &str) -> Report {
        let count = |level| self.findings.iter().filter(|finding| finding.level == level).count();
        let (failures, warnings) = (count(Level::Failure), count(Level::Warning));
        let tally = format!("{}, {}", plural(failures, "failure"), plural(warnings, "warning"));
        let failed: Vec<_> = self.findings.iter().filter(|finding| style.fails_on(finding.level)).collect();
        let verdict = match (failures, failed.len()) {
            (1.., _) => format!("{host}: a job would fail or fall back here: {tally}"),
            (_, 1..) => format!("{host}: a job would run, but --strict allows no warning: {tally}"),
            _ => format!("{host}: a job would run on Keel here: {tally}"),
        };
        let text = if style.json {
            let mut json = json!({
                "version": FORMAT_VERSION,
                "keel": env!("CARGO_PKG_VERSION"),
                "host": host,
                "passed": failed.is_empty(),
                "failures": failures,
                "warnings": warnings,
                "failed_checks": failed.iter().map(|finding| finding.check).collect::<BTreeSet<_>>(),
            });
            // srun cuts a line of over 1 KiB into pieces, between which other hosts' may come.
            if !style.quiet {
                json["library"] = json!(self.nccl);
                json["plugin"] = json!(self.plugin);
                json["files"] = json!(self.environment.files);
                json["settings"] = json!(settings::in_force(&self.environment).collect::<Vec<_>>());
                json["findings"] = json!(self.findings);
            }
            pretty(json)
        } else if style.quiet {
            let line = |finding: &&Finding| {
                let ((level, check), text) = (labels(finding), &finding.text);
                let remedy = finding.remedy.as_deref().unwrap_or_default();
                format!(
                    "{}: {level} {check}: {}\n",
                    printable(host),
                    printable(format!("{text} -> {remedy}"))
                )
            };
            failed.iter().map(line).collect()
        } else {
            let end = if failed.is_empty() { format!("\n{}.\n", printable(&verdict)) } else { String::new() };
            format!("{}\n{}{end}", paint(format!("Host {host}"), Tone::Strong), self.table())
        };
        Report { text, failure: (!failed.is_empty()).then_some(verdict) }
    }

    fn table(&self) -> String {
        let columns =
            io::stdout().is_terminal().then(ratatui::crossterm::terminal::size).and_then(Result::ok);
        let width = columns
            .map(|(columns, _)| usize::from(columns).saturating_sub(MARGIN))
            .filter(|&width| width >= 20);
        let cell = |text: String| wrap(&printable(text), width.unwrap_or(usize::MAX));
        let rows = self.findings.iter().map(|finding @ Finding { text, remedy, .. }| {
            let (level, check) = labels(finding);
            let remedy =
                remedy.iter().map(|remedy| format!("{:MARGIN$}{}\n", "", cell(format!("-> {remedy}"))));
            format!("{level}  {check:11}{}\n{}", cell(text.clone()), remedy.collect::<String>())
        });
        rows.collect()
    }
}

/// Its level, painted, and its check.
fn labels(finding: &Finding) -> (String, String) {
    let level = match finding.level {
        Level::Ok => paint("ok  ", Tone::Good),
        Level::Note => paint("note", Tone::Faint),
        Level::Warning => paint("WARN", Tone::Warning),
        Level::Failure => paint("FAIL", Tone::Bad),
    };
    (level, format!("{:?}", finding.check).to_lowercase())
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
