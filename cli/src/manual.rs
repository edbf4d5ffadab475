//! `keel manual` and `keel completions`, both made from the definition of the command line.

use std::io;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::Arguments;
use crate::output::Report;

/// Print this tool's man page
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  keel manual | man -l -\n  keel manual > ~/.local/share/man/man1/keel.1")]
pub struct Manual {}

/// Print a shell's completions for this tool
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  source <(keel completions bash)\n  keel completions zsh > ~/.zfunc/_keel"
)]
pub struct Completions {
    /// The shell that will read them
    shell: Shell,
}

impl Completions {
    pub fn report(self) -> Report {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "keel", &mut script);
        Report::success(String::from_utf8_lossy(&script).into_owned())
    }
}

impl Manual {
    /// One page, with a section for each command.
    pub fn report(self) -> Report {
        let mut tool = Arguments::command().disable_help_subcommand(true);
        tool.build();
        let man = Man::new(tool.clone()).title("KEEL").manual("Keel");
        let mut page = render(&man, &[Man::render_title, Man::render_name_section]);
        describe(&tool, "SYNOPSIS", &mut page);
        page += &Roff::new()
            .control("SH", ["ENVIRONMENT"])
            .text([roman(
                "A job selects the plugin with NCCL_NET_PLUGIN=keel NCCL_NET=keel. The tool reads the same NCCL_* \
                 variables as the plugin, and \"keel settings --markdown\" describes them all.",
            )])
            .render();
        Report::success(page)
    }
}

fn describe(command: &Command, heading: &str, page: &mut String) {
    let mut roff = Roff::new();
    roff.control("SH", [heading]);
    *page += &roff.render();
    let man = Man::new(command.clone());
    *page += &with_headings(&render(&man, &[Man::render_synopsis_section]), |_| ".PP".into());
    *page += &with_headings(&render(&man, &[Man::render_description_section]), |_| ".PP".into());
    *page += &with_headings(&render(&man, &[Man::render_options_section]), |title| format!(".SS {title}"));
    if let Some(examples) = command.get_after_long_help().or(command.get_after_help()) {
        let lines = roman(examples.to_string());
        *page += &Roff::new().control("PP", []).control("nf", []).text([lines]).control("fi", []).render();
    }
    for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
        describe(inner, &inner.get_bin_name().unwrap_or(inner.get_name()).to_uppercase(), page);
    }
}

type Section = fn(&Man, &mut dyn io::Write) -> io::Result<()>;

fn render(man: &Man, sections: &[Section]) -> String {
    let mut text = Vec::new();
    sections.iter().for_each(|section| section(man, &mut text).expect("a vector takes every write"));
    String::from_utf8_lossy(&text).into_owned()
}

/// Replaces a section's headings, which are written for a page of its own.
fn with_headings(section: &str, replace: impl Fn(&str) -> String) -> String {
    section
        .lines()
        .map(|line| line.strip_prefix(".SH ").map_or_else(|| line.into(), &replace) + "\n")
        .collect()
}
