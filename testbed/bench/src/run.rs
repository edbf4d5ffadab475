//! `keel-bench run`: takes each measure, and merges it into the results.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::bench::Bench;
use crate::contender::{PERFTEST, Transport};
use crate::measures::{self, Measure};
use crate::options::Options;
use crate::results::{Measurement, Results};
use crate::{machine, tables};

pub fn run(options: &Options) -> Result<()> {
    let find = |name: &String| measures::find(name).with_context(|| format!("no measure is called {name}"));
    let chosen: Vec<&Measure> = options.measures.iter().map(find).collect::<Result<_>>()?;
    let (perftest, names): (Vec<_>, Vec<_>) = options.contenders.iter().partition(|name| *name == PERFTEST);
    let transports: Vec<_> =
        names.iter().map(|name| Transport::find(name, &options.cache)).collect::<Result<_>>()?;
    ensure!(!transports.is_empty(), "perftest needs a contender to run beside");
    fs::create_dir_all(options.folder())?;
    // A file that cannot be merged into should be refused before the work, not after.
    Results::read(&options.results)?;
    let bench = Bench { options, transports, has_perftest: !perftest.is_empty() };
    for measure in chosen {
        let start = std::time::Instant::now();
        let machine = machine::describe(measure.place, options)?;
        let mut measurement = Measurement { measure: measure.name.into(), machine, ..Measurement::default() };
        (measure.take)(&bench, &mut measurement).with_context(|| format!("measure {}", measure.name))?;
        let (verbs, seconds) = (&measurement.machine.verbs, start.elapsed().as_secs());
        println!("{} on {verbs}, {seconds} s\n\n{}", measure.name, tables::figures(&[&measurement]));
        let mut results = Results::read(&options.results)?;
        results.merge(measurement, measures::position);
        results.write(&options.results)?;
    }
    Ok(())
}
