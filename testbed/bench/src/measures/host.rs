//! What single calls cost the processor.

use anyhow::{Context, Result};
use keel_rig::Side;

use crate::bench::{self, Bench, start_worker};
use crate::orders::{Load, Order};
use crate::results::{Bound, Figure, Measurement};

pub fn own_time(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let time = |load| Order::Time { load, repeats: 1024, threads: 1, span: bench.options.turn() };
    let figure = |name, most| Figure::new(name, "ns").versus_baseline(Bound::AtMost(most));
    let orders = [
        (figure("Own time, one message", 0.6), time(Load::Single)),
        (figure("Own time, empty test", 1.0), time(Load::EmptyTest)),
    ];
    in_turns(bench, out, &orders)
}

pub fn registration(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figure = Figure::new("Cached registration among 10,000", "ns").versus_baseline(Bound::AtMost(0.1));
    in_turns(bench, out, &[(figure, Order::HitCache { regions: 10_000, span: bench.options.turn() / 2 })])
}

/// Each order answers a time.
fn in_turns(bench: &Bench, out: &mut Measurement, orders: &[(Figure, Order)]) -> Result<()> {
    let mut workers = Vec::new();
    for transport in &bench.transports {
        let cluster = bench::softverbs();
        let mut worker = start_worker(&cluster, Side::A, transport, &[])?;
        worker.ask::<f64>(&Order::Grow { total: 1, threads: 1 })?;
        workers.push((&transport.name, worker, cluster));
    }
    for (figure, order) in orders {
        for turn in bench.options.turns(11, workers.len()) {
            let (name, worker, _) = &mut workers[turn];
            out.record(figure.clone(), name, 1e9 * worker.ask::<f64>(order).context(name.clone())?);
        }
    }
    Ok(())
}
