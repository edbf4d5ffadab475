//! One run: its options, and what the measures share.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use softverbs_control::Topology;

use crate::contender::{PERFTEST, Transport, USUAL};
use crate::measures::{self, Measure};
use crate::process::Worker;
use crate::results::{Measurement, Results};
use crate::tables;

#[derive(clap::Args)]
pub struct Options {
    /// See `list`
    #[arg(required = true, value_name = "MEASURE")]
    measures: Vec<String>,
    /// Any of the default ones, or the path of another plugin with a v12 table
    #[arg(short, long, value_delimiter = ',', default_values = USUAL)]
    contenders: Vec<String>,
    /// The results file; its other measures are kept
    #[arg(long, value_name = "FILE")]
    results: PathBuf,
    /// The folder that holds nccl-RELEASE/libnccl.so.2
    #[arg(long, value_name = "FOLDER")]
    cache: PathBuf,
}

pub struct Bench<'a> {
    pub options: &'a Options,
    pub transports: Vec<Transport>,
}

pub fn run(options: &Options) -> Result<()> {
    let find = |name: &String| {
        measures::ALL
            .iter()
            .find(|measure| measure.name == name)
            .with_context(|| format!("no measure is called {name}"))
    };
    let chosen: Vec<&Measure> = options.measures.iter().map(find).collect::<Result<_>>()?;
    let names = options.contenders.iter().filter(|name| *name != PERFTEST);
    let transports: Vec<_> =
        names.map(|name| Transport::find(name, &options.cache)).collect::<Result<_>>()?;
    ensure!(!transports.is_empty(), "perftest needs a contender to run beside");
    fs::create_dir_all(options.folder())?;
    let mut results = Results::read(&options.results)?;
    let bench = Bench { options, transports };
    for measure in chosen {
        let mut measurement = Measurement { measure: measure.name.into(), ..Measurement::default() };
        (measure.take)(&bench, &mut measurement).with_context(|| format!("measure {}", measure.name))?;
        println!("\n{}\n{}", measure.name, tables::figures(&[&measurement]));
        results.merge(measurement);
        results.write(&options.results)?;
    }
    Ok(())
}

impl Options {
    pub fn folder(&self) -> &Path {
        self.results.parent().unwrap_or(Path::new("."))
    }
}

impl Bench<'_> {
    /// A worker on softverbs, under `wrapper` if that is not empty.
    pub fn local(&self, transport: &Transport, wrapper: &[String]) -> Result<Worker> {
        let fabric = Topology::infiniband(1).start();
        let mut command = Command::new("env");
        command.args(wrapper).arg(env::current_exe()?).arg("worker").arg(&transport.library).arg("soft0");
        command.envs(fabric.environment()).env("NCCL_SOCKET_IFNAME", "lo");
        if transport.predates_fusion() {
            command.env("NCCL_IB_MERGE_NICS", "0");
        }
        Worker::start(command)
    }
}
