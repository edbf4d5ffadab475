//! The files that were installed with this tool.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::nccl::Flavor;

/// The directory beside the plugin, whose links give it NCCL's default plugin name.
pub const ALIASES: &str = "keel-aliases";

/// The directory above the one that holds this tool.
pub fn prefix() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.parent()?.into())
}

/// The plugin that came with this tool.
///
/// `libexec/keel` goes first because it holds nothing else. A shared `lib` on `LD_LIBRARY_PATH` could give the job
/// another NCCL or C++ library than its own.
pub fn plugin(flavor: Flavor) -> Option<PathBuf> {
    let (tool, prefix) = (std::env::current_exe().ok()?, prefix()?);
    let dirs = [prefix.join("libexec/keel"), tool.parent()?.into(), prefix.join("lib"), prefix.join("lib64")];
    dirs.into_iter()
        .map(|dir| dir.join(format!("lib{}-net-keel.so", flavor.stem())))
        .find(|file| file.is_file())
}

/// Whether the plugin in `file` has the link that gives it the default name.
pub fn has_alias(file: &Path, flavor: Flavor) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let alias = file.with_file_name(ALIASES).join(format!("lib{}-net.so", flavor.stem()));
    identity(&alias).is_some_and(|alias| Some(alias) == identity(file))
}
