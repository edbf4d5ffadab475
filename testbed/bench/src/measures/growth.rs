//! How the cost of a message and of a connection changes with the number of connections.

use anyhow::{Context, Result};
use keel_rig::Side;

use crate::bench::{self, Bench, start_worker};
use crate::contender::Transport;
use crate::orders::{Load, Order};
use crate::results::{Bound, Figure, Measurement};

pub const NAME: &str = "growth";
pub const COSTS: [(&str, &str); 3] =
    [("Own time per message", "ns"), ("Set-up per connection", "µs"), ("Memory per connection", "KiB")];
pub const THREADS: [usize; 2] = [1, 2];
/// Ten times as many would take NVIDIA's transport 20,000 descriptors and over 10 GiB.
const MAX_NVIDIA_CONNECTIONS: usize = 1000;

/// What the names of one curve's figures begin with. The number of connections follows.
pub fn curve(cost: &str, threads: usize) -> String {
    format!("{cost}, {threads} thread{}, at ", if threads == 1 { "" } else { "s" })
}

pub fn take(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let mut counts: Vec<_> = bench.options.connections.iter().map(|&count| count as usize).collect();
    counts.sort_unstable();
    counts.dedup();
    // This fixes the order of the table.
    for (cost, threads) in COSTS.iter().flat_map(|cost| THREADS.map(|threads| (cost, threads))) {
        out.figures.extend(counts.iter().map(|&count| figure(cost, threads, count)));
    }
    for threads in THREADS {
        for turn in bench.options.turns(3, bench.transports.len()) {
            let transport = &bench.transports[turn];
            measure_counts(bench, out, transport, threads, &counts).context(transport.name.clone())?;
        }
    }
    Ok(())
}

fn figure((cost, unit): &(&str, &str), threads: usize, connections: usize) -> Figure {
    let figure = Figure::new(format!("{}{connections}", curve(cost, threads)), unit);
    let has_target = *cost == COSTS[0].0 && connections == MAX_NVIDIA_CONNECTIONS;
    if has_target { figure.versus_baseline(Bound::AtMost(0.4)) } else { figure }
}

/// A new process goes through the counts.
fn measure_counts(
    bench: &Bench,
    out: &mut Measurement,
    transport: &Transport,
    threads: usize,
    counts: &[usize],
) -> Result<()> {
    let cluster = bench::softverbs();
    let mut worker = start_worker(&cluster, Side::A, transport, &[])?;
    let time = |span| Order::Time { load: Load::Single, repeats: 1, threads, span };
    // What a process or a thread needs only once is made before the count starts.
    worker.ask::<f64>(&Order::Grow { total: threads, threads })?;
    worker.ask::<f64>(&time(bench.options.turn() / 10))?;
    let base: f64 = worker.ask(&Order::Resident)?;
    for &total in counts.iter().filter(|&&total| !transport.is_nvidia() || total <= MAX_NVIDIA_CONNECTIONS) {
        let setup: f64 = worker.ask(&Order::Grow { total, threads })?;
        let message: f64 = worker.ask(&time(bench.options.turn()))?;
        let memory = (worker.ask::<f64>(&Order::Resident)? - base) / (total - threads) as f64;
        for (cost, value) in COSTS.iter().zip([1e9 * message, 1e6 * setup, memory]) {
            out.record(figure(cost, threads, total), &transport.name, value);
        }
    }
    Ok(())
}
