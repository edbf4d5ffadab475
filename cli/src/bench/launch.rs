//! Which rank this is and where rank 0 is, by the launcher's environment.

use std::collections::HashSet;
use std::net::ToSocketAddrs;

use anyhow::{Context, Result, bail, ensure};
use keel::observe::origin::Origin;
use keel_driver::pattern::scramble;

use super::{Arguments, node_list, pmi};

const PORT_BY_HAND: u16 = 18617;
/// The range of a job's default port: below Linux's ephemeral ports, and below torchrun's 29400 and 29500.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..29_000;
const MAX_RANKS: usize = 1 << 16;

#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    pub rank: usize,
    pub size: usize,
    /// The job's name, which all its ranks share and no other job has.
    pub job: String,
    pub rendezvous: Rendezvous,
    pub is_by_hand: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Rendezvous {
    /// All ranks are on this host, and need no port.
    Local,
    /// Names or addresses, of which at least one is of rank 0's host. Rank 0 needs none.
    Tcp { hosts: Vec<String>, port: u16 },
}

/// What a launcher's variables say.
struct LauncherInfo {
    rank: usize,
    size: usize,
    job: String,
    is_one_host: bool,
    hosts: Vec<String>,
    /// Whether `hosts` is only where rank 0 usually runs.
    is_guess: bool,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Launch {
    pub fn find(args: &Arguments, variables: Variables) -> Result<Self> {
        let Some(info) = Environment(variables).launcher(args)?.filter(|info| info.size != 1) else {
            return Self::by_hand(args);
        };
        let LauncherInfo { rank, size, job, is_one_host, hosts, is_guess } = info;
        ensure!(rank < size && size <= MAX_RANKS, "the launcher's variables make this rank {rank} of {size}");
        ensure!(
            !args.listen,
            "--listen is for two ranks by hand, but a launcher's variables make this rank {rank} of {size}: unset \
             them at both ends"
        );
        let port = args.port.unwrap_or_else(|| derived_port(&job));
        ensure!(
            port != 0,
            "--port 0 is for --listen: under a launcher, the other ranks would not know the port"
        );
        let rendezvous = match &args.connect {
            Some(host) => Rendezvous::Tcp { hosts: vec![host.clone()], port },
            None if is_one_host => Rendezvous::Local,
            None if hosts.is_empty() => {
                bail!("the launcher does not say where rank 0 is: give every rank --connect HOST_OF_RANK_0")
            }
            None if rank == 0 && is_guess && !hosts.iter().any(|host| is_this_host(host)) => bail!(
                "the other ranks look for rank 0 at {}, but it is elsewhere: give every rank --connect {}",
                hosts[0],
                Origin::here().host
            ),
            None => Rendezvous::Tcp { hosts, port },
        };
        Ok(Self { rank, size, job, rendezvous, is_by_hand: false })
    }

    fn by_hand(args: &Arguments) -> Result<Self> {
        ensure!(
            args.listen || args.connect.is_some(),
            "this takes two ranks or more. Start it with mpirun, srun or torchrun; or run `keel bench --listen` on \
             one host and `keel bench --connect THAT_HOST` on another"
        );
        let (rank, port) = (usize::from(!args.listen), args.port.unwrap_or(PORT_BY_HAND));
        let rendezvous = Rendezvous::Tcp { hosts: Vec::from_iter(args.connect.clone()), port };
        Ok(Self { rank, size: 2, job: "by hand".into(), rendezvous, is_by_hand: true })
    }
}

struct Environment<'a>(Variables<'a>);

impl Environment<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|text| !text.is_empty())
    }

    fn number(&self, name: &str) -> Result<usize> {
        let text = self.text(name).with_context(|| format!("the launcher has not set {name}"))?;
        text.trim().parse().ok().with_context(|| format!("{name} is {text:?}, which is not a number"))
    }

    /// Detects the launcher. They nest, as in `srun torchrun`, so the one that is usually innermost comes first.
    fn launcher(&self, args: &Arguments) -> Result<Option<LauncherInfo>> {
        let has = |name| self.text(name).is_some();
        Ok(Some(if has("TORCHELASTIC_RUN_ID") {
            self.torch()?
        } else if has("OMPI_COMM_WORLD_SIZE") {
            self.open_mpi()?
        } else if has("PMI_SIZE") && (has("MPI_LOCALNRANKS") || !has("SLURM_STEP_NUM_TASKS")) {
            self.mpich(args)?
        } else if self.text("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1") {
            self.slurm()?
        } else if has("RANK") && has("WORLD_SIZE") {
            self.torch()?
        } else {
            return Ok(None);
        }))
    }

    fn info(
        &self,
        launcher: &str,
        [rank, size]: [&str; 2],
        local_size: &str,
        identity: &[&str],
    ) -> Result<LauncherInfo> {
        let identity: Vec<_> = identity.iter().filter_map(|name| self.text(name)).collect();
        let size = self.number(size)?;
        Ok(LauncherInfo {
            rank: self.number(rank)?,
            size,
            job: format!("{launcher} {}", identity.join(" ")),
            is_one_host: self.number(local_size).is_ok_and(|local| local == size),
            hosts: Vec::from_iter(self.text("MASTER_ADDR")),
            is_guess: false,
        })
    }

    /// Reads torchrun's variables. Its own store listens on `MASTER_PORT`, so that only names the job.
    fn torch(&self) -> Result<LauncherInfo> {
        let identity = ["TORCHELASTIC_RUN_ID", "MASTER_PORT"];
        self.info("torchrun", ["RANK", "WORLD_SIZE"], "LOCAL_WORLD_SIZE", &identity)
    }

    fn slurm(&self) -> Result<LauncherInfo> {
        let names = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];
        // This is a plain number only if there is one node: two give `8(x2)` or `8,4`.
        let info =
            self.info("srun", names, "SLURM_STEP_TASKS_PER_NODE", &["SLURM_JOB_ID", "SLURM_STEP_ID"])?;
        // Every other distribution puts rank 0 on the step's first node. With this one, no variable says where it is.
        let is_arbitrary = self.text("SLURM_DISTRIBUTION").is_some_and(|name| name.starts_with("arbitrary"))
            || ["SLURM_HOSTFILE", "SLURM_ARBITRARY_NODELIST"].iter().any(|name| self.text(name).is_some());
        let hosts =
            self.nodes("SLURM_STEP_NODELIST").take(if is_arbitrary { usize::MAX } else { 1 }).collect();
        Ok(LauncherInfo { hosts, ..info })
    }

    fn open_mpi(&self) -> Result<LauncherInfo> {
        let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
        let identity = ["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"];
        let info = self.info("mpirun", names, "OMPI_COMM_WORLD_LOCAL_SIZE", &identity)?;
        let mpirun = addresses_in_uri(&self.text("OMPI_MCA_orte_hnp_uri").unwrap_or_default());
        let guesses = [info.hosts.clone(), self.nodes("SLURM_JOB_NODELIST").take(1).collect(), mpirun];
        let hosts = guesses.into_iter().find(|hosts| !hosts.is_empty()).unwrap_or_default();
        Ok(LauncherInfo { hosts, is_guess: true, ..info })
    }

    fn mpich(&self, args: &Arguments) -> Result<LauncherInfo> {
        let info = self.info("mpiexec", ["PMI_RANK", "PMI_SIZE"], "MPI_LOCALNRANKS", &["PMI_JOBID"])?;
        let Ok(descriptor) = self.number("PMI_FD") else {
            return Ok(LauncherInfo { is_one_host: false, ..info });
        };
        let own_host = (info.rank == 0).then(|| Origin::here().host);
        let pmi::Shared { job, host } = pmi::inherited(descriptor)
            .and_then(|launcher| pmi::share_host(&launcher, own_host.as_deref(), args.timeout()))
            .context("cannot ask the launcher, through PMI_FD, where rank 0 is")?;
        Ok(LauncherInfo { job: format!("mpiexec {job}"), hosts: vec![host], ..info })
    }

    /// Each node of a Slurm list, once.
    fn nodes(&self, variable: &str) -> impl Iterator<Item = String> {
        let (all, mut seen) = (self.text(variable).and_then(|list| node_list::expand(&list)), HashSet::new());
        all.into_iter().flatten().filter(move |node| seen.insert(node.clone()))
    }
}

/// The addresses in Open MPI's `JOB.0;tcp://10.0.0.1,10.1.0.1:4321`.
fn addresses_in_uri(uri: &str) -> Vec<String> {
    let lists = uri.split(';').filter_map(|part| part.strip_prefix("tcp://")?.split(':').next());
    lists.flat_map(|list| list.split(',')).map(String::from).collect()
}

fn is_this_host(host: &str) -> bool {
    let can_bind = |address| std::net::UdpSocket::bind(address).is_ok();
    (host, 0).to_socket_addrs().is_ok_and(|mut addresses| addresses.any(can_bind))
}

/// A hash of the job's name. It never changes, so that ranks of different releases connect and report the mismatch.
pub fn digest(job: &str) -> u64 {
    job.bytes().fold(0, |digest, byte| scramble(digest ^ u64::from(byte)))
}

fn derived_port(job: &str) -> u16 {
    (DERIVED_PORTS.start + digest(job) % (DERIVED_PORTS.end - DERIVED_PORTS.start)) as u16
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Arguments,
    }

    fn find(flags: &str, variables: &str) -> Result<Launch> {
        let args = Command::parse_from(format!("bench {flags}").split_whitespace()).args;
        let lookup = |name: &str| {
            variables
                .split_whitespace()
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Launch::find(&args, &lookup)
    }

    fn address(flags: &str, variables: &str) -> (String, u16) {
        let Rendezvous::Tcp { hosts, port } = find(flags, variables).unwrap().rendezvous else {
            panic!("{variables}")
        };
        (hosts.join(" "), port)
    }

    const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_JOB_ID=7 \
                        SLURM_STEP_NODELIST=gpu[07-08] SLURM_JOB_NODELIST=gpu[05-08] PMI_SIZE=4 PMI_RANK=3";
    const TORCHRUN: &str =
        "TORCHELASTIC_RUN_ID=none RANK=9 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_ADDR=head";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1";

    #[test]
    fn the_innermost_launcher_gives_the_rank_and_the_first_host() {
        for (variables, rank, hosts) in [
            (SRUN.to_owned(), 3, "gpu07"),
            (format!("{SRUN} {TORCHRUN}"), 9, "head"),
            (format!("{SRUN} {MPIRUN}"), 1, "gpu05"),
            (
                format!("{MPIRUN} OMPI_MCA_orte_hnp_uri=5.0;tcp://10.0.0.1,10.1.0.1:99"),
                1,
                "10.0.0.1 10.1.0.1",
            ),
        ] {
            assert_eq!((find("", &variables).unwrap().rank, &*address("", &variables).0), (rank, hosts));
        }
        assert_eq!(address("--connect there --port 9", SRUN), ("there".into(), 9));
    }

    #[test]
    fn jobs_with_neighbouring_master_ports_keep_off_those_and_off_each_other() {
        let ports = [29500, 29501].map(|port| address("", &format!("{TORCHRUN} MASTER_PORT={port}")).1);
        assert!(
            ports[0] != ports[1] && ports.iter().all(|port| (20_000..29_000).contains(port)),
            "{ports:?}"
        );
    }

    #[test]
    fn an_environment_that_does_not_tell_enough_names_the_flag_or_the_variable() {
        let elsewhere = format!("OMPI_COMM_WORLD_RANK=0 {MPIRUN} MASTER_ADDR=192.0.2.1");
        for (variables, words) in [
            ("", "--listen"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "two ranks or more"),
            (MPIRUN, "--connect HOST_OF_RANK_0"),
            (elsewhere.as_str(), "look for rank 0 at 192.0.2.1"),
            ("RANK=x WORLD_SIZE=2", "RANK is \"x\""),
            ("RANK=2 WORLD_SIZE=2", "rank 2 of 2"),
        ] {
            let error = find("", variables).unwrap_err().to_string();
            assert!(error.contains(words), "{variables}: {error}");
        }
    }

    #[test]
    fn where_srun_places_the_ranks_by_a_list_any_node_may_have_rank_0() {
        for sign in
            ["SLURM_DISTRIBUTION=arbitrary", "SLURM_HOSTFILE=hosts", "SLURM_ARBITRARY_NODELIST=gpu08,gpu07"]
        {
            assert_eq!(address("", &format!("{SRUN} {sign}")).0, "gpu07 gpu08");
        }
        let repeats = format!("SLURM_DISTRIBUTION=arbitrary SLURM_STEP_NODELIST=n[2,1-2] {SRUN}");
        assert_eq!(address("", &repeats).0, "n2 n1");
        assert_eq!(address("", &format!("{SRUN} SLURM_DISTRIBUTION=cyclic:block")).0, "gpu07");
    }
}
