//! Whom the plugin takes for its caller. It judges by the file that holds the logger.

use std::process::Command;

use keel_driver::abi::Logger;
use keel_driver::{Library, log};

#[derive(Clone, Copy)]
pub enum Caller {
    /// This executable.
    Program,
    /// A library that tells this release, as `ncclGetVersion` does.
    Nccl(u32),
    /// The same, with AMD's runtime.
    Rccl(u32),
    /// A library that tells none, as one does into which NCCL is linked.
    StaticNccl,
}

impl Caller {
    pub(super) fn logger(self) -> Logger {
        let defines = match self {
            Self::Program => return log::LOGGER,
            Self::Nccl(release) => vec![format!("-DRELEASE={release}")],
            Self::Rccl(release) => vec![format!("-DRELEASE={release}"), "-DHIP".into()],
            Self::StaticNccl => Vec::new(),
        };
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let file = folder.path().join("caller.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plugin/rig/caller.c");
        let mut cc = Command::new("cc");
        assert!(
            cc.args(["-shared", "-fPIC", source, "-o"]).arg(&file).args(defines).status().unwrap().success()
        );
        // SAFETY: this is the signature in caller.c, and the library is never unloaded.
        let forward_to: extern "C" fn(Logger) -> Logger =
            unsafe { Library::open(file).unwrap().function("forward_to") }.unwrap();
        forward_to(log::LOGGER)
    }
}
