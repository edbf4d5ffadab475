//! `keel drain` and `keel undrain`

pub mod processes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use keel::Standby;
use keel::config::Config;
use keel::device::{Devices, Nic};
use keel::observe::drains::{self, DEFAULT_PARENT, Drain, ROOT, port_name};
use keel::observe::origin::Origin;
use keel::observe::query::NicAction;
use nix::unistd::geteuid;
use serde_json::{Value, json};

use self::processes::Processes;
use crate::live::Selection;
use crate::logger::Warnings;
use crate::nccl::NcclArgs;
use crate::output::{Report, pretty, printable, table};
use crate::units::{self, plural};

pub const EXAMPLES: &str = "\
Root's drain binds every job of the host, and a user's only that user's.
Running jobs that set NCCL_KEEL_QUERY_DIR are told only if --dir names it.
The status is 1 if it was refused or not recorded, or if a connection has stayed or a process was not reached.

Examples:
  sudo keel drain mlx5_3
  keel drain                 # what is drained, and by whom
  sudo keel undrain mlx5_3";

/// Connections that have not begun to return by then have another reason to be away.
const RETURN_QUIET_TIME: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub struct Arguments {
    /// The NIC, as `keel devices` names it [default: list the drained NICs]
    nic: Option<String>,
    /// Drain it although it has no standby. Connections with no other path stay on it
    #[arg(long, short, requires = "nic")]
    force: bool,
    /// How long to wait for the connections to move
    #[arg(long, value_name = "SECONDS", value_parser = units::seconds, default_value = "60")]
    timeout: Duration,
    /// The directory that the jobs have as NCCL_KEEL_QUERY_DIR; may be repeated [default: that variable, or /tmp]
    #[arg(long = "dir", value_name = "DIR")]
    dirs: Vec<PathBuf>,
    #[command(flatten)]
    nccl: NcclArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The ports whose drains bind this user's jobs.
pub struct DrainedPorts(BTreeSet<String>);

impl DrainedPorts {
    pub fn of(config: &Config) -> Self {
        Self::among(&Drain::all_binding(&config.query_dir))
    }

    fn among<'a>(drains: impl IntoIterator<Item = &'a Drain>) -> Self {
        let binding = drains.into_iter().filter(|drain| drain.binds(geteuid().as_raw()));
        Self(binding.map(|drain| drain.nic.clone()).collect())
    }

    pub fn contains(&self, nic: &Nic) -> bool {
        self.0.contains(port_name(&nic.name))
    }

    /// The NIC's standbys that are not drained, best first.
    pub fn standbys(&self, devices: &Devices, nic: &Nic) -> impl Iterator<Item = Standby> {
        keel::standbys(devices, nic).into_iter().filter(|standby| !self.contains(&standby.nic))
    }
}

pub fn drain(args: &Arguments) -> Report {
    run(args, Host::drain)
}

pub fn undrain(args: &Arguments) -> Report {
    run(args, Host::undrain)
}

fn run<'a>(args: &'a Arguments, action: fn(&Host<'a>, &str) -> Result<Report>) -> Report {
    let report = Host::new(args).and_then(|host| match &args.nic {
        Some(nic) => action(&host, port_name(nic)),
        None => Ok(host.list()),
    });
    Report::of(report, args.json)
}

/// The host as it was when the command began.
struct Host<'a> {
    args: &'a Arguments,
    name: String,
    user: u32,
    selection: Selection,
    drains: Vec<(PathBuf, Drain)>,
    /// Root's in the default place, if the command does not name that.
    inherited: Vec<Drain>,
    before: Processes,
}

impl<'a> Host<'a> {
    fn new(args: &'a Arguments) -> Result<Self> {
        let (selection, mut drains) =
            (Selection { dirs: args.dirs.clone(), ..Selection::default() }, Vec::new());
        for dir in selection.parents() {
            let found = Drain::all_in(&dir)
                .with_context(|| format!("cannot look in {}", drains::dir(&dir).display()))?;
            drains.extend(found.into_iter().map(|drain| (dir.clone(), drain)));
        }
        let is_default = |dir: &PathBuf| drains::dir(dir) == drains::dir(Path::new(DEFAULT_PARENT));
        let inherited =
            if selection.parents().iter().any(is_default) { Vec::new() } else { Drain::of_host() };
        let before = Processes::look(&selection)?;
        Ok(Self {
            args,
            name: Origin::here().host,
            user: geteuid().as_raw(),
            selection,
            drains,
            inherited,
            before,
        })
    }

    fn all_drains(&self) -> impl Iterator<Item = &Drain> {
        self.drains.iter().map(|(_, drain)| drain).chain(&self.inherited)
    }

    fn list(&self) -> Report {
        let connections =
            |drain: &Drain| self.before.sum(&drain.nic, |it| if it.is_drained { it.connections } else { 0 });
        let drains = self.all_drains();
        let now = keel::observe::clock::now_ns();
        Report::success(if self.args.json {
            let row = |it: &Drain| json!({ "nic": it.nic, "uid": it.uid, "since_ns": it.since_ns, "connections": connections(it) });
            pretty(json!({ "version": 1, "host": self.name, "drains": drains.map(row).collect::<Vec<_>>() }))
        } else if self.all_drains().next().is_none() {
            printable(format!("{}: no NIC is drained", self.name)) + "\n"
        } else {
            let row = |drain: &Drain| {
                let age = Duration::from_nanos(now.saturating_sub(drain.since_ns));
                [
                    self.name.clone(),
                    drain.nic.clone(),
                    whose_jobs(drain.uid),
                    units::duration(age),
                    connections(drain).to_string(),
                ]
            };
            table(["HOST", "NIC", "DRAINED FOR", "AGE", "CONNECTIONS STILL ON IT"], drains.map(row))
        })
    }

    fn drain(&self, nic: &str) -> Result<Report> {
        let devices = self.discover();
        self.require_known(nic, &devices)?;
        let mut obstacles = self.before.obstacles(nic, |it| !it.is_drained);
        if devices.is_ok_and(|devices| self.lacks_standby(&devices, nic)) {
            obstacles
                .push(format!("a later job would have no standby for {nic}; `keel devices` lists the NICs"));
        }
        ensure!(
            obstacles.is_empty() || self.args.force,
            "{}: {nic} was not drained. With --force it is, and connections with no other path stay on it\n{}",
            self.name,
            obstacles.join("\n")
        );
        let record = |dir: &PathBuf| {
            let (cause, dir) = (Drain::add(dir, nic).err()?, drains::dir(dir).display());
            Some(format!("cannot record the drain in {dir}, so later jobs will use {nic}: {cause}"))
        };
        let unrecorded: Vec<_> = self.selection.parents().iter().filter_map(record).collect();
        let mut tell = Some(NicAction::Drain);
        // Only once, so that an undrain in the meantime stands.
        let ask = || Processes::tell(&self.selection, nic, tell.take().unwrap_or_default());
        let after = Processes::poll(ask, self.args.timeout, |now| {
            now.have_settled(nic) || now.with(nic).any(|(_, it)| !it.is_drained)
        })?;
        let [before, staying] =
            [&self.before, &after].map(|processes| processes.sum(nic, |it| it.connections));
        let moved = before.saturating_sub(staying);
        let missed = after
            .remarks(nic, |it| (!it.is_drained).then(|| "it has missed the drain; run this again".into()));
        let problems = [unrecorded, after.still_on(nic), after.unreached(), missed].concat();
        let news = format!(
            "{nic} is drained for {}: {} moved off it, and {staying} stayed",
            whose_jobs(self.user),
            plural(moved, "connection")
        );
        Ok(self.conclude(
            json!({ "nic": nic, "drained": true, "moved": moved, "stayed": staying }),
            &after,
            &news,
            &problems,
        ))
    }

    fn undrain(&self, nic: &str) -> Result<Report> {
        let drains: Vec<_> = self.drains.iter().filter(|(_, drain)| drain.nic == nic).collect();
        let was_drained = self.all_drains().any(|drain| drain.nic == nic)
            || self.before.with(nic).any(|(_, it)| it.is_drained);
        if !was_drained {
            self.require_known(nic, &self.discover())?;
        }
        let mut problems = Vec::new();
        if self.inherited.iter().any(|drain| drain.nic == nic) {
            problems.push(format!(
                "{nic} stays drained for later jobs: root ends the drain in the default place by adding --dir {DEFAULT_PARENT}"
            ));
        }
        for (dir, drain) in drains {
            if [ROOT, drain.uid].contains(&self.user) {
                drain.remove(dir).with_context(|| {
                    format!("cannot remove the drain from {}", drains::dir(dir).display())
                })?;
            } else {
                problems.push(format!(
                    "{nic} stays drained for {}: only the user who drained it and root may end that",
                    whose_jobs(drain.uid)
                ));
            }
        }
        let mut tell = Some(NicAction::Undrain);
        let ask = || Processes::tell(&self.selection, nic, tell.take().unwrap_or_default());
        let away = |processes: &Processes| {
            processes.sum(nic, |it| if it.is_up && !it.is_drained { it.away } else { 0 })
        };
        let mut last_change = (usize::MAX, Instant::now());
        let after = Processes::poll(ask, self.args.timeout, |now| {
            if away(now) != last_change.0 {
                last_change = (away(now), Instant::now());
            }
            !was_drained || away(now) == 0 || last_change.1.elapsed() >= RETURN_QUIET_TIME
        })?;
        let is_drained = !problems.is_empty() || after.with(nic).any(|(_, it)| it.is_drained);
        problems
            .extend(after.remarks(nic, |it| it.is_drained.then(|| format!("it still has {nic} drained"))));
        problems.extend(after.unreached());
        let [before, away] = [&self.before, &after].map(|processes| processes.sum(nic, |it| it.away));
        let moved = before.saturating_sub(away);
        let mut news = match (was_drained, is_drained) {
            (false, _) => format!("{nic} was not drained"),
            (_, true) => format!("{nic} is still drained"),
            _ => format!("{nic} is back in use: {} returned", plural(moved, "connection")),
        };
        if after.with(nic).any(|(_, it)| !it.is_up) {
            news += ". Its port is down";
        } else if away > 0 && was_drained && !is_drained {
            news += &format!(". For {away} its path does not work, or not yet; `keel status` shows them");
        }
        Ok(self.conclude(
            json!({ "nic": nic, "drained": is_drained, "moved": moved, "away": away }),
            &after,
            &news,
            &problems,
        ))
    }

    fn conclude(&self, mut json: Value, after: &Processes, news: &str, problems: &[String]) -> Report {
        json["processes"] = json!(after.count());
        let mut lines = vec![news.to_owned()];
        if after.count() == 0 && after.unreached().is_empty() {
            lines.push(format!("no running job was told: {}", self.selection.nothing_found()));
        }
        let line = |line: &String| printable(format!("{}: {line}", self.name)) + "\n";
        (json["version"], json["host"], json["problems"]) = (json!(1), json!(self.name), json!(problems));
        let text = if self.args.json { pretty(json) } else { lines.iter().map(line).collect() };
        Report {
            text,
            failure: (!problems.is_empty()).then(|| format!("{}: {}", self.name, problems.join("\n"))),
        }
    }

    /// The NICs that a job would have with the tool's variables.
    fn discover(&self) -> Result<Devices> {
        let config = Arc::new(self.args.nccl.environment()?.config()?);
        Ok(Warnings::ignore_in(|| Devices::discover(&config))?)
    }

    fn require_known(&self, nic: &str, devices: &Result<Devices>) -> Result<()> {
        let own = devices.iter().flat_map(|devices| devices.nics()).map(|nic| port_name(&nic.name));
        let known: BTreeSet<_> = own.chain(self.before.nics().map(|it| &*it.name)).collect();
        match devices {
            _ if known.contains(nic) => Ok(()),
            Err(cause) if known.is_empty() => bail!("{} has no NIC {nic:?}: {cause}", self.name),
            _ => bail!(
                "{} has no NIC {nic:?} that Keel may use; it has {}",
                self.name,
                Vec::from_iter(known).join(", ")
            ),
        }
    }

    /// Whether a drain of the NIC would leave a later job with nowhere to go, which is not so already.
    fn lacks_standby(&self, devices: &Devices, name: &str) -> bool {
        let drained = DrainedPorts::among(self.all_drains());
        let is_named = |nic: &Nic| port_name(&nic.name) == name;
        let Some(nic) = devices.nics().iter().find(|nic| is_named(nic) && !drained.contains(nic)) else {
            return false;
        };
        !devices.nics().iter().any(|other| {
            !is_named(other)
                && other.link_layer == nic.link_layer
                && other.address().is_ok()
                && !drained.contains(other)
        })
    }
}

fn whose_jobs(uid: u32) -> String {
    if uid == ROOT { "all jobs".into() } else { format!("the jobs of user {uid}") }
}
