//! Finds the host's Keel processes, and asks them all at once.

pub mod procfs;
mod request;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use clap::Args;
use keel::config::Config;
use keel::observe::query::Request;
use keel::observe::sockets::{Name, SocketDir};
use keel::observe::status::Status;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::request::Failure;
use crate::document::{self, Answered, Document, Forbidden, Origin, Silent};
use crate::nccl::{Environment, Flavor, Nccl};

pub const DIR_VARIABLE: &str = "NCCL_KEEL_QUERY_DIR";
const MAX_PARALLEL_REQUESTS: usize = 256;

#[derive(Args, Clone, Default)]
pub struct Selection {
    /// Look in this directory, which the job has as NCCL_KEEL_QUERY_DIR; may be repeated [default: that variable, or /tmp]
    #[arg(long = "dir", value_name = "DIR")]
    pub dirs: Vec<PathBuf>,
    /// Only these processes, by their pid here or in their container
    #[arg(long = "pid", short, value_name = "PID", value_delimiter = ',')]
    pub pids: Vec<u32>,
    /// Only the processes of these jobs, by the id that Slurm or torchrun gave, or the pod's name
    #[arg(long = "job", value_name = "ID", value_delimiter = ',')]
    pub jobs: Vec<String>,
}

pub struct Replies<T> {
    pub answers: Vec<(Origin, T)>,
    pub stopped: Vec<Silent>,
    pub forbidden: Vec<Forbidden>,
}

struct Target<'a> {
    dir: &'a SocketDir,
    name: Name,
    origin: Origin,
}

/// The settings with only these variables read, also from `nccl.conf`. A bad value of another must not hide a job.
pub fn settings(variables: &[&str]) -> Config {
    let environments = [Flavor::Nccl, Flavor::Rccl].map(|flavor| Environment::of(&Nccl::new(flavor, None)));
    let set = |&name| environments.iter().find_map(|it| Some((name, it.text(name)?.to_owned())));
    Config::from_vars(variables.iter().filter_map(set)).unwrap_or_default()
}

impl Selection {
    pub fn collect_status(&self) -> Result<Document> {
        let time_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let Replies { answers, stopped, forbidden } = self.ask_all::<Status>(&Request::Status)?;
        let mut processes: Vec<_> =
            answers.into_iter().map(|(origin, status)| Answered { origin, status }).collect();
        processes.sort_by_key(|process| process.rank.unwrap_or(u32::MAX));
        let host = keel::observe::origin::Origin::here().host;
        let (format, version) = (document::FORMAT.into(), document::VERSION);
        Ok(Document { format, version, host, time_ns, processes, stopped, forbidden, saved: None })
    }

    pub fn ask_all<T: DeserializeOwned + Send>(
        &self,
        request: &(impl Serialize + Sync),
    ) -> Result<Replies<T>> {
        self.ask_those(request, |_| true)
    }

    pub fn ask_those<T: DeserializeOwned + Send>(
        &self,
        request: &(impl Serialize + Sync),
        is_wanted: impl Fn(&Origin) -> bool,
    ) -> Result<Replies<T>> {
        let mut replies = Replies { answers: Vec::new(), stopped: Vec::new(), forbidden: Vec::new() };
        let dirs = self.dirs()?;
        let mut targets = self.targets(&dirs, &mut replies.forbidden)?;
        targets.retain(|target| is_wanted(&target.origin));
        targets.retain(|target| self.jobs.is_empty() || self.has_job(&target.job()));
        let outcomes = in_parallel(&targets, |target| request::ask(target, request));
        for (target, outcome) in targets.into_iter().zip(outcomes) {
            match outcome {
                Ok(answer) => replies.answers.push((target.origin, answer)),
                Err(Failure::Gone) => {}
                Err(Failure::Forbidden) => {
                    replies.forbidden.push(Forbidden { uid: target.origin.uid, path: target.origin.socket })
                }
                Err(Failure::Stopped(how)) => replies.stopped.push(target.silent("stopped", how.into())),
                Err(Failure::Silent(why)) => replies.stopped.push(target.silent("silent", why)),
                Err(Failure::Unreadable(why)) => replies.stopped.push(target.silent("unreadable", why)),
            }
        }
        Ok(replies)
    }

    /// Whether `--job` lets a process of this job through.
    pub fn has_job(&self, job: &Option<String>) -> bool {
        self.jobs.is_empty() || job.as_ref().is_some_and(|job| self.jobs.contains(job))
    }

    /// Leaves only the selected jobs in a document that was read from a file.
    pub fn narrow(&self, document: &mut Document) {
        document.processes.retain(|process| self.has_job(&process.job));
        document.stopped.retain(|silent| self.has_job(&silent.job));
    }

    /// The message for when no process was found.
    pub fn nothing_found(&self) -> String {
        let parents: Vec<_> = self.parents().iter().map(|parent| parent.display().to_string()).collect();
        let pids: Vec<_> = self.pids.iter().map(u32::to_string).collect();
        let one_of = |(what, all): (&str, &[String])| {
            (!all.is_empty()).then(|| format!(" {what} {}", all.join(" or ")))
        };
        let which: String =
            [("with pid", &pids[..]), ("of job", &self.jobs)].into_iter().filter_map(one_of).collect();
        format!(
            "no Keel process{which} has a socket under {}. A process shows from its first connection on; if the job \
             sets {DIR_VARIABLE}, give that directory with --dir",
            parents.join(" or ")
        )
    }

    pub fn parents(&self) -> Vec<PathBuf> {
        if !self.dirs.is_empty() {
            return self.dirs.clone();
        }
        vec![settings(&[DIR_VARIABLE]).query_dir]
    }

    fn dirs(&self) -> Result<Vec<SocketDir>> {
        let mut dirs = Vec::new();
        for parent in self.parents() {
            match parent.canonicalize().and_then(|parent| SocketDir::all_in(&parent)) {
                // The first process makes it.
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                found => dirs.extend(found.with_context(|| format!("cannot look in {}", parent.display()))?),
            }
        }
        dirs.sort_by(|a, b| a.path.cmp(&b.path));
        dirs.dedup_by(|a, b| a.path == b.path);
        Ok(dirs)
    }

    fn targets<'a>(&self, dirs: &'a [SocketDir], forbidden: &mut Vec<Forbidden>) -> Result<Vec<Target<'a>>> {
        let (mut targets, pids) = (Vec::new(), procfs::Pids::default());
        for dir in dirs {
            let names = match dir.living() {
                Ok(names) => names,
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                    forbidden.push(Forbidden { uid: dir.owner, path: dir.path.display().to_string() });
                    continue;
                }
                Err(cause) => bail!("cannot look in {}: {cause}", dir.path.display()),
            };
            if names.is_empty() {
                dir.remove_if_empty();
            }
            targets.extend(names.into_iter().map(|name| {
                let socket = dir.path.join(name.socket()).display().to_string();
                Target { dir, name, origin: Origin { host_pid: pids.here(&name), uid: dir.owner, socket } }
            }));
        }
        let is_named =
            |target: &Target, &pid: &u32| target.name.pid == pid || target.origin.host_pid == Some(pid);
        targets.retain(|target| self.pids.is_empty() || self.pids.iter().any(|pid| is_named(target, pid)));
        targets.sort_by_key(|target| target.origin.host_pid);
        Ok(targets)
    }
}

impl Target<'_> {
    fn saved_status(&self) -> Option<Status> {
        serde_json::from_slice(&self.dir.saved_status(&self.name).ok()?).ok()
    }

    /// A process that could not save its status, as on a full disk, is asked.
    fn job(&self) -> Option<String> {
        self.saved_status().or_else(|| request::ask(self, &Request::Status).ok())?.job
    }

    fn silent(self, state: &str, detail: String) -> Silent {
        let Status { host, name, id, rank, job, keel_version, command, .. } =
            self.saved_status().unwrap_or_default();
        let (origin, pid) = (self.origin, self.name.pid);
        Silent { origin, state: state.into(), detail, host, pid, name, id, rank, job, keel_version, command }
    }
}

/// Maps the items on many threads, and keeps their order.
fn in_parallel<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.iter().zip(&mut results));
    let next = || queue.lock().ok()?.next();
    let work_off = || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item)));
    thread::scope(|scope| {
        for _ in 1..items.len().min(MAX_PARALLEL_REQUESTS) {
            // With too few threads it only takes longer.
            let _ = thread::Builder::new().spawn_scoped(scope, work_off);
        }
        work_off();
    });
    results.into_iter().flatten().collect()
}
