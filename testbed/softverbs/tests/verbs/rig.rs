//! Verbs objects for the tests, one test at a time because counts and faults are per process.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdma_sys::*;
use softverbs_control::{Fabric, Softverbs, Topology};

pub const TIMEOUT: Duration = Duration::from_secs(20);
pub const ALL_ACCESS: u32 = 7;
pub const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
pub const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
pub const DEPTH: u32 = 8;
const PSN: u32 = 0xff_fffe;

/// Calls an exported verb, whose C signature the arguments and the result's type spell out.
macro_rules! verb {
    ($name:ident($($argument:expr),*) -> $result:ty) => {{
        let library = softverbs_control::Softverbs::load().library();
        // SAFETY: each use gives the verb's own signature and live objects.
        unsafe {
            library
                .get::<unsafe extern "C" fn($($crate::rig::verb!(@infer $argument)),*) -> $result>(stringify!($name).as_bytes())
                .unwrap()($($argument),*)
        }
    }};
    (@infer $argument:expr) => { _ };
}
pub(crate) use verb;

pub fn zeroed<T>() -> T {
    // SAFETY: used only for C structures of integers and pointers.
    unsafe { std::mem::zeroed() }
}

pub fn peek<'a, T>(object: *mut T) -> &'a T {
    // SAFETY: the tests look only at live objects.
    unsafe { object.as_ref() }.unwrap_or_else(|| panic!("the verb failed with errno {}", errno()))
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(started.elapsed() < TIMEOUT, "hung");
        std::thread::yield_now();
    }
}

pub struct Rig {
    pub fabric: Fabric,
    pub softverbs: Softverbs,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new(topology: Topology) -> Self {
        static SERIAL: Mutex<()> = Mutex::new(());
        let _turn = SERIAL.lock().unwrap_or_else(PoisonError::into_inner);
        let fabric = topology.start();
        let softverbs = fabric.enter();
        softverbs.clear_faults();
        Self { fabric, softverbs, _turn }
    }

    pub fn infiniband() -> Self {
        Self::new(Topology::infiniband(2))
    }
}

pub fn devices() -> Vec<(String, *mut ibv_device)> {
    let mut count: c_int = 0;
    let list = verb!(ibv_get_device_list(&raw mut count) -> *mut *mut ibv_device);
    let named = |device| (text(verb!(ibv_get_device_name(device) -> *const libc::c_char)), device);
    let devices = (0..count as usize).map(|index| named(*peek(list.wrapping_add(index)))).collect();
    verb!(ibv_free_device_list(list) -> ());
    devices
}

pub fn text(string: *const libc::c_char) -> String {
    // SAFETY: the library's names are C strings.
    unsafe { CStr::from_ptr(string) }.to_str().unwrap().into()
}

/// What one end tells the other.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Endpoint {
    pub qpn: u32,
    pub lid: u16,
    pub gid: [u8; 16],
    pub address: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
pub struct Tuning {
    pub timeout: u8,
    pub rnr_retry: u8,
    pub mtu: u32,
    pub sq_psn: u32,
    pub gid_index: u8,
    pub flow_label: u32,
}

/// Never gives up.
pub const LONG_RETRIES: Tuning =
    Tuning { timeout: 0, rnr_retry: 7, mtu: ibv_mtu::IBV_MTU_4096, sq_psn: PSN, gid_index: 3, flow_label: 0 };
/// Gives up after 8 tries of about a millisecond.
pub const SHORT_RETRIES: Tuning = Tuning { timeout: 8, rnr_retry: 1, ..LONG_RETRIES };

#[derive(Clone, Copy)]
pub struct Request {
    pub opcode: u32,
    pub flags: u32,
    pub local: ibv_sge,
    pub address: u64,
    pub rkey: u32,
}

/// One end of a connection, with a registered buffer. Nothing is destroyed unless a test does it.
#[derive(Clone, Copy)]
pub struct End {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub cq: *mut ibv_cq,
    pub qp: *mut ibv_qp,
    pub mr: *mut ibv_mr,
}

/// Devices 0 and 1, connected. The first end's buffer is full of ones.
pub fn pair(tuning: Tuning) -> (End, End) {
    let (a, b) = (End::open(0, 8192), End::open(1, 8192));
    a.fill(1);
    assert_eq!((a.connect(b.endpoint(), tuning), b.connect(a.endpoint(), LONG_RETRIES)), (0, 0));
    (a, b)
}

impl End {
    pub fn open(device: usize, len: usize) -> Self {
        let context = verb!(ibv_open_device(devices()[device].1) -> *mut ibv_context);
        let pd = verb!(ibv_alloc_pd(context) -> *mut ibv_pd);
        let end = Self { context, pd, cq: ptr::null_mut(), qp: ptr::null_mut(), mr: ptr::null_mut() };
        let buffer = vec![0u8; len].leak().as_mut_ptr();
        Self { cq: end.create_cq(2 * DEPTH), mr: end.register(buffer, len, ALL_ACCESS), ..end }.with_new_qp()
    }

    pub fn create_cq(self, entries: u32) -> *mut ibv_cq {
        verb!(ibv_create_cq(self.context, entries, 0usize, 0usize, 0) -> *mut ibv_cq)
    }

    pub fn register(self, address: *mut u8, len: usize, access: u32) -> *mut ibv_mr {
        verb!(ibv_reg_mr(self.pd, address, len, access) -> *mut ibv_mr)
    }

    pub fn create_qp(self, depth: u32, max_inline_data: u32) -> *mut ibv_qp {
        let cap = ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data,
        };
        let qp_type = ibv_qp_type::IBV_QPT_RC;
        let init = ibv_qp_init_attr { send_cq: self.cq, recv_cq: self.cq, cap, qp_type, ..zeroed() };
        verb!(ibv_create_qp(self.pd, &raw const init) -> *mut ibv_qp)
    }

    pub fn with_new_qp(self) -> Self {
        Self { qp: self.create_qp(DEPTH, 64), ..self }
    }

    pub fn port(self) -> ibv_port_attr {
        let mut port: ibv_port_attr = zeroed();
        assert_eq!(verb!(ibv_query_port(self.context, 1u8, &raw mut port) -> c_int), 0);
        port
    }

    pub fn endpoint(self) -> Endpoint {
        let mut gid = [0u8; 16];
        assert_eq!(
            verb!(ibv_query_gid(self.context, 1u8, c_int::from(LONG_RETRIES.gid_index), &raw mut gid) -> c_int),
            0
        );
        let mr = peek(self.mr);
        Endpoint {
            qpn: peek(self.qp).qp_num,
            lid: self.port().lid,
            gid,
            address: mr.addr as u64,
            rkey: mr.rkey,
        }
    }

    pub fn modify(self, attributes: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> c_int {
        verb!(ibv_modify_qp(self.qp, ptr::from_ref(attributes), mask.0 | 1) -> c_int)
    }

    pub fn set_state(self, qp_state: u32) -> c_int {
        self.modify(&ibv_qp_attr { qp_state, ..zeroed() }, ibv_qp_attr_mask(0))
    }

    /// Returns the first error on the way to RTS.
    pub fn connect(self, peer: Endpoint, tuning: Tuning) -> c_int {
        use ibv_qp_attr_mask as M;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            sgid_index: tuning.gid_index,
            flow_label: tuning.flow_label,
            ..zeroed()
        };
        let is_global = u8::from(self.port().lid == 0);
        let mut attributes = ibv_qp_attr {
            port_num: 1,
            qp_access_flags: ALL_ACCESS,
            path_mtu: tuning.mtu,
            dest_qp_num: peer.qpn,
            rq_psn: PSN,
            sq_psn: tuning.sq_psn,
            min_rnr_timer: 12,
            timeout: tuning.timeout,
            retry_cnt: 7,
            rnr_retry: tuning.rnr_retry,
            ah_attr: ibv_ah_attr { grh, dlid: peer.lid, sl: 5, is_global, port_num: 1, ..zeroed() },
            ..zeroed()
        };
        let path = M::IBV_QP_AV | M::IBV_QP_PATH_MTU | M::IBV_QP_DEST_QPN;
        let retries = M::IBV_QP_TIMEOUT | M::IBV_QP_RETRY_CNT | M::IBV_QP_RNR_RETRY;
        let masks = [
            M::IBV_QP_PKEY_INDEX | M::IBV_QP_PORT | M::IBV_QP_ACCESS_FLAGS,
            path | M::IBV_QP_RQ_PSN | M::IBV_QP_MAX_DEST_RD_ATOMIC | M::IBV_QP_MIN_RNR_TIMER,
            retries | M::IBV_QP_SQ_PSN | M::IBV_QP_MAX_QP_RD_ATOMIC,
        ];
        let mut results = masks.into_iter().map(|mask| {
            attributes.qp_state += 1;
            self.modify(&attributes, mask)
        });
        results.find(|&result| result != 0).unwrap_or(0)
    }

    /// A signalled write from the start of this end's buffer to the start of the peer's.
    pub fn write(self, peer: Endpoint, length: u32) -> Request {
        let local = ibv_sge { addr: peek(self.mr).addr as u64, length, lkey: peek(self.mr).lkey };
        let opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
        Request { opcode, flags: SIGNALLED, local, address: peer.address, rkey: peer.rkey }
    }

    pub fn notify(self, peer: Endpoint, length: u32) -> Request {
        Request { opcode: ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM, ..self.write(peer, length) }
    }

    pub fn read(self, peer: Endpoint, length: u32) -> Request {
        Request { opcode: ibv_wr_opcode::IBV_WR_RDMA_READ, ..self.write(peer, length) }
    }

    /// Posts one chain, with positions as ids and immediates. A failure gives the errno and the position.
    pub fn post(self, requests: &[Request]) -> Result<(), (c_int, u64)> {
        let mut chain: Vec<ibv_send_wr> = requests.iter().map(|_| zeroed()).collect();
        let first = chain.as_mut_ptr();
        for (index, (wr, request)) in chain.iter_mut().zip(requests).enumerate() {
            wr.wr_id = index as u64;
            wr.next =
                if index + 1 < requests.len() { first.wrapping_add(index + 1) } else { ptr::null_mut() };
            (wr.sg_list, wr.num_sge) = (ptr::from_ref(&request.local).cast_mut(), 1);
            (wr.opcode, wr.send_flags) = (request.opcode, request.flags);
            wr.imm_data_invalidated_rkey_union.imm_data = index as u32;
            wr.wr.rdma = rdma_t { remote_addr: request.address, rkey: request.rkey };
        }
        let mut bad = ptr::null_mut();
        // SAFETY: the QP is live and the chain outlasts the call.
        let result = unsafe { ibv_post_send(self.qp, first, &mut bad) };
        if result == 0 { Ok(()) } else { Err((result, peek(bad).wr_id)) }
    }

    /// Posts a request and returns the status of the next completion.
    pub fn run(self, request: Request) -> u32 {
        self.post(&[request]).unwrap();
        self.wait().status
    }

    pub fn post_receive(self, wr_id: u64) -> c_int {
        // SAFETY: the QP is live.
        unsafe { ibv_post_recv(self.qp, &mut ibv_recv_wr { wr_id, ..zeroed() }, &mut ptr::null_mut()) }
    }

    pub fn try_poll(self) -> Result<Option<ibv_wc>, c_int> {
        let mut completion = zeroed();
        // SAFETY: the CQ is live and there is room for one completion.
        let count = unsafe { ibv_poll_cq(self.cq, 1, &mut completion) };
        if count < 0 { Err(count) } else { Ok((count == 1).then_some(completion)) }
    }

    pub fn wait(self) -> ibv_wc {
        eventually(|| self.try_poll().unwrap())
    }

    pub fn stays_quiet(self) -> bool {
        std::thread::sleep(Duration::from_millis(20));
        self.try_poll().unwrap().is_none()
    }

    /// Waits for an event on the descriptor, acknowledges it, and returns its element and type.
    pub fn event(self) -> (usize, u32) {
        let mut watched = libc::pollfd { fd: peek(self.context).async_fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: one valid entry is passed.
        assert_eq!(unsafe { libc::poll(&mut watched, 1, TIMEOUT.as_millis() as c_int) }, 1);
        let mut event = [0usize; 2];
        assert_eq!(verb!(ibv_get_async_event(self.context, &raw mut event) -> c_int), 0);
        verb!(ibv_ack_async_event(&raw mut event) -> ());
        (event[0], event[1] as u32)
    }

    pub fn fill(self, byte: u8) {
        // SAFETY: the buffer is leaked, and has the MR's length.
        unsafe { peek(self.mr).addr.write_bytes(byte, peek(self.mr).length) }
    }

    pub fn bytes(self) -> Vec<u8> {
        // SAFETY: as in `fill`.
        unsafe { std::slice::from_raw_parts(peek(self.mr).addr.cast(), peek(self.mr).length) }.to_vec()
    }

    pub fn count_of(self, byte: u8) -> usize {
        self.bytes().into_iter().filter(|&other| other == byte).count()
    }
}
