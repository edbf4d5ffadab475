//! The longest pause for each kind of fault, against its target.

use std::time::Duration;

use keel_rig::fabric::Backend;

/// What a case has measured. No test looks at it.
#[derive(Clone, Copy)]
pub enum Figure {
    Pause(Row, Duration),
    Soaked { faults: u64, recoveries: u64, bytes: u64 },
}

/// A kind of fault, as a row of the table.
#[derive(Clone, Copy, PartialEq)]
pub struct Row {
    title: &'static str,
    target: Duration,
    /// The outage itself does not count. The clock starts just before the command that ends it.
    pub counts_from_repair: bool,
}

const fn row(title: &'static str, millis: u64, counts_from_repair: bool) -> Row {
    Row { title, target: Duration::from_millis(millis), counts_from_repair }
}

pub const CABLE: Row = row("Cable pulled", 500, false);
pub const SILENT_LOSS: Row = row("Silent loss", 3000, false);
pub const ONLY_NIC: Row = row("The only NIC is down, after the outage", 1000, true);
pub const ADDRESS: Row = row("The GID moves or returns, after the outage", 1000, true);
pub const TWO_FAULTS: Row = row("Two faults, once a path exists", 4000, true);
pub const FAILBACK: Row = row("Going back to a repaired port", 500, false);
pub const NO_PATH: Row = row("No path at connect, until both ends fail", 10_000, false);

pub fn print(backend: Backend, figures: &[Figure]) {
    println!("\nPauses on {backend:?}, which is emulation and says nothing about a real NIC:\n");
    println!("| Fault | Samples | Median | Longest | Target | Met |\n|---|---|---|---|---|---|");
    for row in [CABLE, SILENT_LOSS, ONLY_NIC, ADDRESS, TWO_FAULTS, FAILBACK, NO_PATH] {
        let of_row = |figure: &Figure| match *figure {
            Figure::Pause(its_row, pause) if its_row == row => Some(pause),
            _ => None,
        };
        let mut pauses: Vec<_> = figures.iter().filter_map(of_row).collect();
        pauses.sort();
        let Some(&longest) = pauses.last() else { continue };
        let met = if longest <= row.target { "yes" } else { "NO" };
        let [median, longest, target] =
            [pauses[pauses.len() / 2], longest, row.target].map(|time| time.as_secs_f32());
        println!(
            "| {} | {} | {median:.2} s | {longest:.2} s | {target} s | {met} |",
            row.title,
            pauses.len()
        );
    }
}
