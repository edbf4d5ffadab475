//! Own instructions of small messages: those of the transport's library, and of whatever it calls but verbs.

use anyhow::Result;

use crate::bench::{self, Bench};
use crate::callgrind::{Counter, Event};
use crate::orders::Load;
use crate::results::{Bound, Figure, Measurement};

const REPEATS: usize = 4096;

pub fn take(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let loads = [
        (
            "lone",
            Load::Single,
            Figure::new("Own instructions, one message", "").versus_baseline(Bound::AtMost(0.45)),
        ),
        ("window", Load::Window, Figure::new("Own instructions, 8 receives posted", "")),
        (
            "empty-test",
            Load::EmptyTest,
            Figure::new("Own instructions, empty test", "").versus_baseline(Bound::AtMost(1.0)),
        ),
    ];
    for transport in &bench.transports {
        let cluster = bench::softverbs();
        let mut counter = Counter::start(bench, &cluster, transport, Event::Instructions, &[])?;
        for (name, load, figure) in &loads {
            out.record(figure.clone(), &transport.name, counter.count(name, *load, REPEATS)?);
        }
    }
    Ok(())
}
