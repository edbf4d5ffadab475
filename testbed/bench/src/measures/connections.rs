//! What a connection between two processes costs to make and to keep.

use std::thread;
use std::time::Instant;

use anyhow::Result;

use crate::bench::{self, Bench};
use crate::orders::Order;
use crate::pair::WorkerPair;
use crate::results::{Bound, Figure, Measurement};

const SIDES: [&str; 2] = ["sender", "receiver"];
const BATCH: usize = 16;
/// Enough to spread the cost of whatever connections share.
const COUNTED: usize = 100;

pub fn setup(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figures = [
        (Figure::new("Set-up, one at a time", "ms").versus_baseline(Bound::AtMost(0.5)), 1),
        (Figure::new(format!("Set-up, {BATCH} at once, each"), "ms"), BATCH),
    ];
    let cluster = bench.single_rail()?;
    let mut pairs = WorkerPair::of_each(bench, &cluster, 0);
    for (figure, width) in figures {
        for turn in bench.options.turns(11, pairs.len()) {
            let seconds = pairs[turn].attempt(out, |pair| pair.connect(width.max(BATCH / 2), width))?;
            out.record(figure.clone(), &pairs[turn].transport.name, 1e3 * seconds);
        }
    }
    Ok(())
}

pub fn memory(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figure = |side| {
        [Figure::new(format!("Memory per connection, {side}"), "KiB").versus_baseline(Bound::AtMost(0.2))]
    };
    per_connection(bench, out, figure, |pair| Ok(pair.ask_both(&Order::Resident)?.map(|resident| [resident])))
}

pub fn objects(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let bounds = [
        ("QPs", Bound::AtMost(1.0)),
        ("CQs", Bound::AtMost(1.0)),
        ("MRs", Bound::Under(0.1)),
        ("Sockets", Bound::AtMost(0.0)),
    ];
    let figures = |side| {
        bounds.map(|(kind, bound)| {
            Figure::new(format!("{kind} per connection, {side}"), "").target(None, bound)
        })
    };
    per_connection(bench, out, figures, |pair| pair.ask_both(&Order::Objects))
}

/// Records by how much each count of each side rises with a further connection to the same peer.
fn per_connection<const N: usize>(
    bench: &Bench,
    out: &mut Measurement,
    figures: impl Fn(&'static str) -> [Figure; N],
    count: impl Fn(&mut WorkerPair) -> Result<[[f64; N]; 2]>,
) -> Result<()> {
    let cluster = bench.single_rail()?;
    let mut pairs = WorkerPair::of_each(bench, &cluster, 0);
    for turn in bench.options.turns(1, pairs.len()) {
        let pair = &mut pairs[turn];
        let (before, _, after) =
            pair.attempt(out, |pair| Ok((count(pair)?, pair.connect(COUNTED, 1)?, count(pair)?)))?;
        pair.stop();
        for (side, name) in SIDES.into_iter().enumerate() {
            for (at, figure) in figures(name).into_iter().enumerate() {
                out.record(
                    figure,
                    &pair.transport.name,
                    (after[side][at] - before[side][at]) / COUNTED as f64,
                );
            }
        }
    }
    Ok(())
}

/// The busier of the two processes counts. The contenders idle together, since processor time is each one's own.
pub fn idle(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figure = Figure::new("Idle with 1,000 connections", "% of a core").target(None, Bound::Under(0.5));
    let cluster = bench::softverbs();
    let mut pairs = WorkerPair::of_each(bench, &cluster, 0);
    for pair in &mut pairs {
        pair.attempt(out, |pair| pair.connect(1000, BATCH))?;
    }
    let span = 10 * bench.options.turn();
    thread::sleep(span / 2);
    let read = |pair: &mut WorkerPair| Ok((Instant::now(), pair.ask_both::<f64>(&Order::ProcessorTime)?));
    for _ in 0..bench.options.rounds(3) {
        let starts = pairs.iter_mut().map(read).collect::<Result<Vec<_>>>()?;
        thread::sleep(span);
        for (pair, (start, before)) in pairs.iter_mut().zip(starts) {
            let (end, after) = read(pair)?;
            let used = (after[0] - before[0]).max(after[1] - before[1]);
            out.record(figure.clone(), &pair.transport.name, 100.0 * used / (end - start).as_secs_f64());
        }
    }
    Ok(())
}
