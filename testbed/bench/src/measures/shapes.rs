//! Own instructions and own time at the shapes that real jobs have.

use anyhow::Result;
use keel_rig::{Memory, Side};

use crate::bench::{self, Bench, start_worker};
use crate::callgrind::{Counter, Event};
use crate::orders::{Load, Order, Shape};
use crate::results::{Bound, Figure, Measurement};

const REPEATS: usize = 512;
const KIB: usize = 1024;
const BULK: Shape = Shape { size: 128 * KIB, ..Shape::SMALL };

/// A connection's settings, and the rows that are measured on it.
struct Setup {
    settings: &'static [&'static str],
    fused_nics: usize,
    rows: &'static [Row],
}

struct Row {
    name: &'static str,
    shape: Shape,
    load: Load,
    /// The most instructions, as a share of the baseline's.
    bound: f64,
}

const fn messages(name: &'static str, shape: Shape, bound: f64) -> Row {
    Row { name, shape, load: Load::Window, bound }
}

const fn spin(name: &'static str, load: Load) -> Row {
    Row { name, shape: BULK, load, bound: 1.0 }
}

const SETUPS: [Setup; 5] = [
    Setup {
        settings: &[],
        fused_nics: 1,
        rows: &[
            messages("128 KiB, adaptive routing", BULK, 0.45),
            messages("128 KiB to a GPU, flushed", Shape { memory: Memory::Gpu, ..BULK }, 0.6),
            messages("a group of 8 x 16 KiB", Shape { size: 16 * KIB, group: 8, ..BULK }, 0.6),
            spin("declined isend", Load::DeclinedSend),
        ],
    },
    Setup {
        settings: &["NCCL_IB_ADAPTIVE_ROUTING=0"],
        fused_nics: 1,
        rows: &[messages("128 KiB, in order", BULK, 0.45)],
    },
    Setup {
        settings: &["NCCL_IB_QPS_PER_CONNECTION=16"],
        fused_nics: 1,
        rows: &[
            messages("128 KiB, 16 QPs in turn", BULK, 0.6),
            spin("empty test, 16 QPs", Load::EmptyTest),
            spin("declined isend, 16 QPs", Load::DeclinedSend),
        ],
    },
    Setup {
        settings: &["NCCL_IB_QPS_PER_CONNECTION=4", "NCCL_IB_SPLIT_DATA_ON_QPS=1"],
        fused_nics: 1,
        rows: &[messages("128 KiB, split on 4 QPs", BULK, 0.6)],
    },
    Setup { settings: &[], fused_nics: 2, rows: &[messages("128 KiB, 2 fused NICs", BULK, 0.6)] },
];

pub fn instructions(bench: &Bench, out: &mut Measurement) -> Result<()> {
    for setup in &SETUPS {
        for transport in bench.transports.iter().filter(|transport| !transport.predates_fusion()) {
            let cluster = bench::softverbs_of(setup.fused_nics);
            let mut counter =
                Counter::start(bench, &cluster, transport, Event::Instructions, setup.settings)?;
            for row in setup.rows {
                counter.worker.ask::<()>(&Order::Reshape(row.shape))?;
                let count =
                    counter.count(&row.name.replace(", ", "-").replace(' ', "-"), row.load, REPEATS)?;
                let figure = Figure::new(format!("Own instructions, {}", row.name), "");
                out.record(figure.versus_baseline(Bound::AtMost(row.bound)), &transport.name, count);
            }
        }
    }
    Ok(())
}

pub fn own_time(bench: &Bench, out: &mut Measurement) -> Result<()> {
    for setup in &SETUPS {
        let mut workers = Vec::new();
        for transport in bench.transports.iter().filter(|transport| !transport.predates_fusion()) {
            let cluster = bench::softverbs_of(setup.fused_nics);
            let mut worker =
                start_worker(&cluster, Side::A, transport, &[&["env"], setup.settings].concat())?;
            worker.ask::<f64>(&Order::Grow { total: 1, threads: 1 })?;
            workers.push((&transport.name, worker, cluster));
        }
        for row in setup.rows.iter().filter(|row| matches!(row.load, Load::Window)) {
            let figure =
                Figure::new(format!("Own time, {}", row.name), "ns").versus_baseline(Bound::AtMost(0.6));
            let order =
                Order::Time { load: row.load, repeats: REPEATS, threads: 1, span: bench.options.turn() };
            for turn in bench.options.turns(11, workers.len()) {
                let (name, worker, _) = &mut workers[turn];
                worker.ask::<()>(&Order::Reshape(row.shape))?;
                out.record(figure.clone(), name, 1e9 * worker.ask::<f64>(&order)?);
            }
        }
    }
    Ok(())
}
