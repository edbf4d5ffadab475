//! `keel run`

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Result, bail, ensure};

use crate::child::ChildRunner;
use crate::installation;
use crate::nccl::loader::{KEEL, Loader, Taken};
use crate::nccl::{CHILD_TIMEOUT, Environment, Flavor, Nccl};
use crate::output::remark;

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
const PLUGIN: &str = "NCCL_NET_PLUGIN";
const NET: &str = "NCCL_NET";
const FLAVORS: [Flavor; 2] = [Flavor::Nccl, Flavor::Rccl];

// The exit statuses of env(1).
const NO_PLUGIN: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

const EXAMPLES: &str = "\
It puts the plugin that came with this tool on LD_LIBRARY_PATH, sets NCCL_NET_PLUGIN=keel, NCCL_NET=keel and
NCCL_DEBUG=WARN unless you have set them, and becomes the command.
The status is the command's; or 125 without a plugin, 126 if the command cannot run, and 127 if it is not found.

Examples:
  keel run -- keel doctor
  keel run -- torchrun --nproc-per-node 8 train.py
  srun keel run -- python train.py
  mpirun -np 16 keel run -- ./all_reduce_perf";

/// Start a job on Keel, with no variable to set by hand
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let (program, rest) = arguments.command.split_first().expect("it is required");
    let mut command = Command::new(program);
    if let Err(cause) = select_keel(command.args(rest)) {
        remark(&format!("{cause:#}"));
        return NO_PLUGIN.into();
    }
    if Path::new(program).file_stem().is_some_and(|name| name == "mpirun" || name == "mpiexec") {
        remark("Open MPI passes no variable to other hosts, so write `mpirun ... keel run -- PROGRAM`");
    }
    let cause = command.exec();
    remark(&format!("cannot run {}: {cause}", program.display()));
    if cause.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into()
}

fn select_keel(command: &mut Command) -> Result<()> {
    let given = |name| env::var_os(name).filter(|value| !value.is_empty());
    let (list, net) = (given(PLUGIN), given(NET));
    let names_keel = |list: &OsStr| list.to_string_lossy().split(',').any(is_keels_entry);
    let other = match (&list, &net) {
        (Some(list), _) if !names_keel(list) => Some((PLUGIN, list)),
        (_, Some(net)) if !net.eq_ignore_ascii_case(KEEL) => Some((NET, net)),
        _ => None,
    };
    if let Some((name, value)) = other {
        remark(&format!("{name}={} is set, so the job will NOT use Keel; unset it", value.display()));
        return Ok(());
    }
    let list = list.unwrap_or(KEEL.into());
    command.env(PLUGIN, &list).env(NET, net.unwrap_or(KEEL.into()));

    // A default must not hide a line of nccl.conf, over which the environment wins.
    let files = FLAVORS.map(|flavor| Environment::of(&Nccl::new(flavor, None)));
    let set_default = |command: &mut Command, name, value| {
        if files.iter().all(|environment| environment.get(name).is_none()) {
            command.env(name, value);
        }
    };
    set_default(command, "NCCL_DEBUG", "WARN");

    let file = match FLAVORS.into_iter().find_map(installation::plugin) {
        Some(file) => {
            let dir = file.parent().expect("it is in a directory");
            command.env(LIBRARY_PATH, with_first(dir, &given(LIBRARY_PATH).unwrap_or_default())?);
            file
        }
        None => on_library_path(&list.to_string_lossy())?.into(),
    };
    // A wheel cannot hold the links that give the plugin its default name.
    if !installation::has_alias(&file, Flavor::Nccl) {
        set_default(command, "NCCL_NET_PLUGIN_REF_COUNT", "1");
    }
    Ok(())
}

/// Whether an entry of `NCCL_NET_PLUGIN` is Keel's suffix, file name or path.
fn is_keels_entry(entry: &str) -> bool {
    entry == KEEL || entry.ends_with("ccl-net-keel.so")
}

/// The library path with `dir` at its start, and only there.
fn with_first(dir: &Path, path: &OsStr) -> Result<OsString> {
    ensure!(
        !dir.as_os_str().as_bytes().iter().any(|byte| b":;".contains(byte)),
        "{LIBRARY_PATH} cannot name {}, which has a colon or a semicolon: install Keel elsewhere",
        dir.display()
    );
    let others = env::split_paths(path).filter(|other| !path.is_empty() && other != dir);
    Ok(env::join_paths([dir.to_owned()].into_iter().chain(others))?)
}

/// The plugin that NCCL or RCCL finds by itself, for a tool that was installed alone.
fn on_library_path(list: &str) -> Result<String> {
    let runner = ChildRunner::new(CHILD_TIMEOUT);
    let mut loader = Loader::new(&runner);
    for flavor in FLAVORS {
        let search = loader.search_for(&Nccl::new(flavor, None), Some(list), Some(KEEL));
        if let Taken::Keel { file, .. } = search.taken {
            return Ok(file);
        }
    }
    bail!(
        "no usable libnccl-net-keel.so came with this tool, or is on the library path: install Keel's wheel or \
         package, or add the plugin's directory to {LIBRARY_PATH}"
    )
}
