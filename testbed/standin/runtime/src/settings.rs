//! The emulated GPUs, as `keel-job` describes them in the environment.

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_environment);

pub struct Settings {
    /// Each GPU's PCI bus id.
    pub gpus: Vec<String>,
    /// The folder that stands for `/sys`.
    pub sysfs: PathBuf,
    /// Whether the NICs are softverbs', and so described in that folder too.
    pub softverbs: bool,
    pub memory: MemoryKind,
    /// 90 is 9.0.
    pub compute_capability: i32,
    pub gpu_direct: bool,
    pub dma_buf: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum MemoryKind {
    /// Ordinary pages.
    Plain,
    /// softverbs' GPU memory, which faults under the CPU.
    Device,
    /// The same, and a NIC's writes stay invisible until they are flushed.
    NeedsFlush,
}

impl Settings {
    fn from_environment() -> Self {
        let text = |name: &str| env::var(name).unwrap_or_else(|_| panic!("{name} is not set: use keel-job"));
        Self {
            gpus: text("STANDIN_GPUS").split(',').map(str::to_owned).collect(),
            sysfs: text("STANDIN_SYSFS").into(),
            softverbs: text("STANDIN_SOFTVERBS") == "true",
            memory: match text("STANDIN_MEMORY").as_str() {
                "plain" => MemoryKind::Plain,
                "device" => MemoryKind::Device,
                "needs-flush" => MemoryKind::NeedsFlush,
                other => panic!("STANDIN_MEMORY={other} is no kind of memory"),
            },
            compute_capability: text("STANDIN_SM").parse().expect("STANDIN_SM is no number"),
            gpu_direct: text("STANDIN_GDR") == "true",
            dma_buf: text("STANDIN_DMABUF") == "true",
        }
    }

    /// The GPU with a bus id, whose domain may have any number of digits.
    pub fn gpu_at(&self, bus_id: &str) -> Option<usize> {
        let significant = |id: &str| id.trim_start_matches('0').to_ascii_lowercase();
        self.gpus.iter().position(|gpu| significant(gpu) == significant(bus_id))
    }
}
