//! One run, and where its processes start.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use softverbs_control::Topology;

use crate::contender::{PERFTEST, Transport};
use crate::measures::{self, Measure};
use crate::options::Options;
use crate::process::Worker;
use crate::results::{Measurement, Results};
use crate::{machine, tables};

pub struct Bench<'a> {
    pub options: &'a Options,
    pub transports: Vec<Transport>,
    pub has_perftest: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Sender,
    Receiver,
}

/// What a worker's verbs library and devices are.
#[derive(Clone)]
pub enum Fabric {
    Softverbs(Topology),
    /// For each side, one device or a list to fuse.
    Devices([String; 2]),
}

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
        results.merge(measurement);
        results.write(&options.results)?;
    }
    Ok(())
}

impl Fabric {
    /// A new fabric of one device.
    pub fn softverbs() -> Self {
        Self::Softverbs(Topology::infiniband(1).start().topology().clone())
    }

    pub fn devices(near: &Option<String>, far: &Option<String>, option: &str) -> Result<Self> {
        let near = near.as_ref().with_context(|| format!("it needs {option}"))?;
        Ok(Self::Devices([near.clone(), far.as_ref().unwrap_or(near).clone()]))
    }
}

impl Bench<'_> {
    /// A worker, under `wrapper` if that is not empty.
    pub fn worker(
        &self,
        transport: &Transport,
        fabric: &Fabric,
        side: Side,
        wrapper: &[String],
    ) -> Result<Worker> {
        let mut words = vec!["env".to_string()];
        words.extend(machine::nccl_variables());
        if transport.predates_fusion() {
            words.push("NCCL_IB_MERGE_NICS=0".into());
        }
        let side = match fabric {
            Fabric::Softverbs(topology) => {
                let variables = softverbs_control::Fabric::join(topology.clone()).environment();
                words.extend(variables.iter().map(|(name, value)| format!("{name}={}", value.display())));
                words.extend(["NCCL_SOCKET_IFNAME=lo".into(), "NCCL_IB_HCA=soft".into()]);
                // softverbs reaches no other host.
                Side::Sender
            }
            Fabric::Devices(devices) => {
                words.push(format!("NCCL_IB_HCA=={}", devices[side as usize]));
                side
            }
        };
        words.extend_from_slice(wrapper);
        let program = env::current_exe()?.display().to_string();
        words.extend([program, "worker".into(), transport.library.display().to_string()]);
        Worker::start(self.command(side, &words))
    }

    /// A command on the host of `side`.
    pub fn command(&self, side: Side, words: &[String]) -> Command {
        let mut command;
        if let (Side::Receiver, Some(host)) = (side, &self.options.peer) {
            let quoted: Vec<_> =
                words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
            command = Command::new(&self.options.remote_shell);
            command.arg(host).arg(quoted.join(" "));
        } else {
            command = Command::new(&words[0]);
            command.args(&words[1..]);
        }
        command
    }
}
