//! What `keel top` draws: a headline, tables that scroll, the newest faults and a line of help.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};

use super::rates::{ProcessRates, Rates, Sample};
use crate::describe::{self, Severity};
use crate::document::{Answered, Origin};
use crate::output::{Tone, aligned, has_colour, printable};
use crate::units;

const SCROLL_COLUMNS: u16 = 16;

/// Printable lines. The strong ones head tables.
type Lines = Vec<(String, Tone)>;

#[derive(Default)]
pub struct View {
    nothing_found: String,
    /// The first line, or `None` until the first sample.
    headline: Option<String>,
    /// Stays under the headline, however the tables are scrolled.
    degraded: Vec<String>,
    tables: Lines,
    faults: Lines,
    shows_faults: bool,
    top: usize,
    left: u16,
    page: usize,
}

impl View {
    pub fn new(nothing_found: String) -> Self {
        Self { nothing_found: printable(nothing_found), ..Self::default() }
    }

    pub fn show(&mut self, sample: &Sample) {
        let total = sample.rates.iter().flatten().map(|rates| rates.total).reduce(Rates::plus);
        let [sent, received, _] = cells(total);
        let rates = total.map(|_| format!(", out {sent}, in {received}")).unwrap_or_default();
        self.headline = Some(printable(describe::headline(&sample.document) + &rates));
        self.degraded = describe::degraded(sample.document.processes.iter().map(|process| &process.status));
        let forbidden = sample.document.forbidden.iter().map(describe::forbidden);
        let tables =
            [processes(sample), nics(sample), sessions(sample)].into_iter().filter(|table| table.len() > 1);
        self.tables = tables.collect::<Vec<_>>().join(&(String::new(), Tone::Plain));
        self.tables.extend(forbidden.map(|line| (printable(line), Tone::Faint)));
        self.faults = faults(sample);
    }

    pub fn press(&mut self, key: KeyCode) {
        match key {
            KeyCode::Up | KeyCode::Char('k') => self.top = self.top.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.top = self.top.saturating_add(1),
            KeyCode::PageUp => self.top = self.top.saturating_sub(self.page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.top = self.top.saturating_add(self.page),
            KeyCode::Home | KeyCode::Char('g') => (self.top, self.left) = (0, 0),
            KeyCode::End | KeyCode::Char('G') => self.top = usize::MAX,
            KeyCode::Left | KeyCode::Char('h') => self.left = self.left.saturating_sub(SCROLL_COLUMNS),
            KeyCode::Right | KeyCode::Char('l') => self.left = self.left.saturating_add(SCROLL_COLUMNS),
            KeyCode::Char('f') | KeyCode::Tab => {
                (self.shows_faults, self.top, self.left) = (!self.shows_faults, 0, 0)
            }
            _ => {}
        }
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let height = frame.area().height;
        let has_pane = !self.shows_faults && self.faults.len() > 1 && height >= 12;
        let pane_height =
            if has_pane { (self.faults.len() + 1).min(usize::from(height / 4)) as u16 } else { 0 };
        let (headline_height, help_height) = (u16::from(height >= 3), u16::from(height >= 5));
        let room = if height >= 4 { (height / 6).max(1) } else { 0 };
        let degraded = pack(&self.degraded, frame.area().width.into(), room.into());
        let banner_height = degraded.len() as u16;
        let body_height = height - headline_height - banner_height - pane_height - help_height;
        let heights =
            [headline_height, banner_height, body_height, pane_height, help_height].map(Constraint::Length);
        let [headline, banner, body, pane, help] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(Paragraph::new(Vec::from_iter(degraded.iter().map(styled))), banner);

        let lines = if self.shows_faults { &self.faults } else { &self.tables };
        let rows = usize::from(body.height);
        self.page = rows.saturating_sub(1).max(1);
        self.top = self.top.min(lines.len().saturating_sub(rows));
        let mut visible: Vec<_> = lines.iter().skip(self.top).take(rows).collect();
        // A table's header stays while its rows pass.
        let header = lines.iter().take(self.top + 1).rfind(|(_, tone)| *tone == Tone::Strong);
        if let (Some(header), [first, second, ..]) = (header, &mut visible[..]) {
            *first = if second.1 == Tone::Strong { *first } else { header };
        }
        let visible: Vec<_> = visible.into_iter().map(styled).collect();
        let newest = self.faults.iter().take(usize::from(pane.height.saturating_sub(1))).map(styled);
        let newest: Vec<_> = [Line::default()].into_iter().chain(newest).collect();
        let widest = visible.iter().chain(&newest).map(Line::width).max().unwrap_or(0);
        self.left = self.left.min(widest.saturating_sub(body.width.into()).min(i16::MAX as usize) as u16);

        let title = self.headline.as_deref().unwrap_or("Looking for processes");
        frame.render_widget(Line::raw(title).bold(), headline);
        if lines.is_empty() && self.headline.is_some() {
            frame.render_widget(Paragraph::new(&*self.nothing_found).wrap(Wrap { trim: true }), body);
        }
        let position =
            format!("{}-{} of {}", lines.len().min(self.top + 1), self.top + visible.len(), lines.len());
        let other = if self.shows_faults { "back" } else { "faults" };
        let keys = format!("q quit  f {other}  arrows scroll  lines {position}");
        frame.render_widget(Line::raw(keys).dim(), help);
        frame.render_widget(Paragraph::new(visible).scroll((0, self.left)), body);
        frame.render_widget(Paragraph::new(newest).scroll((0, self.left)), pane);
    }
}

/// What is degraded, on at most `rows` lines. The last counts what does not fit.
fn pack(degraded: &[String], width: usize, rows: usize) -> Lines {
    const ROOM_FOR_REST: usize = " and 9999 more".len();
    let mut lines: Vec<String> = Vec::new();
    for (shown, what) in degraded.iter().map(printable).enumerate() {
        let is_full = lines.len() == rows;
        let width = width.saturating_sub(if is_full { ROOM_FOR_REST } else { 0 });
        match lines.last_mut() {
            Some(line) if line.len() + ", ".len() + what.len() <= width => *line += &format!(", {what}"),
            last if is_full => {
                last.into_iter().for_each(|line| *line += &format!(" and {} more", degraded.len() - shown));
                break;
            }
            _ => lines.push(format!("degraded: {what}")),
        }
    }
    lines.into_iter().map(|line| (line, Tone::Warning)).collect()
}

fn styled((text, tone): &(String, Tone)) -> Line<'_> {
    let style = match tone {
        Tone::Strong => Style::new().reversed(),
        Tone::Faint => Style::new().dim(),
        Tone::Good if has_colour() => Style::new().green(),
        Tone::Warning if has_colour() => Style::new().yellow(),
        Tone::Bad if has_colour() => Style::new().red(),
        _ => Style::new(),
    };
    Line::styled(text, style)
}

fn cells(rates: Option<Rates>) -> [String; 3] {
    rates.map_or(["-"; 3].map(String::from), |rates| {
        let messages = units::count(rates.messages_per_s.round() as u64);
        [units::rate(rates.sent_bytes_per_s), units::rate(rates.received_bytes_per_s), messages]
    })
}

/// A header padded for any rate, so that columns keep their width.
const OUT: &str = "OUT        ";
const IN: &str = "IN         ";

fn each(sample: &Sample) -> impl Iterator<Item = (&Answered, Option<&ProcessRates>)> {
    sample.document.processes.iter().zip(sample.rates.iter().map(Option::as_ref))
}

fn pid(origin: &Origin, own: u32) -> String {
    origin.host_pid.unwrap_or(own).to_string()
}

fn or_dash(number: Option<impl ToString>) -> String {
    number.map_or("-".into(), |number| number.to_string())
}

fn processes(sample: &Sample) -> Lines {
    let stopped = sample.document.stopped.iter().map(|silent| {
        let mut row = ["-"; 12].map(String::from);
        [row[0], row[1], row[2]] =
            [pid(&silent.origin, silent.pid), or_dash(silent.rank), silent.state.clone()];
        row[11] = silent.command.clone();
        (row, Tone::Bad)
    });
    let answering = each(sample).map(|(process, rates)| {
        let severity = Severity::of_process(process);
        let [sent, received, messages] = cells(rates.map(|rates| rates.total));
        let limits = process.limits.clone().unwrap_or_default();
        let row = [
            pid(&process.origin, process.pid),
            or_dash(process.rank),
            severity.word().into(),
            sent,
            received,
            messages,
            process.sessions.len().to_string(),
            limits.queue_pairs.used.to_string(),
            units::bytes(limits.registered_bytes.used),
            process.counters.recoveries.to_string(),
            or_dash(process.step),
            process.command.clone(),
        ];
        (row, severity.tone())
    });
    let header = [
        "PID",
        "RANK",
        "STATE",
        OUT,
        IN,
        "MSG/S",
        "CONNECTIONS",
        "QPS",
        "REGISTERED",
        "RECOVERIES",
        "STEP",
        "COMMAND",
    ];
    aligned(header, stopped.chain(answering))
}

fn nics(sample: &Sample) -> Lines {
    let mut nics = BTreeMap::new();
    for (process, rates) in each(sample) {
        for nic in &process.nics {
            let (_, is_up, degraded, total) =
                nics.entry(&nic.name).or_insert((nic.speed_mbps, true, None, None));
            *degraded = degraded.or(nic.degraded);
            *is_up &= nic.is_up;
            let more = rates.and_then(|rates| rates.nics.get(&nic.name).copied());
            *total = more.into_iter().chain(*total).reduce(Rates::plus);
        }
    }
    let rows = nics.into_iter().map(|(name, (speed_mbps, is_up, degraded, rates))| {
        let [sent, received, messages] = cells(rates);
        let (state, tone) = match (is_up, degraded) {
            (false, _) => ("down", Tone::Bad),
            (true, Some(_)) => ("degraded", Tone::Warning),
            (true, None) => ("up", Tone::Plain),
        };
        ([name.clone(), state.into(), units::rate(speed_mbps as f64 * 125e3), sent, received, messages], tone)
    });
    aligned(["NIC", "PORT", "SPEED", OUT, IN, "MSG/S"], rows)
}

/// The table of connections: those that need attention first, and otherwise in a stable order.
fn sessions(sample: &Sample) -> Lines {
    let all = each(sample)
        .flat_map(|(process, rates)| process.sessions.iter().map(move |one| (process, rates, one)));
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|(.., session)| Reverse(Severity::of(session)));
    let rows = all.into_iter().map(|(process, rates, session)| {
        let [sent, received, messages] =
            cells(rates.and_then(|rates| rates.sessions.get(&session.id).copied()));
        let row = [
            pid(&process.origin, process.pid),
            session.id.to_string(),
            session.role.clone(),
            session.peer.clone(),
            describe::state(session).into(),
            if describe::is_sender(session) { sent } else { received },
            messages,
            describe::waiting(session),
            units::millis(session.age_ms),
            session.path.clone(),
        ];
        (row, Severity::of(session).tone())
    });
    aligned(
        ["PID", "ID", "ROLE", "PEER", "STATE", "RATE       ", "MSG/S", "WAITS FOR    ", "AGE    ", "PATH"],
        rows,
    )
}

/// The table of recent faults, the newest first.
fn faults(sample: &Sample) -> Lines {
    let processes = sample.document.processes.iter();
    let mut all: Vec<_> =
        processes.flat_map(|process| process.recent_faults.iter().map(move |one| (process, one))).collect();
    all.sort_by_key(|(_, fault)| Reverse(fault.time_ns));
    let rows = all.into_iter().map(|(process, fault)| {
        let ago = format!("{} ago", units::millis(process.time_ns.saturating_sub(fault.time_ns) / 1_000_000));
        let pid = pid(&process.origin, process.pid);
        let kind = fault.kind.replace("session", "connection");
        ([ago, pid, or_dash(fault.session), kind, fault.text.clone()], Tone::Warning)
    });
    aligned(["RECENT FAULTS", "PID", "ID", "KIND", "WHAT"], rows)
}

#[cfg(test)]
mod tests {
    use keel::observe::status::{Connection, Degradation, Nic, NicStatus, Session, Status, WithCause};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::super::rates::Sampler;
    use super::*;
    use crate::document::Document;

    #[test]
    fn degraded_nics_stay_in_view_at_80_columns_however_it_is_scrolled() {
        let nic = |number| NicStatus {
            degraded: Some(Degradation::PortDown),
            displaced: 20,
            ..Nic { name: format!("mlx5_{number}"), ..Nic::default() }.into()
        };
        let nics = (0..6).map(nic).collect();
        let status = Status { nics, sessions: vec![Connection::default(); 99], ..Status::default() };
        let mut view = View::new(String::new());
        view.show(&Sampler::default().sample(Document::of(status)));
        let mut terminal = Terminal::new(TestBackend::new(80, 24)).unwrap();
        for key in [KeyCode::Home, KeyCode::Right, KeyCode::End, KeyCode::Tab] {
            view.press(key);
            terminal.draw(|frame| view.draw(frame)).unwrap();
            let shown = terminal.backend().to_string();
            assert!(shown.contains("degraded: mlx5_0 (port down, 20 connections displaced)"), "{shown}");
            assert!(shown.contains("mlx5_3 (port down, 20 connections displaced) and 2 more"), "{shown}");
        }
    }

    #[test]
    fn the_last_of_many_sessions_can_be_reached_at_any_size() {
        let sessions = (0..3000)
            .map(|id| Connection { inner: Session { id, ..Session::default() }, ..Connection::default() })
            .collect();
        let status = Status { sessions, recent_faults: vec![WithCause::default(); 9], ..Status::default() };

        let mut view = View::new(String::new());
        view.show(&Sampler::default().sample(Document::of(status)));
        for (width, height) in
            [0, 1, 12, 200].into_iter().flat_map(|width| (0..30).map(move |height| (width, height)))
        {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            for key in [KeyCode::Char('f'), KeyCode::Right, KeyCode::Tab, KeyCode::End, KeyCode::PageDown] {
                view.press(key);
                terminal.draw(|frame| view.draw(frame)).unwrap();
            }
            if width >= 12 && height > 0 {
                let shown = terminal.backend().to_string();
                assert!(shown.contains("2999"), "{width} by {height}:\n{shown}");
            }
        }
    }
}
