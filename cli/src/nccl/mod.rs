//! The NCCL or RCCL of a job: which release it is, what it reads, and which plugin it takes.

pub mod conf;
mod environment;
pub mod loader;
mod python;
mod release;

use std::ffi::c_int;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use keel_driver::Library;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

pub use self::environment::{Environment, Variable};
pub use self::release::Release;
use crate::child::ChildRunner;

/// How long a child may take, unless the user says.
pub const CHILD_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Flavor {
    Nccl,
    Rccl,
}

impl Flavor {
    /// As in `libnccl-net.so` and `nccl.conf`.
    pub fn stem(self) -> &'static str {
        if self == Self::Nccl { "nccl" } else { "rccl" }
    }

    pub fn other(self) -> Self {
        if self == Self::Nccl { Self::Rccl } else { Self::Nccl }
    }

    fn soname(self) -> &'static str {
        if self == Self::Nccl { "libnccl.so.2" } else { "librccl.so.1" }
    }
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.stem().to_uppercase())
    }
}

#[derive(Clone, Serialize)]
pub struct Nccl {
    #[serde(rename = "name")]
    pub flavor: Flavor,
    pub release: Option<Release>,
    /// The library that told its release.
    pub file: Option<String>,
}

impl Nccl {
    pub fn new(flavor: Flavor, release: Option<Release>) -> Self {
        Self { flavor, release, file: None }
    }

    /// The release whose rules apply.
    pub fn rules(&self) -> Release {
        self.release.unwrap_or(Release::NEWEST)
    }
}

impl fmt::Display for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.flavor)?;
        self.release.map_or(Ok(()), |release| write!(f, " {release}"))
    }
}

#[derive(clap::Args)]
pub struct NcclArgs {
    /// The job's NCCL: a release such as 2.27.5, or its libnccl.so.2 [default: the Python environment's, or the one on the library path]
    #[arg(long, value_name = "RELEASE|FILE", num_args = 0..=1, value_parser = Given::parse)]
    nccl: Option<Option<Given>>,
    /// The job uses RCCL; optionally its release, or its librccl.so.1
    #[arg(long, value_name = "RELEASE|FILE", num_args = 0..=1, value_parser = Given::parse, conflicts_with = "nccl")]
    rccl: Option<Option<Given>>,
}

#[derive(Clone)]
enum Given {
    Release(Release),
    File(String),
}

impl Given {
    fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains('/') || text.contains(".so") {
            return Ok(Self::File(text.into()));
        }
        Release::parse(text)
            .map(Self::Release)
            .ok_or("give a release such as 2.27 or 2.27.5, or the library's path")
    }
}

impl NcclArgs {
    pub fn resolve(&self, limit: Duration) -> Result<Nccl> {
        let run = |flavor, file: &str| -> Result<Nccl> {
            let found: Found = ChildRunner::new(limit).run(Task::Release(file.into()))?;
            Ok(Nccl { flavor, release: Some(Release::from_code(found.release)), file: Some(found.file) })
        };
        let installed = |flavor: Flavor| {
            let of_python = python::library(flavor).map(|file| file.display().to_string());
            let name = of_python.as_deref().unwrap_or(flavor.soname());
            let warn = |cause: &anyhow::Error| {
                if !loader::is_absent(name, &cause.to_string()) {
                    log::warn!("cannot learn the release of {name}, so the newest is assumed: {cause}");
                }
            };
            run(flavor, name).inspect_err(warn).ok()
        };
        let (flavor, given) = match (&self.nccl, &self.rccl) {
            (Some(given), _) => (Flavor::Nccl, given),
            (_, Some(given)) => (Flavor::Rccl, given),
            // AMD's compute driver has this node, and a host with both kinds of GPU most likely computes on NVIDIA's.
            _ => {
                let is_amd = Path::new("/dev/kfd").exists() && !Path::new("/dev/nvidiactl").exists();
                let likelier = if is_amd { Flavor::Rccl } else { Flavor::Nccl };
                let found = installed(likelier).or_else(|| installed(Flavor::Rccl).filter(|_| !is_amd));
                return Ok(found.unwrap_or(Nccl::new(likelier, None)));
            }
        };
        match given {
            None => Ok(installed(flavor).unwrap_or(Nccl::new(flavor, None))),
            Some(Given::Release(release)) => Ok(Nccl::new(flavor, Some(*release))),
            Some(Given::File(file)) => {
                run(flavor, file).map_err(|cause| anyhow!("cannot learn the release of {file}: {cause}"))
            }
        }
    }

    /// The variables as the job's NCCL would have them, with its misreadings logged.
    pub fn environment(&self) -> Result<Environment> {
        let environment = Environment::of(&self.resolve(CHILD_TIMEOUT)?);
        environment.warnings().for_each(|warning| log::warn!("{warning}"));
        Ok(environment)
    }
}

/// What a child process does with the library of this name.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Release(String),
    Open(String),
    HasDevices(String),
}

impl Task {
    pub fn run(self) -> Result<Value> {
        Ok(match self {
            Self::Release(name) => to_value(release_of(&name)?),
            Self::Open(name) => to_value(loader::open(&name)),
            Self::HasDevices(file) => to_value(loader::has_devices(&file)),
        }?)
    }
}

#[derive(Serialize, Deserialize)]
struct Found {
    file: String,
    release: c_int,
}

/// In a child: opens a library of NCCL's kind, and asks for its release.
fn release_of(name: &str) -> Result<Found> {
    const GET_VERSION: &str = "ncclGetVersion";
    let library = Library::open(name)?;
    // SAFETY: this is the signature in nccl.h.
    let get_version: extern "C" fn(&mut c_int) -> c_int = unsafe { library.function(GET_VERSION) }?;
    let mut release = 0;
    anyhow::ensure!(get_version(&mut release) == 0, "{GET_VERSION} failed");
    Ok(Found { file: loader::file_at(library.address(GET_VERSION)?).unwrap_or(name.into()), release })
}
