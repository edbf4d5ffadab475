//! This process's place on one fabric. It lasts as long as the process, and owns the verbs objects.

pub mod cq;
pub mod device;
mod ecmp;
mod engine;
pub mod memory;
pub mod process;
pub mod qp;
pub mod reset;
mod route;
mod shaping;
mod transition;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::IntoRawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use softverbs_control::dir::FabricDir;
use softverbs_control::shared::{MAX_MEMBERS, SharedState, map_file};
use softverbs_control::{Port, Topology};

use self::device::{Context, Nic};
use self::memory::Mr;
use self::process::Process;
use self::qp::Qp;
use crate::arena::{Arena, Indices, MAX_CQS, MAX_MRS, MAX_QPS, Rings, anonymous_file};
use crate::lock;
use crate::peer::Peer;
use crate::random::hash;

pub struct Node {
    pub process: &'static Process,
    pub dir: &'static FabricDir,
    /// By port id.
    pub ports: Vec<&'static Port>,
    /// The member number.
    pub number: u32,
    pub local: Arc<Peer>,
    pub objects: Mutex<Objects>,
    /// QPs whose work the engine must try again.
    pub held: Mutex<Vec<Weak<Qp>>>,
    nics: OnceLock<Vec<Nic>>,
    peers: Mutex<HashMap<u32, Arc<Peer>>>,
    handles: AtomicU32,
}

/// The live objects, by handle, and the free parts of the arena.
#[derive(Default)]
pub struct Objects {
    pub contexts: Vec<Arc<Context>>,
    pub qps: BTreeMap<u32, Arc<Qp>>,
    pub mrs: BTreeMap<u32, Arc<Mr>>,
    /// Those of `mrs` whose writes wait for a flush.
    pub mrs_needing_flush: BTreeMap<u32, Arc<Mr>>,
    pub qp_indices: Indices<MAX_QPS>,
    pub cq_indices: Indices<MAX_CQS>,
    pub mr_indices: Indices<MAX_MRS>,
    pub rings: Rings,
}

impl Node {
    pub fn join(process: &'static Process, topology: Topology) -> io::Result<&'static Self> {
        let dir: &'static FabricDir = Box::leak(Box::new(FabricDir::open(topology)?));
        let file = anonymous_file(c"softverbs-arena", size_of::<Arena>())?;
        let arena = map_file(&file, size_of::<Arena>())?;
        // Peers open the arena through this descriptor, so it is never closed.
        let arena_fd = file.into_raw_fd() as u32;
        // Yama lets only ancestors write to a process unless it asks. Without Yama this fails harmlessly.
        // SAFETY: the call takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
        engine::start(dir.shared(), move || {
            let shared = dir.shared();
            let (number, identity) = (0..MAX_MEMBERS)
                .map(|_| shared.next_member.fetch_add(1, Relaxed) as usize % MAX_MEMBERS)
                .filter(|&number| number != 0)
                .find_map(|number| Some((number, shared.members[number].claim(arena_fd)?)))?;
            Some(Self::new(
                process,
                dir,
                number as u32,
                Peer::local(&shared.members[number], identity, arena),
            ))
        })
    }

    fn new(process: &'static Process, dir: &'static FabricDir, number: u32, local: Peer) -> &'static Self {
        let local = Arc::new(local);
        let node: &'static Self = Box::leak(Box::new(Self {
            process,
            dir,
            ports: dir.topology.ports().map(|(_, _, port)| port).collect(),
            number,
            peers: Mutex::new(HashMap::from([(number, local.clone())])),
            local,
            objects: Mutex::default(),
            held: Mutex::default(),
            nics: OnceLock::new(),
            handles: AtomicU32::new(1),
        }));
        node.nics
            .get_or_init(|| (0..dir.topology.devices.len()).map(|index| Nic::new(node, index)).collect());
        node
    }

    pub fn nics(&self) -> &[Nic] {
        self.nics.get().map_or(&[], Vec::as_slice)
    }

    pub fn shared(&self) -> &'static SharedState {
        self.dir.shared()
    }

    pub fn arena(&self) -> &Arena {
        self.local.arena()
    }

    /// A number that no other object of this node has had.
    pub fn new_handle(&self) -> u32 {
        self.handles.fetch_add(1, Relaxed)
    }

    /// The number of the QP with this index. Among spines the numbers start where the seed says.
    pub fn qp_number(&self, index: u32) -> u32 {
        let Topology { spines, seed, .. } = self.dir.topology;
        let first = if spines == 0 { 0 } else { hash(&[seed, self.number.into()]) as u32 };
        self.number * MAX_QPS as u32 + first.wrapping_add(index) % MAX_QPS as u32
    }

    pub fn qp_index(&self, qpn: u32) -> u32 {
        qpn.wrapping_sub(self.qp_number(0)) % MAX_QPS as u32
    }

    /// The live process that hands out this QP number.
    pub fn owner_of(&self, qpn: u32) -> Option<Arc<Peer>> {
        let number = qpn / MAX_QPS as u32;
        let mut peers = lock(&self.peers);
        peers.retain(|_, peer| peer.is_alive());
        if let Some(peer) = peers.get(&number) {
            return Some(peer.clone());
        }
        let peer = Arc::new(Peer::remote(self.shared().members.get(number as usize)?)?);
        peers.insert(number, peer.clone());
        Some(peer)
    }

    /// A snapshot, because a QP's lock is taken before the table's.
    pub fn qps(&self) -> Vec<Arc<Qp>> {
        lock(&self.objects).qps.values().cloned().collect()
    }
}
