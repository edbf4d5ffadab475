//! Every setting, declared once. The table gives the field, the variable, the default, the grammar and the manual.

mod filter;
mod grammar;
mod manual;
mod proto;
#[cfg(test)]
mod tests;
mod variables;
mod warn;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

pub use self::filter::{Entry, NameFilter};
use self::grammar::{
    AckTimeout, Bytes, Cidr, Clamped, Converted, Families, Grammar, Int, Millis, Optional, OrAuto, Switch,
    Text,
};
pub use self::grammar::{Family, nccl_integer};
pub use self::manual::markdown;
pub use self::variables::Value;
use self::variables::Variables;
pub(crate) use self::warn::warn_once;
use crate::error::Result;

/// One row of the manual.
struct Setting {
    variable: &'static str,
    default: &'static str,
    accepts: String,
    help: &'static str,
}

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $field:ident: $type:ty = $variable:literal, $default:literal, $grammar:expr;)+) => {
        #[derive(Clone, Debug)]
        pub struct Config {
            $($(#[doc = $help])+ pub $field: $type,)+
            /// The text in force for each variable.
            pub values: Vec<Value>,
            /// The text of each variable that is set, letter for letter.
            pub given: BTreeMap<&'static str, String>,
            /// Warnings about what has no effect, or is not read as it is written. [`Config::from_env`] has logged these.
            pub warnings: Vec<String>,
        }

        impl Config {
            fn read(variables: &mut Variables) -> Result<Self> {
                $(let $field = variables.take($variable, $default, $grammar)?;)+
                variables.note_unread();
                Ok(Self {
                    $($field,)+
                    values: variables.values.clone(),
                    given: variables.given.clone(),
                    warnings: variables.warnings.values().cloned().collect(),
                })
            }
        }

        fn settings() -> Vec<Setting> {
            vec![$(Setting {
                variable: $variable,
                default: $default,
                accepts: Grammar::<$type>::accepts(&$grammar),
                help: concat!($($help),+),
            }),+]
        }
    };
}

const INT_MAX: i64 = i32::MAX as i64;
/// The most connections that a comm's handle can number.
pub(crate) const MAX_SESSIONS: i64 = 1 << 18;

settings! {
    /// The ports that Keel may use, for recovery too. `^` excludes, and `=` asks for exact names instead of
    /// prefixes; both go once, in front of the whole list. Unset: all.
    hca: Option<NameFilter> = "NCCL_IB_HCA", "", Optional(filter::Ports);
    /// The NIC waits 4.096 µs × 2^n for an acknowledgement. 0 waits for ever.
    timeout: u8 = "NCCL_IB_TIMEOUT", "20", AckTimeout;
    /// How often the NIC retransmits before it reports an error.
    retry_cnt: u8 = "NCCL_IB_RETRY_CNT", "7", Clamped(7);
    /// Pins RoCE ports to the address that has this index at `init`. Automatic: chosen by address and by probes, for each port.
    gid_index: Option<u8> = "NCCL_IB_GID_INDEX", "-1", OrAuto(Int(0, 255));
    /// The RoCE version to prefer.
    roce_version_num: u8 = "NCCL_IB_ROCE_VERSION_NUM", "2", Int(1, 2);
    /// The family of the RoCE address to prefer.
    addr_family: Family = "NCCL_IB_ADDR_FAMILY", "AF_INET", Families;
    /// Prefers a RoCE address in this range.
    addr_range: Option<IpNet> = "NCCL_IB_ADDR_RANGE", "", Optional(Cidr);
    /// The GID that InfiniBand ports use if it holds a routable FLID.
    routable_flid_gid_index: u8 = "NCCL_IB_ROUTABLE_FLID_GID_INDEX", "1", Converted(Int(0, 255), |n| if n > 255 { 0 } else { n });
    /// The service level. Automatic: the communicator's traffic class, else 0.
    sl: Option<u8> = "NCCL_IB_SL", "-1", OrAuto(Converted(Int(0, 15), |n| n & 0xf));
    /// The traffic class. Automatic: the communicator's, else 0.
    tc: Option<u8> = "NCCL_IB_TC", "-1", OrAuto(Converted(Int(0, 255), |n| n & 0xff));
    /// The traffic class of credits. Automatic: that of the data.
    fifo_tc: Option<u8> = "NCCL_IB_FIFO_TC", "-1", OrAuto(Converted(Int(0, 255), |n| n & 0xff));
    /// An index into the port's partition key table.
    pkey: u16 = "NCCL_IB_PKEY", "0", Converted(Int(0, 0xffff), |n| n & 0xffff);
    /// A partition key, in place of `NCCL_IB_PKEY`. Each port takes its first entry with these low 15 bits, whatever the
    /// membership bit. From NCCL 2.32, a port that has none is not used. Under any other caller `NCCL_IB_PKEY` applies to
    /// such a port, and to all ports if it is set, with a warning.
    pkey_value: Option<u16> = "NCCL_IB_PKEY_VALUE", "-1", OrAuto(Converted(Int(0, 0xffff), |n| if n < 0 { -1 } else { n & 0xffff }));
    /// Queue pairs for each NIC of a connection. If it is unset, `NCCL_KEEL_BULK_QPS` applies too.
    qps_per_connection: usize = "NCCL_IB_QPS_PER_CONNECTION", "1", Converted(Int(1, 128), |n| n.clamp(1, 128));
    /// Splits a message over all queue pairs, instead of using them in turn.
    split_data_on_qps: bool = "NCCL_IB_SPLIT_DATA_ON_QPS", "0", Switch;
    /// Sends large messages so that switches may reorder them. Automatic: on for InfiniBand.
    adaptive_routing: Option<bool> = "NCCL_IB_ADAPTIVE_ROUTING", "-2", OrAuto(Switch);
    /// Adaptive routing applies to messages longer than this.
    ar_threshold: usize = "NCCL_IB_AR_THRESHOLD", "8192", Converted(Bytes(0), |n| if n == -2 { 8192 } else { n.max(0) });
    /// Registers buffers with PCIe relaxed ordering, where libibverbs offers it.
    pci_relaxed_ordering: bool = "NCCL_IB_PCI_RELAXED_ORDERING", "2", Converted(Switch, |n| matches!(n, 1 | 2).into());
    /// Reaches GPU memory through an mlx5 NIC's data-direct function, where it has one. 1 offers such a port as `NAME_dma`,
    /// and 2 also under its own name, without data-direct.
    data_direct: u8 = "NCCL_IB_DATA_DIRECT", "1", Converted(Int(0, 2), |n| (n > 0).into());
    /// Puts small writes from host memory inside the work request. NCCL's own default is 0.
    use_inline: bool = "NCCL_IB_USE_INLINE", "1", Switch;
    /// Negotiates vendor options (enhanced connection establishment) where the NICs support it.
    ece_enable: bool = "NCCL_IB_ECE_ENABLE", "1", Switch;
    /// Lets NCCL fuse several ports into one device. Under NCCL 2.20 to 2.23, Keel fuses a card's two ports itself, as
    /// NCCL's own transport does.
    merge_nics: bool = "NCCL_IB_MERGE_NICS", "1", Switch;
    /// Reports the virtual functions of a NIC as ports of one PCI device.
    merge_vfs: bool = "NCCL_IB_MERGE_VFS", "1", Switch;
    /// Numbers devices by PCI address, instead of in the order of libibverbs. If it is unset, it is off under NCCL before
    /// 2.29.7, as in their own transport.
    device_pci_order: bool = "NCCL_IB_DEVICE_PCI_ORDER", "1", Switch;
    /// Warns when the two ends of a connection use different devices.
    warn_rail_local: bool = "NCCL_IB_WARN_RAIL_LOCAL", "0", Switch;
    /// Prefers a local NIC on the peer's subnet.
    subnet_aware_routing: bool = "NCCL_IB_SUBNET_AWARE_ROUTING", "0", Switch;
    /// The length of an IPv4 subnet's prefix, for subnet-aware routing.
    subnet_prefix_len: u8 = "NCCL_IB_SUBNET_PREFIX_LEN", "24", Int(1, 32);
    /// Turns a NIC's fatal asynchronous events into errors.
    return_async_events: bool = "NCCL_IB_RETURN_ASYNC_EVENTS", "1", Switch;
    /// Asks the driver for a port's effective speed, where libibverbs can.
    query_port_speed: bool = "NCCL_IB_QUERY_PORT_SPEED", "1", Switch;
    /// How often a queue pair transition that timed out is tried again.
    mqp_retry_cnt: u32 = "NCCL_IB_MQP_RETRY_CNT", "34", Converted(Int(0, INT_MAX), |n| n.clamp(0, INT_MAX));
    /// The pause before the first such retry. The nth pause is n times as long.
    mqp_retry_sleep: Duration = "NCCL_IB_MQP_RETRY_SLEEP_MSEC", "100", Millis(0);
    /// Retries a transition after any error.
    mqp_retry_all: bool = "NCCL_IB_MQP_RETRY_ALL", "0", Switch;
    /// The verbs library to open. If it is unset or cannot be loaded: `libibverbs.so.1`, then `libibverbs.so`.
    verbs_lib: Option<PathBuf> = "NCCL_IBVERBS_LIB", "", Optional(Text("a path"));
    /// Skips the read that flushes received data into GPU memory.
    gdr_flush_disable: bool = "NCCL_GDR_FLUSH_DISABLE", "0", Switch;
    /// On AMD GPUs, registers receive buffers without relaxed ordering, so that a flush is safe.
    amd_strict_ordering: bool = "RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", "1", Switch;
    /// The interfaces for control links, with `^` and `=` as in `NCCL_IB_HCA`. Unset: chosen as NCCL does.
    socket_ifname: Option<NameFilter> = "NCCL_SOCKET_IFNAME", "", Optional(filter::Interfaces);
    /// Restricts control links to one address family.
    socket_family: Option<Family> = "NCCL_SOCKET_FAMILY", "", Optional(Families);
    /// How often a control link is dialled again.
    socket_retry_cnt: u32 = "NCCL_SOCKET_RETRY_CNT", "34", Converted(Int(0, INT_MAX), |n| if n < 0 { INT_MAX } else { n.min(INT_MAX) });
    /// The pause before the first such retry.
    socket_retry_sleep: Duration = "NCCL_SOCKET_RETRY_SLEEP_MSEC", "100", Millis(0);
    /// The receive buffer of a control link. Automatic: the kernel's.
    socket_rcvbuf: Option<usize> = "NCCL_SOCKET_RCVBUF", "-1", OrAuto(Converted(Bytes(0), |n| if n > 0 { n } else { -1 }));
    /// The send buffer of a control link. Automatic: the kernel's.
    socket_sndbuf: Option<usize> = "NCCL_SOCKET_SNDBUF", "-1", OrAuto(Converted(Bytes(0), |n| if n > 0 { n } else { -1 }));
    /// Without `NCCL_SOCKET_IFNAME`, control links prefer the interface on this address's subnet. A name is not looked up.
    comm_id: Option<String> = "NCCL_COMM_ID", "", Optional(Text("`host:port`"));
    /// NCCL's description of the PCI tree, from which Keel learns which NICs share a PCIe switch. Unset:
    /// `/var/run/nvidia-topologyd/virtualTopology.xml`, if that exists.
    topo_file: Option<PathBuf> = "NCCL_TOPO_FILE", "", Optional(Text("a path"));
    /// If this turns LL128 off for every collective, no receive on a far NIC is staged.
    proto_excludes_ll128: bool = "NCCL_PROTO", "", proto::ExcludesLl128;
    /// When off, NCCL does not mark its LL128 receives, so Simple ones on a far NIC are staged too.
    optional_recv_completion: bool = "NCCL_NET_OPTIONAL_RECV_COMPLETION", "1", Switch;
    /// A longer receive is not LL128, and is not staged. Automatic: 4,915,200.
    ll128_buffsize: Option<usize> = "NCCL_LL128_BUFFSIZE", "-2", OrAuto(Converted(Bytes(0), |n| if n > 0 { n } else { -1 }));

    /// The most connections in a process.
    max_sessions: u64 = "NCCL_KEEL_MAX_SESSIONS", "262144", Int(1, MAX_SESSIONS);
    /// The most connections with one peer process.
    max_sessions_per_peer: u64 = "NCCL_KEEL_MAX_SESSIONS_PER_PEER", "65536", Int(1, i64::MAX);
    /// The most queue pairs in a process.
    max_qps: u64 = "NCCL_KEEL_MAX_QPS", "16777216", Int(1, i64::MAX);
    /// The most queue pairs for one peer process.
    max_qps_per_peer: u64 = "NCCL_KEEL_MAX_QPS_PER_PEER", "1048576", Int(1, i64::MAX);
    /// The most memory registered in a process.
    max_registered_bytes: u64 = "NCCL_KEEL_MAX_REGISTERED_BYTES", "65536T", Bytes(1);
    /// The most memory registered for one peer process.
    max_registered_bytes_per_peer: u64 = "NCCL_KEEL_MAX_REGISTERED_BYTES_PER_PEER", "1024T", Bytes(1);
    /// The most host memory in a process through which receives on far NICs are staged. It is taken only while needed.
    max_staging_bytes: u64 = "NCCL_KEEL_MAX_STAGING_BYTES", "1G", Bytes(1);
    /// Handshakes that run at once. Further ones queue.
    max_handshakes: usize = "NCCL_KEEL_MAX_HANDSHAKES", "64", Int(1, INT_MAX);
    /// The most inbound TCP links that have not yet shown a token.
    max_pending_links: usize = "NCCL_KEEL_MAX_PENDING_LINKS", "256", Int(1, INT_MAX);
    /// How long an inbound link has to show its token.
    link_deadline: Duration = "NCCL_KEEL_LINK_DEADLINE_MSEC", "5000", Millis(1);
    /// A connect that NCCL has not polled for this long is reaped.
    connect_idle: Duration = "NCCL_KEEL_CONNECT_IDLE_MSEC", "60000", Millis(1);
    /// How long a new connection may search for a working path.
    probe_deadline: Duration = "NCCL_KEEL_PROBE_DEADLINE_MSEC", "8000", Millis(1);
    /// Recovers from network faults. When off, a fault fails the connection at once.
    recovery: bool = "NCCL_KEEL_RECOVERY", "1", Switch;
    /// How long a connection waits for any path to return before it fails.
    hold: Duration = "NCCL_KEEL_HOLD_MSEC", "300000", Millis(0);
    /// How long a peer may answer neither RDMA nor TCP, where the two run apart and this host's ports are up, before its
    /// host counts as crashed. The default does not apply if `NCCL_KEEL_HOLD_MSEC` is set. 0 leaves it to the hold.
    host_timeout: Duration = "NCCL_KEEL_HOST_TIMEOUT_MSEC", "30000", Millis(0);
    /// Work that stays unacknowledged for this long makes its path suspect. On a path whose usual waits are long,
    /// it is up to 8 times this; beside QPs that work, about a third.
    stall: Duration = "NCCL_KEEL_STALL_MSEC", "1000", Millis(1);
    /// The first delay before failing back to a repaired port, or testing a penalised one. It grows if the port flaps.
    failback: Duration = "NCCL_KEEL_FAILBACK_MSEC", "2000", Millis(0);
    /// Chooses flow labels, weighs queue pairs by their progress, and penalises slow, lossy and flapping NICs.
    balance: bool = "NCCL_KEEL_BALANCE", "1", Switch;
    /// The queue pairs of a RoCE connection once it carries sustained bulk traffic. 1 turns that growth off.
    bulk_qps: usize = "NCCL_KEEL_BULK_QPS", "4", Int(1, 16);
    /// Lets a NIC beyond the GPU's PCIe switch write to it directly, with no staging, although LL128 may be in use.
    far_gpu_moves: bool = "NCCL_KEEL_FAR_GPU_MOVES", "0", Switch;
    /// A peer's death is logged at once, but NCCL gets the error only after this long, so that `ncclCommShrink` with `NCCL_SHRINK_ABORT` can run first.
    error_delay: Duration = "NCCL_KEEL_ERROR_DELAY_MSEC", "0", Millis(0);
    /// Ends the process with Keel's message after a fatal error. For NCCL 2.26 and 2.27, which drop a transport's errors.
    exit_on_error: bool = "NCCL_KEEL_EXIT_ON_ERROR", "0", Switch;
    /// Answers `keel status` and the other commands on a local socket, for the same user and root.
    query: bool = "NCCL_KEEL_QUERY", "1", Switch;
    /// The directory under which that socket is made, and in which the tool looks. Drains are kept there too, or in `/var/tmp` if it is `/tmp`. In a container, give one that the host shares.
    query_dir: PathBuf = "NCCL_KEEL_QUERY_DIR", "/tmp", Text("a path");
    /// The job's id in status, metrics and the fault history. Unset: that of Slurm, PBS, LSF or torchrun, or the pod's name.
    job_id: Option<String> = "NCCL_KEEL_JOB_ID", "", Optional(Text("a name"));
    /// Adds faults to the host's history, which `keel history` and the host's metrics read.
    history: bool = "NCCL_KEEL_HISTORY", "1", Switch;
    /// The directory for that history. Unset: `NCCL_KEEL_QUERY_DIR` if that is set, or else `/var/tmp`.
    history_dir: Option<PathBuf> = "NCCL_KEEL_HISTORY_DIR", "", Optional(Text("a path"));
    /// After a wait this long, a process saves its status beside the fault history, for `keel why`. 0: never.
    save_status: Duration = "NCCL_KEEL_SAVE_STATUS_MSEC", "30000", Millis(0);
    /// The directory for step journals. Unset: none is written.
    journal_dir: Option<PathBuf> = "NCCL_KEEL_JOURNAL_DIR", "", Optional(Text("a path"));
    /// The most that one process's journal may hold.
    journal_max_bytes: u64 = "NCCL_KEEL_JOURNAL_MAX_BYTES", "64M", Bytes(1);
    /// Writes the recorded events to a file when a call fails with a fatal error.
    dump: bool = "NCCL_KEEL_DUMP", "1", Switch;
    /// The directory for that file. Unset: `NCCL_KEEL_QUERY_DIR`.
    dump_dir: Option<PathBuf> = "NCCL_KEEL_DUMP_DIR", "", Optional(Text("a path"));
    /// The most memory that a trace's requests may take, at 32 bytes each. Further ones are counted as dropped.
    trace_max_bytes: usize = "NCCL_KEEL_TRACE_MAX_BYTES", "32M", Bytes(0);
    /// Registers with a dynolog daemon, and takes its requests for traces.
    dynolog: bool = "NCCL_KEEL_DYNOLOG", "0", Switch;
    /// The job that Keel registers as, which `dyno gputrace --job-id` names. The default keeps it apart from PyTorch's.
    dynolog_job: i64 = "NCCL_KEEL_DYNOLOG_JOB_ID", "2000000000", Int(0, INT_MAX);
    /// How often the daemon is asked. It forgets a process after 60 s of silence.
    dynolog_poll: Duration = "NCCL_KEEL_DYNOLOG_POLL_MSEC", "1000", Millis(1);
    /// Reports the state of traces. msmonitor's daemon takes that; a stock one logs an error for each report.
    dynolog_status: bool = "NCCL_KEEL_DYNOLOG_STATUS", "0", Switch;
    /// The name of the daemon's socket.
    dynolog_socket: String = "NCCL_KEEL_DYNOLOG_SOCKET", "dynolog", Text("a name");
    /// The directory of dynolog's sockets, spelled as for the daemon. Unset: they are abstract.
    dynolog_dir: Option<String> = "KINETO_IPC_SOCKET_DIR", "", Optional(Text("a path"));
    /// Breaks the process's paths at one training step, and reports how long recovery took.
    drill: bool = "NCCL_KEEL_DRILL", "0", Switch;
    /// The step at which the drill runs.
    drill_step: u64 = "MINIBATCH_HOOK", "50", Int(0, i64::MAX);
}

impl Config {
    /// Reads the process's environment, and logs each variable's warning unless the process has done so before.
    pub fn from_env() -> Result<Self> {
        let (config, variables) = Self::read_env()?;
        for (variable, warning) in &variables.warnings {
            warn_once(variable, warning);
        }
        Ok(config)
    }

    /// As [`Config::from_env`], but leaves the warnings to the plugin's `init`.
    pub fn from_env_quietly() -> Result<Self> {
        Self::read_env().map(|(config, _)| config)
    }

    pub fn from_vars(vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Result<Self> {
        Self::read(&mut Variables::new(vars))
    }

    fn read_env() -> Result<(Self, Variables)> {
        let mut variables = Variables::new(
            std::env::vars_os().map(|(name, text)| (name.display().to_string(), text.display().to_string())),
        );
        let mut config = Self::read(&mut variables)?;
        // A file's name need not be UTF-8.
        if let Some(path) = std::env::var_os("NCCL_IBVERBS_LIB").filter(|path| path.to_str().is_none()) {
            config.verbs_lib = Some(path.into());
        }
        Ok((config, variables))
    }

    pub(crate) fn is_set(&self, variable: &str) -> bool {
        self.values.iter().any(|value| value.variable == variable && value.set)
    }

    /// The text of a number in which NCCL sees no digits, as behind a quote. It takes the default then.
    pub(crate) fn ignored_by_nccl(&self, variable: &str) -> Option<&str> {
        self.given.get(variable).map(String::as_str).filter(|text| nccl_integer(text).is_none())
    }

    /// `NCCL_IB_HCA` as NCCL's own transport takes it: letter for letter.
    pub(crate) fn nccl_hca(&self) -> Option<NameFilter> {
        Some(NameFilter::verbatim(self.given.get("NCCL_IB_HCA")?)).filter(|filter| !filter.is_empty())
    }

    /// `NCCL_SOCKET_IFNAME` as NCCL's own sockets take it: letter for letter, and not at all if it is one byte long.
    pub fn nccl_socket_ifname(&self) -> Option<NameFilter> {
        let text = self.given.get("NCCL_SOCKET_IFNAME").filter(|text| text.len() > 1)?;
        Some(NameFilter::verbatim(text)).filter(|filter| !filter.is_empty())
    }

    /// `NCCL_SOCKET_FAMILY` as NCCL's own sockets take it: only in its exact spelling.
    pub fn nccl_socket_family(&self) -> Option<Family> {
        let text = self.given.get("NCCL_SOCKET_FAMILY")?;
        self.socket_family.filter(|_| matches!(text.as_str(), "AF_INET" | "AF_INET6"))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::from_vars(std::iter::empty::<(&str, &str)>()).expect("each default fits its own grammar")
    }
}
