//! Which GPUs need their incoming writes strictly ordered.
//!
//! On an AMD GPU a read does not prove that earlier writes with PCIe relaxed ordering have landed. RCCL puts a strictly
//! ordered write to a word of its own before its read. Keel has no GPU memory of its own, so it orders the data strictly.

use std::path::Path;

use super::sysfs;
use crate::config::Config;
use crate::sys::libraries;

/// How the names of ROCm's runtimes begin. A wheel may add a hash.
const ROCM_LIBRARIES: [&str; 2] = ["libamdhip64", "libhsa-runtime64"];
const CUDA_DRIVER: &str = "libcuda.so";

/// The order of a NIC's writes to GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GpuOrdering {
    /// As `NCCL_IB_PCI_RELAXED_ORDERING` says.
    AsForHost,
    Strict,
}

impl GpuOrdering {
    pub fn detect(config: &Config, sysfs_root: &Path) -> Self {
        let is_amd = || uses_amd_gpus(&libraries::loaded(), sysfs::has_amd_gpu_driver(sysfs_root));
        if config.amd_strict_ordering && is_amd() { Self::Strict } else { Self::AsForHost }
    }
}

/// The driver alone is enough, as a runtime may be linked statically. But it may only serve a display beside NVIDIA's GPUs.
fn uses_amd_gpus(libraries: &[String], has_amd_driver: bool) -> bool {
    let is_loaded = |name| libraries.iter().any(|library| library.starts_with(name));
    ROCM_LIBRARIES.into_iter().any(is_loaded) || has_amd_driver && !is_loaded(CUDA_DRIVER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtime_decides_and_without_one_the_driver() {
        for (libraries, has_amd_driver, is_amd) in [
            (&["libamdhip64-1a2b3c4d.so.6"][..], false, true),
            (&["libcuda.so.1", "libhsa-runtime64.so.1"], false, true),
            (&["libc.so.6"], true, true),
            (&["libcuda.so.1"], true, false),
            (&["libc.so.6"], false, false),
        ] {
            let libraries: Vec<_> = libraries.iter().map(ToString::to_string).collect();
            assert_eq!(uses_amd_gpus(&libraries, has_amd_driver), is_amd, "{libraries:?}");
        }
        assert!(libraries::loaded().contains(&"libc.so.6".into()));
    }
}
