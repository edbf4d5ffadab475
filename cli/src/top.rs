//! `keel top`

mod rates;
mod screen;
mod view;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use self::rates::{Sample, Sampler};
use self::screen::Screen;
use self::view::View;
use crate::live::Selection;
use crate::output::{Report, emit, json_line};
use crate::units;

/// Watch this host's Keel processes live, with rates and recent faults
#[derive(Args)]
#[command(after_help = "Keys:
  arrows or h j k l, PgUp, PgDn, Home, End   scroll
  f                                          all recent faults, and back
  q, Esc or Ctrl-C                           quit

Examples:
  keel top
  keel top --pid 4242 --interval 0.5
  keel top --json --count 60 > minute.jsonl")]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// Seconds between samples
    #[arg(long, short, value_name = "SECONDS", default_value = "1", value_parser = units::seconds)]
    interval: Duration,
    /// Print a line of JSON for each sample, instead of drawing
    #[arg(long)]
    json: bool,
    /// End after this many lines
    #[arg(long, short = 'n', requires = "json", value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
}

enum UiEvent {
    Sample(Box<Result<Sample>>),
    Input(io::Result<Event>),
    Signal(i32),
}

pub fn report(Arguments { selection, interval, json, count }: Arguments) -> Report {
    let nothing_found = selection.nothing_found();
    let samples = samples(selection, interval);
    let count = count.map_or(usize::MAX, |count| count as usize);
    let outcome = if json { print(samples.take(count)) } else { watch(samples, View::new(nothing_found)) };
    outcome.unwrap_or_else(Report::failure)
}

fn samples(selection: Selection, interval: Duration) -> impl Iterator<Item = Result<Sample>> + Send {
    let (mut sampler, mut due) = (Sampler::default(), Instant::now());
    std::iter::repeat_with(move || {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        due = Instant::now() + interval;
        selection.collect_status().map(|document| sampler.sample(document))
    })
}

fn print(samples: impl Iterator<Item = Result<Sample>>) -> Result<Report> {
    for sample in samples {
        if let Err(end) = emit(&json_line(sample?)) {
            return Ok(end);
        }
    }
    Ok(Report::success(String::new()))
}

/// Sends a source's events from a thread of its own, so that keys and signals work while a sample is awaited.
fn forward(events: impl Iterator<Item = UiEvent> + Send + 'static, to: &SyncSender<UiEvent>) {
    let to = to.clone();
    thread::spawn(move || events.map(|event| to.send(event)).all(|sent| sent.is_ok()));
}

fn watch(samples: impl Iterator<Item = Result<Sample>> + Send + 'static, mut view: View) -> Result<Report> {
    if !io::stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|name| name == "dumb") {
        bail!(
            "`keel top` needs a terminal; use `keel top --json` for a stream, or `keel status` for one look"
        );
    }
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT])?;
    let mut screen = Screen::open().context("cannot take over the terminal")?;
    let (sender, inbox) = sync_channel(0);
    forward(samples.map(|sample| UiEvent::Sample(Box::new(sample))), &sender);
    forward(std::iter::repeat_with(|| UiEvent::Input(event::read())), &sender);
    forward(std::iter::from_fn(move || signals.forever().next().map(UiEvent::Signal)), &sender);
    loop {
        screen.draw(|frame| view.draw(frame)).context("cannot draw")?;
        let signal = match inbox.recv()? {
            UiEvent::Sample(sample) => {
                view.show(&(*sample)?);
                continue;
            }
            UiEvent::Signal(signal) => signal,
            UiEvent::Input(input) => {
                let Event::Key(KeyEvent { code, modifiers, .. }) = input.context("cannot read keys")? else {
                    continue;
                };
                match (code, modifiers.contains(KeyModifiers::CONTROL)) {
                    (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), true) => break,
                    (KeyCode::Char('z'), true) => SIGTSTP,
                    (KeyCode::Char('l'), true) => SIGCONT,
                    _ => {
                        view.press(code);
                        continue;
                    }
                }
            }
        };
        screen::leave();
        // Only a stop or a continuation returns from this.
        emulate_default_handler(signal)?;
        screen.enter()?;
    }
    Ok(Report::success(String::new()))
}
