//! Where the caller decides what becomes of the NICs, because NCCL's releases differ.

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
