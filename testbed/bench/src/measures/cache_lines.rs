//! The cache lines of its own connection that a message touches, which are what it costs among many connections.

use anyhow::Result;

use crate::bench::{self, Bench};
use crate::callgrind::{Counter, Event};
use crate::orders::Order;
use crate::results::{Figure, Measurement};

/// Enough that the simulated cache has lost a connection before its next turn. What all of them share stays there.
const CONNECTIONS: usize = 16;
const ROUNDS: usize = 128;

pub fn take(bench: &Bench, out: &mut Measurement) -> Result<()> {
    for transport in &bench.transports {
        let cluster = bench::softverbs();
        let mut counter = Counter::start(bench, &cluster, transport, Event::DataMisses, &[])?;
        counter.worker.ask::<f64>(&Order::Grow { total: CONNECTIONS, threads: 1 })?;
        let order = Order::CountVisits { rounds: ROUNDS };
        let lines = counter.count_order("cache-lines", &order, CONNECTIONS * ROUNDS)?;
        out.record(Figure::new("Cache lines, one message", ""), &transport.name, lines);
    }
    Ok(())
}
