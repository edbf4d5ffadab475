//! Which process this is, in the terms that an operator knows it by.

use serde::{Deserialize, Serialize};

/// The rank variables of torchrun, Open MPI, MPICH, PMIx and Slurm. The innermost launcher comes first.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
/// The job variables of Keel itself, the schedulers and torchrun. The id that an operator cancels by comes first.
const JOB_VARIABLES: [&str; 5] =
    ["NCCL_KEEL_JOB_ID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID"];
/// In characters.
const MAX_NAME_LEN: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub host: String,
    pub pid: u32,
    /// The rank that the launcher set, if any.
    pub rank: Option<u32>,
}

/// What tells a process from an earlier one with the same [`Origin`]. Files from a release without it have none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Run {
    /// When the process first used Keel, in nanoseconds since 1970.
    pub started_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// As in its status. Only the dump of a fatal error has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl Run {
    pub(super) fn here() -> Self {
        Self { started_ns: Some(super::clock::now_ns()), job: job(), id: None }
    }
}

impl Origin {
    pub fn here() -> Self {
        Self {
            host: host(),
            pid: std::process::id(),
            rank: RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()),
        }
    }
}

/// The id of this process's job. It reads the environment, which no thread of ours may do.
pub(crate) fn job() -> Option<String> {
    job_in(|name| std::env::var(name).ok())
}

/// This host as NCCL knows it. It reads the environment too.
pub(crate) fn host_id() -> String {
    let of_kernel = |_| format!("{} {}", host(), super::sockets::boot_id().unwrap_or_default());
    std::env::var("NCCL_HOSTID").unwrap_or_else(of_kernel)
}

fn job_in(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    // torchrun says `none` if it was given no id.
    let set = |name: &str| variable(name).filter(|text| !text.is_empty() && text != "none");
    let pod = || set("KUBERNETES_SERVICE_HOST").map(|_| set("POD_NAME").unwrap_or_else(host));
    let id = JOB_VARIABLES.into_iter().find_map(set).or_else(pod)?;
    Some(id.chars().take(MAX_NAME_LEN).collect())
}

/// The machine's name, which in a pod is not the host name. It reads the environment.
pub(crate) fn node() -> String {
    let of_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").and_then(|_| std::env::var("NODE_NAME").ok());
    of_pod.filter(|name| (1..=MAX_NAME_LEN).contains(&name.len())).unwrap_or_else(host)
}

/// A NIC of this host as messages name it, `mlx5_0@host`: hosts are alike, and a message may be read at the peer.
pub(crate) fn at_this_host(nic: &str) -> String {
    format!("{nic}@{}", host())
}

fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_is_the_scheduler_s_or_else_torchrun_s_or_else_the_pod() {
        let job = |set: &str| {
            job_in(|name| {
                set.split(' ').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
            })
        };
        for (set, id) in [
            ("SLURM_JOB_ID=7 TORCHELASTIC_RUN_ID=r", Some("7")),
            ("SLURM_JOB_ID=7 NCCL_KEEL_JOB_ID=mine", Some("mine")),
            ("SLURM_JOB_ID= TORCHELASTIC_RUN_ID=r KUBERNETES_SERVICE_HOST=h", Some("r")),
            ("TORCHELASTIC_RUN_ID=none KUBERNETES_SERVICE_HOST=h POD_NAME=p", Some("p")),
            ("KUBERNETES_SERVICE_HOST=h", Some(&*host())),
            ("TORCHELASTIC_RUN_ID=none", None),
        ] {
            assert_eq!(job(set).as_deref(), id, "{set}");
        }
    }
}
