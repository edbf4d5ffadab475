//! Where each release keeps what its kernels read. Offsets and sizes are in bytes.
//!
//! NVIDIA's wheels carry DWARF: `gdb -batch -ex 'ptype /o struct ncclDevChannel' libnccl.so.2`.

/// The attached library.
pub struct Release {
    /// As `ncclGetVersion` gives it.
    version: i32,
    layout: Option<Layout>,
    /// `ncclDevFuncRowToId`. RCCL has none.
    pub function_ids: &'static [i32],
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub comm: Comm,
    pub channel: Channel,
    pub connection: Connection,
    pub work: Work,
}

/// `ncclDevComm`, later `ncclKernelComm`.
#[derive(Clone, Copy)]
pub struct Comm {
    pub buffer_sizes: usize,
    pub abort_flag: usize,
    pub channels: usize,
}

/// `ncclDevChannel`.
#[derive(Clone, Copy)]
pub struct Channel {
    pub size: usize,
    pub ring_index: usize,
    pub tree: usize,
}

/// `ncclConnInfo`, and the way to it.
#[derive(Clone, Copy)]
pub enum Connection {
    /// A channel has a pointer for each peer. The proxy's FIFO is one array of `ncclConnFifo`, of 24 or 32 bytes.
    Nccl { fifo_entry: usize },
    /// A channel has the peers in one array. The proxy's FIFO is an array of sizes and one of offsets.
    Rccl,
}

#[derive(Clone, Copy)]
pub enum Work {
    /// From NCCL 2.22: a list of `ncclDevWorkBatch` for each channel.
    Batches(Batches),
    /// NCCL 2.21: a chain of `ncclWork` for each channel.
    Chain(FunctionRows),
    /// The same in RCCL, with other fields.
    RcclChain,
}

#[derive(Clone, Copy)]
pub struct Batches {
    pub rows: FunctionRows,
    pub function_id_bits: u32,
    /// The size of `ncclDevWorkColl`, and where it has `recvbuff` and `cbd`.
    pub collective_size: usize,
    pub buffers: usize,
    pub counts: usize,
    /// The parts of a send go to channels in bit-reversed order.
    pub reversed_parts: bool,
    /// The proxy and the kernel agree on registered buffers in the one way that is implemented.
    pub registered_buffers: bool,
}

/// What decides a function's row in `ncclDevFuncRowToId`.
#[derive(Clone, Copy)]
pub struct FunctionRows {
    pub first_all_reduce: usize,
    pub data_types: usize,
    pub reduce_scatter_algorithms: usize,
}

impl Release {
    pub fn nccl(version: i32, function_ids: &'static [i32]) -> Self {
        Self { version, layout: nccl_layout(version / 100), function_ids }
    }

    pub fn rccl(version: i32) -> Self {
        let layout = (version / 100 == 213).then_some(Layout {
            comm: Comm { buffer_sizes: 8, abort_flag: 32, channels: 40 },
            channel: Channel { size: 160, ring_index: 24, tree: 32 },
            connection: Connection::Rccl,
            work: Work::RcclChain,
        });
        Self { version, layout, function_ids: &[] }
    }

    /// Only a launch needs this, so any release can make and destroy a communicator.
    pub fn layout(&self) -> &Layout {
        self.layout
            .as_ref()
            .unwrap_or_else(|| panic!("the stand-in has no layout for release {}", self.version))
    }
}

/// `minor` is 221 for 2.21. A release is listed once it has been compared with its DWARF, and has run.
fn nccl_layout(minor: i32) -> Option<Layout> {
    if ![221, 223, 225, 226, 227, 228, 229, 230, 232].contains(&minor) {
        return None;
    }
    let rows = FunctionRows {
        first_all_reduce: match minor {
            221 => 13,
            ..229 => 16,
            _ => 19,
        },
        data_types: if minor < 225 { 10 } else { 12 },
        reduce_scatter_algorithms: if minor == 221 { 3 } else { 4 },
    };
    let (collective_size, buffers, counts) = if minor == 230 { (128, 24, 80) } else { (96, 8, 56) };
    let (abort_flag, channels) = if minor < 227 { (56, 64) } else { (48, 56) };
    let (ring_index, tree) = if minor < 229 { (24, 32) } else { (32, 40) };
    Some(Layout {
        comm: Comm { buffer_sizes: 16, abort_flag, channels },
        channel: Channel { size: if minor == 225 { 352 } else { 368 }, ring_index, tree },
        connection: Connection::Nccl { fifo_entry: if minor < 232 { 24 } else { 32 } },
        work: match minor {
            221 => Work::Chain(rows),
            _ => Work::Batches(Batches {
                rows,
                function_id_bits: if minor < 232 { 15 } else { 11 },
                collective_size,
                buffers,
                counts,
                reversed_parts: minor < 228,
                registered_buffers: minor >= 225,
            }),
        },
    })
}
