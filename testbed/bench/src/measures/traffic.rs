//! Messages between two processes.

use std::time::Duration;

use anyhow::Result;

use crate::bench::{Bench, Fabric};
use crate::contender::PERFTEST;
use crate::perftest;
use crate::protocol::{Order, SMALL, Traffic};
use crate::results::{Bound, Figure, Measurement};
use crate::team::Team;

const SMALL_STREAM: Traffic = Traffic::Stream { size: SMALL };

/// Timed turns of one kind of traffic.
struct Race<'a> {
    figure: Figure,
    traffic: Traffic,
    rounds: usize,
    turn: Duration,
    /// From the time for one message to the figure's unit.
    convert: &'a dyn Fn(f64) -> f64,
}

pub fn single_rail(bench: &Bench) -> Result<Fabric> {
    Fabric::devices(&bench.options.device, &bench.options.peer_device, "--device")
}

pub fn packets(bench: &Bench, out: &mut Measurement) -> Result<()> {
    const MESSAGES: usize = 1024;
    let figure = Figure::new("Packets per small message", "").target(None, Bound::AtMost(3.0));
    let sent =
        |team: &mut Team| Ok::<f64, anyhow::Error>(team.ask_both::<f64>(&Order::Packets)?.iter().sum());
    let mut teams = Team::of_each(bench, &single_rail(bench)?, SMALL);
    for turn in bench.options.turns(3, teams.len()) {
        let (before, _, after) = teams[turn]
            .attempt(out, |team| Ok((sent(team)?, team.play(SMALL_STREAM, MESSAGES)?, sent(team)?)))?;
        // Hundredths, since the two ends of the stream add a packet or two.
        let each = (100.0 * (after - before) / MESSAGES as f64).round() / 100.0;
        out.record(figure.clone(), &teams[turn].transport.name, each);
    }
    Ok(())
}

pub fn rate(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figure = Figure::new("Small-message rate", "1/s").versus_baseline(Bound::AtLeast(1.2));
    let race =
        Race { figure, traffic: SMALL_STREAM, rounds: 21, turn: bench.options.turn(), convert: &f64::recip };
    race.run_on_one_rail(bench, out)
}

pub fn latency(bench: &Bench, out: &mut Measurement) -> Result<()> {
    let figure = Figure::new("Small-message latency", "µs").versus_baseline(Bound::AtMost(1.0));
    let convert = &|round_trip| 1e6 * round_trip / 2.0;
    Race { figure, traffic: Traffic::PingPong, rounds: 11, turn: bench.options.turn(), convert }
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
    Race { figure, traffic, rounds, turn: bench.options.turn(), convert }.run_on_one_rail(bench, out)
}

pub fn fused(bench: &Bench, out: &mut Measurement) -> Result<()> {
    // NCCL's usual step.
    const SIZE: usize = 512 << 10;
    const NINE_TENTHS_OF_BOTH_RAILS: f64 = 0.9 * (120.0 + 30.0) / 8.0;
    let figure = Figure::new("Fused rails of 120 and 30 Mbit/s", "MB/s")
        .versus_baseline(Bound::AtLeast(2.0))
        .target(None, Bound::AtLeast(NINE_TENTHS_OF_BOTH_RAILS));
    let fabric = Fabric::devices(&bench.options.rails, &bench.options.peer_rails, "--rails")?;
    let mut teams = Team::of_each(bench, &fabric, SIZE);
    teams.retain(|team| !team.transport.predates_fusion());
    // A turn must outlast the filling and draining of the window.
    let (traffic, turn) = (Traffic::Stream { size: SIZE }, 8 * bench.options.turn());
    Race { figure, traffic, rounds: 5, turn, convert: &megabytes_a_second(SIZE) }
        .run(bench, out, &mut teams, None)
}

fn megabytes_a_second(size: usize) -> impl Fn(f64) -> f64 {
    move |seconds| size as f64 / seconds / 1e6
}

impl Race<'_> {
    fn run_on_one_rail(&self, bench: &Bench, out: &mut Measurement) -> Result<()> {
        let fabric = single_rail(bench)?;
        let size = if let Traffic::Stream { size } = self.traffic { size } else { SMALL };
        self.run(bench, out, &mut Team::of_each(bench, &fabric, size), Some(&fabric))
    }

    /// perftest takes its turns on `limit`.
    fn run(
        &self,
        bench: &Bench,
        out: &mut Measurement,
        teams: &mut [Team],
        limit: Option<&Fabric>,
    ) -> Result<()> {
        let limit = match limit {
            Some(Fabric::Devices(devices)) if bench.has_perftest => Some(devices),
            _ => None,
        };
        // All send the same number of messages, so the start and end of a stream weigh the same on each.
        let mut messages = 0;
        for team in teams.iter_mut() {
            messages = messages.max(team.attempt(out, |team| team.calibrate(self.traffic, self.turn))?);
        }
        for turn in bench.options.turns(self.rounds, teams.len() + usize::from(limit.is_some())) {
            let (name, seconds) = match (teams.get_mut(turn), limit) {
                (Some(team), _) => {
                    (&*team.transport.name, team.attempt(out, |team| team.play(self.traffic, messages))?)
                }
                (None, Some(devices)) => (PERFTEST, perftest::play(bench, devices, self.traffic, messages)?),
                (None, None) => unreachable!("perftest has no turn"),
            };
            out.record(self.figure.clone(), name, (self.convert)(seconds));
        }
        Ok(())
    }
}
