//! Messages between two processes.

use std::time::Duration;

use anyhow::Result;
use keel_rig::Cluster;

use crate::bench::Bench;
use crate::contender::PERFTEST;
use crate::orders::{Order, SMALL, Traffic};
use crate::pair::WorkerPair;
use crate::perftest;
use crate::results::{Bound, Figure, Measurement};

const SMALL_STREAM: Traffic = Traffic::Stream { size: SMALL };

/// Timed turns of one kind of traffic.
struct Comparison<'a> {
    figure: Figure,
    traffic: Traffic,
    rounds: usize,
    turn: Duration,
    /// From the time for one message to the figure's unit.
    convert: &'a dyn Fn(f64) -> f64,
}

pub fn packets(bench: &Bench, out: &mut Measurement) -> Result<()> {
    const MESSAGES: usize = 1024;
    let figure = Figure::new("Packets per small message", "").target(None, Bound::AtMost(3.0));
    let sent =
        |pair: &mut WorkerPair| Ok::<f64, anyhow::Error>(pair.ask_both::<f64>(&Order::Packets)?.iter().sum());
    let cluster = bench.single_rail()?;
    let mut pairs = WorkerPair::of_each(bench, &cluster, SMALL);
    for turn in bench.options.turns(3, pairs.len()) {
        let (before, _, after) = pairs[turn]
            .attempt(out, |pair| Ok((sent(pair)?, pair.run_traffic(SMALL_STREAM, MESSAGES)?, sent(pair)?)))?;
        // Hundredths, since the two ends of the stream add a packet or two.
        let each = (100.0 * (after - before) / MESSAGES as f64).round() / 100.0;
        out.record(figure.clone(), &pairs[turn].transport.name, each);
    }
    Ok(())
}

pub fn rate(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figure = Figure::new("Small-message rate", "1/s").versus_baseline(Bound::AtLeast(1.2));
    let comparison = Comparison {
        figure,
        traffic: SMALL_STREAM,
        rounds: 21,
        turn: bench.options.turn(),
        convert: &f64::recip,
    };
    comparison.run_on_one_rail(bench, out)
}

pub fn latency(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figure = Figure::new("Small-message latency", "µs").versus_baseline(Bound::AtMost(1.0));
    let convert = &|round_trip| 1e6 * round_trip / 2.0;
    Comparison { figure, traffic: Traffic::PingPong, rounds: 11, turn: bench.options.turn(), convert }
        .run_on_one_rail(bench, out)
}

pub fn bandwidth<const KIB: usize>(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let name = if KIB < 1024 { format!("{KIB} KiB") } else { format!("{} MiB", KIB / 1024) };
    let figure = Figure::new(format!("Bandwidth, {name}"), "MB/s")
        .versus_baseline(Bound::AtLeast(1.0))
        .target(Some(PERFTEST), Bound::AtLeast(0.95));
    // In the guest, even the fewest messages of a large size outlast a turn.
    let (size, rounds) = (KIB * 1024, if KIB > 1024 { 9 } else { 21 });
    let (traffic, convert) = (Traffic::Stream { size }, &megabytes_a_second(size));
    Comparison { figure, traffic, rounds, turn: bench.options.turn(), convert }.run_on_one_rail(bench, out)
}

pub fn fused(bench: &Bench, out: &mut Measurement) -> Result<()> {
    // NCCL's usual step.
    const SIZE: usize = 512 << 10;
    const NINE_TENTHS_OF_BOTH_RAILS: f64 = 0.9 * (120.0 + 30.0) / 8.0;
    let figure = Figure::new("Fused rails of 120 and 30 Mbit/s", "MB/s")
        .versus_baseline(Bound::AtLeast(2.0))
        .target(None, Bound::AtLeast(NINE_TENTHS_OF_BOTH_RAILS));
    let cluster = bench.fused_rails()?;
    let mut pairs = WorkerPair::of_each(bench, &cluster, SIZE);
    pairs.retain(|pair| !pair.transport.predates_fusion());
    // A turn must outlast the filling and draining of the window.
    let (traffic, turn) = (Traffic::Stream { size: SIZE }, 8 * bench.options.turn());
    Comparison { figure, traffic, rounds: 5, turn, convert: &megabytes_a_second(SIZE) }
        .run(bench, out, &mut pairs, None)
}

fn megabytes_a_second(size: usize) -> impl Fn(f64) -> f64 {
    move |seconds| size as f64 / seconds / 1e6
}

impl Comparison<'_> {
    fn run_on_one_rail(&self, bench: &Bench, out: &mut Measurement) -> Result<()> {
        let cluster = bench.single_rail()?;
        let size = if let Traffic::Stream { size } = self.traffic { size } else { SMALL };
        let mut pairs = WorkerPair::of_each(bench, &cluster, size);
        self.run(bench, out, &mut pairs, bench.has_perftest.then_some(&cluster))
    }

    /// perftest takes turns too, if it is given a cluster.
    fn run(
        &self,
        bench: &Bench,
        out: &mut Measurement,
        pairs: &mut [WorkerPair],
        perftest: Option<&Cluster>,
    ) -> Result<()> {
        // All send the same number of messages, so the start and end of a stream weigh the same on each.
        let mut messages = 0;
        for pair in pairs.iter_mut() {
            messages = messages.max(pair.attempt(out, |pair| pair.calibrate(self.traffic, self.turn))?);
        }
        for turn in bench.options.turns(self.rounds, pairs.len() + usize::from(perftest.is_some())) {
            if let Some(pair) = pairs.get_mut(turn) {
                let seconds = pair.attempt(out, |pair| pair.run_traffic(self.traffic, messages))?;
                out.record(self.figure.clone(), &pair.transport.name, (self.convert)(seconds));
            } else if let Some(cluster) = perftest {
                let seconds = perftest::run_traffic(bench, cluster, self.traffic, messages)?;
                out.record(self.figure.clone(), PERFTEST, (self.convert)(seconds));
            }
        }
        Ok(())
    }
}
