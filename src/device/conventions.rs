//! The ways in which NCCL's releases differ in what they expect of the devices.

/// The differences that Keel follows. The default is for a caller that is not NCCL.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conventions {
    /// Devices are numbered in libibverbs' order, unless `NCCL_IB_DEVICE_PCI_ORDER` is set.
    pub keeps_verbs_order: bool,
    /// This NCCL reads `NCCL_IB_PKEY_VALUE`. Under one that does not, a bad value must not stop the job.
    pub reads_pkey_value: bool,
    pub ll128_lines: LineSize,
    pub data_direct: DataDirect,
}

/// How a port that has mlx5 data-direct is offered, unless `NCCL_IB_DATA_DIRECT` is 0.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum DataDirect {
    /// The caller would neither map GPU memory for it nor flush.
    Never,
    /// Once without it, and once with it.
    AlwaysTwice,
    /// Twice only if the setting is 2.
    #[default]
    AsSet,
}

/// The size of the lines in which the caller's GPU takes LL128.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LineSize {
    Of128,
    Of64,
    #[default]
    Either,
}

/// What becomes of dual-port cards on a host that also has a NIC with one port.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MixedCards {
    Merge,
    KeepPortsApart,
}

/// When NICs of different NUMA nodes are fused.
#[derive(Clone, Copy)]
pub(crate) enum AcrossNuma {
    Never,
    IfForced,
    IfForcedOrNicsRemain,
    Always,
}
