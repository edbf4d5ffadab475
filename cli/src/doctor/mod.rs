//! `keel doctor`

mod addresses;
mod devices;
mod expectations;
mod features;
mod finding;
mod gpu;
mod loopback;
mod memlock;
mod plugin;
mod report;
mod settings;
mod sockets;
mod standbys;
pub mod sysfs;

use std::time::Duration;

use anyhow::Result;
use keel::config::Config;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use self::devices::DeviceReport;
use self::expectations::Expectations;
use self::finding::{Check, Finding, Level};
use self::report::{Diagnosis, Style};
use crate::child::{self, ChildRunner};
use crate::nccl::{self, Environment, Flavor, Nccl, Release};
use crate::output::Report;
use crate::units;

const EXAMPLES: &str = "\
Run it where the job runs: as its user, in its container, with its variables.
The status is 1 if a job would fail or fall back, and 0 if there are only warnings, unless --strict.

Examples:
  keel run -- keel doctor
  keel doctor --nccl 2.27.5
  keel doctor --nccl venv/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2
  keel doctor --rccl
  keel doctor --strict --quiet --ports 8 --speed 400
  srun --ntasks-per-node 1 keel doctor --json --quiet | jq -r 'select(.passed | not) | .host'";

/// Check whether a job would work on this host, and say what to fix
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    nccl: nccl::NcclArgs,
    /// Give up on a library or a NIC that has not answered for this long [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = units::seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    expectations: Expectations,
    #[command(flatten)]
    style: Style,
    #[arg(long, hide = true)]
    child: bool,
}

/// What `keel doctor --child` is asked to do.
#[derive(Serialize, Deserialize)]
enum Task {
    Survey(Flavor),
    Loopback {
        plugin: Option<String>,
        nic: String,
    },
    #[serde(untagged)]
    Library(nccl::Task),
}

impl Task {
    fn run(self) -> Result<Value> {
        match self {
            Self::Survey(flavor) => Ok(to_value(devices::survey(flavor)?)?),
            Self::Loopback { plugin, nic } => Ok(to_value(loopback::transfer(plugin.as_deref(), &nic))?),
            Self::Library(task) => task.run(),
        }
    }
}

pub fn report(args: Arguments) -> Report {
    match args.child {
        true => Report::of(child::serve(Task::run).map(Report::success), args.style.json),
        false => args.style.report(diagnose(&args)),
    }
}

fn diagnose(args: &Arguments) -> Result<Diagnosis> {
    let limit = args.timeout.unwrap_or(nccl::CHILD_TIMEOUT);
    let nccl = args.nccl.resolve(limit)?;
    let environment = Environment::of(&nccl);
    let mut findings = vec![release(&nccl)];
    let (config, changes) = settings::check(&environment, &mut findings)?;
    findings.extend(dropped_errors(&nccl, &config));
    let runner = ChildRunner::new(limit).with(changes);

    let plugin = plugin::check(&nccl, &environment, &runner, &mut findings);
    sockets::check(&config, &environment, &nccl, &mut findings);
    match runner.run(Task::Survey(nccl.flavor)) {
        Ok(DeviceReport { findings: found, nics, hardware }) => {
            findings.extend(found);
            findings.extend(args.expectations.check(&nics));
            findings.extend(features::check(&nccl, &environment, &hardware));
            loopback::check(&nics, plugin.as_deref(), &environment, &runner, &mut findings);
        }
        Err(cause) => findings.push(Check::Verbs.fail(
            format!("listing the devices failed: {cause}"),
            "try `ibv_devinfo` and look in dmesg; if that fails too, reinstall rdma-core or reload the NIC's driver",
        )),
    }
    findings.sort_by_key(|finding| finding.check);
    Ok(Diagnosis { nccl, environment, plugin, findings })
}

fn dropped_errors(nccl: &Nccl, config: &Config) -> Option<Finding> {
    let drops = nccl.flavor == Flavor::Nccl && Release::DROPPING_ERRORS.contains(&nccl.rules());
    (drops && !config.exit_on_error).then(|| {
        Check::Nccl.warn(
            format!("{nccl} drops every error of a transport, so a dead rank or a lost network hangs the job"),
            "set NCCL_KEEL_EXIT_ON_ERROR=1, which ends the process with Keel's message; or use NCCL 2.28 or later",
        )
    })
}

fn release(nccl: &Nccl) -> Finding {
    let flavor = nccl.flavor;
    match (nccl.release, &nccl.file) {
        (None, _) => Check::Nccl.advise(
            Level::Note,
            format!("no {flavor} is on the library path, so the newest release's rules apply"),
            format!("name the job's with --{} RELEASE or FILE", flavor.stem()),
        ),
        (Some(release), _) if release < Release::TABLE_V6 => Check::Nccl.fail(
            format!("{nccl} is too old to know any of Keel's tables"),
            format!("use {flavor} 2.13.4 or later"),
        ),
        (_, Some(file)) => Check::Nccl.ok(format!("{nccl}, in {file}")),
        (_, None) => Check::Nccl.ok(format!("{nccl}, as given")),
    }
}
