//! The NCCL or RCCL of a Python environment, which PyTorch loads in preference to the system's.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::Flavor;
use crate::installation;

/// Looks in the environment that holds this tool, then in the activated ones, then under the tool's prefix.
pub fn library(flavor: Flavor) -> Option<PathBuf> {
    let own = installation::prefix();
    let own_environment = own.clone().filter(|prefix| prefix.join("pyvenv.cfg").exists() || is_conda(prefix));
    let activated = |name| env::var_os(name).filter(|prefix| !prefix.is_empty()).map(PathBuf::from);
    // A venv hides the packages of the conda environment from which it was made.
    let activated = activated("VIRTUAL_ENV").or_else(|| activated("CONDA_PREFIX"));
    [own_environment, activated, own].into_iter().flatten().find_map(|prefix| under(&prefix, flavor))
}

fn is_conda(prefix: &Path) -> bool {
    prefix.join("conda-meta").is_dir()
}

fn under(prefix: &Path, flavor: Flavor) -> Option<PathBuf> {
    let in_wheels: &[_] = match flavor {
        Flavor::Nccl => &["nvidia/nccl/lib/libnccl.so.2"],
        Flavor::Rccl => &["torch/lib/librccl.so.1", "torch/lib/librccl.so"],
    };
    let entries =
        ["lib", "lib64"].into_iter().flat_map(|lib| fs::read_dir(prefix.join(lib))).flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let mut pythons: Vec<_> = pythons.map(|entry| entry.path()).collect();
    // conda has a link python3.1 beside python3.11.
    pythons.sort_by_key(|python| (python.is_symlink(), python.clone()));
    let sites =
        pythons.iter().flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
    let of_conda = is_conda(prefix).then(|| prefix.join("lib").join(flavor.soname()));
    let of_wheels = sites.flat_map(|site| in_wheels.iter().map(move |file| site.join(file)));
    of_wheels.chain(of_conda).find(|file| file.is_file())
}
