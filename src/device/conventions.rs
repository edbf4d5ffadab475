//! Where the caller decides what becomes of the NICs, because NCCL's releases differ.

/// Those that hold from discovery on. The default is for a caller that is no NCCL.
#[derive(Clone, Copy, Default)]
pub(crate) struct Conventions {
    /// Unless `NCCL_IB_DEVICE_PCI_ORDER` is set.
    pub keeps_verbs_order: bool,
    /// Otherwise the job may have run with any `NCCL_IB_PKEY_VALUE`, so that must not stop it.
    pub reads_pkey_value: bool,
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
