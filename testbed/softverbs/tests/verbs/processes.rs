//! Peers in other processes: running, stopped, killed and forked.

use std::ffi::c_int;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rdma_sys::ibv_qp_state::IBV_QPS_ERR;
use rdma_sys::ibv_wc_status::*;
use softverbs_control::{Fabric, Topology};

use crate::rig::*;

const LEN: usize = 1 << 20;
const ROLE: &str = "SOFTVERBS_TEST_PEER";

/// This test program again, playing the other end of the calling test.
struct Peer {
    child: Child,
    endpoint: Endpoint,
}

impl Peer {
    fn start(fabric: &Fabric, local: Endpoint, role: &str) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
            .envs(fabric.environment())
            .env(ROLE, serde_json::to_string(&(role, local)).unwrap())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { child, endpoint: serde_json::from_str(&line).expect(&line) }
    }

    fn connect(rig: &Rig, role: &str, tuning: Tuning) -> (End, Self) {
        let end = End::open(0, LEN);
        let peer = Self::start(&rig.fabric, end.endpoint(), role);
        assert_eq!(end.connect(peer.endpoint, tuning), 0);
        (end, peer)
    }

    fn stop(&self) {
        let pid = self.child.id() as c_int;
        // SAFETY: the pid is this test's own child, not yet reaped.
        unsafe {
            assert_eq!(
                (libc::kill(pid, libc::SIGSTOP), libc::waitpid(pid, &mut 0, libc::WUNTRACED)),
                (0, pid)
            )
        }
    }

    fn resume(&self) {
        // SAFETY: the pid is this test's own child, not yet reaped.
        unsafe { libc::kill(self.child.id() as c_int, libc::SIGCONT) };
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// In a peer process, plays the role and never returns.
fn play_role_if_peer() {
    let Ok(orders) = std::env::var(ROLE) else { return };
    let (role, parent): (String, Endpoint) = serde_json::from_str(&orders).unwrap();
    let end = End::open(1, LEN);
    assert_eq!((end.connect(parent, LONG_RETRIES), end.post_receive(0)), (0, 0));
    eprintln!("{}", serde_json::to_string(&end.endpoint()).unwrap());
    if role == "echo" {
        end.run(end.notify(parent, end.wait().byte_len));
    } else {
        end.fill(1);
        while end.run(end.write(parent, LEN as u32)) == IBV_WC_SUCCESS {}
    }
    std::process::exit(0);
}

#[test]
fn a_stopped_peer_is_written_to_and_read_from() {
    play_role_if_peer();
    let rig = Rig::infiniband();
    let (end, peer) = Peer::connect(&rig, "echo", LONG_RETRIES);
    peer.stop();
    end.fill(5);
    assert_eq!(end.run(end.notify(peer.endpoint, 70_000)), IBV_WC_SUCCESS);
    end.fill(0);
    assert_eq!((end.run(end.read(peer.endpoint, LEN as u32)), end.count_of(5)), (IBV_WC_SUCCESS, 70_000));
    end.fill(0);
    end.post_receive(0);
    peer.resume();
    assert_eq!((end.wait().byte_len, end.count_of(5)), (70_000, 70_000));
}

#[test]
fn a_killed_peer_does_not_answer_even_an_empty_write() {
    play_role_if_peer();
    let rig = Rig::infiniband();
    let (end, peer) = Peer::connect(&rig, "echo", SHORT_RETRIES);
    let request = end.write(peer.endpoint, 0);
    assert_eq!(end.run(request), IBV_WC_SUCCESS);
    drop(peer);
    assert_eq!(end.run(request), IBV_WC_RETRY_EXC_ERR);
}

#[test]
fn nothing_lands_after_a_fence_whatever_the_writer_is_doing() {
    play_role_if_peer();
    let rig = Rig::infiniband();
    let fences: [fn(End) -> c_int; 3] = [
        |end| end.set_state(IBV_QPS_ERR),
        |end| verb!(ibv_destroy_qp(end.qp) -> c_int),
        |end| verb!(ibv_dereg_mr(end.mr) -> c_int),
    ];
    for round in 0..18 {
        let (end, mut peer) = Peer::connect(&rig, "flood", LONG_RETRIES);
        let view = End { mr: end.register(end.endpoint().address as _, LEN, 0), ..end };
        eventually(|| (view.bytes()[LEN - 1] == 1).then_some(()));
        match round / 3 % 3 {
            0 => peer.stop(),
            1 => peer.child.kill().unwrap(),
            _ => {}
        }
        assert_eq!(fences[round % 3](end), 0);
        view.fill(0);
        peer.resume();
        std::thread::sleep(Duration::from_millis(5));
        assert!(!view.bytes().contains(&1), "round {round}");
    }
}

#[test]
fn a_parent_breaks_its_childs_link() {
    play_role_if_peer();
    let rig = Rig::infiniband();
    let (end, peer) = Peer::connect(&rig, "echo", LONG_RETRIES);
    rig.fabric.link("soft1").lose_sent(softverbs_control::Loss::Data);
    end.post_receive(9);
    assert_eq!((end.run(end.notify(peer.endpoint, 8)), end.stays_quiet()), (IBV_WC_SUCCESS, true));
    rig.fabric.heal();
    assert_eq!(end.wait().wr_id, 9);
}

#[test]
fn a_killed_process_leaves_nothing_after_the_next_run() {
    play_role_if_peer();
    let _rig = Rig::infiniband();
    let fabric = Topology::infiniband(2).start();
    let (folder, peer) = (fabric.sysfs(), Peer::start(&fabric, End::open(0, 8).endpoint(), "echo"));
    drop(fabric);
    assert!(folder.exists(), "the peer is still on the fabric");
    drop(peer);
    drop(Topology::infiniband(1).start());
    eventually(|| (!folder.parent().unwrap().exists()).then_some(()));
}

#[test]
fn a_forked_child_spares_its_parent_and_starts_afresh() {
    let _rig = Rig::infiniband();
    let (a, b) = pair(LONG_RETRIES);
    // SAFETY: no other test runs, and the child ends in `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let worked = std::panic::catch_unwind(|| {
            let (c, d) = pair(LONG_RETRIES);
            (verb!(ibv_destroy_qp(b.qp) -> c_int), c.run(c.write(d.endpoint(), 8)))
                == (libc::EPERM, IBV_WC_SUCCESS)
        });
        // SAFETY: ending the process is always sound.
        unsafe { libc::_exit(c_int::from(!worked.unwrap_or(false))) };
    }
    let mut status = -1;
    // SAFETY: the pid is this test's own child.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((status, a.run(a.write(b.endpoint(), 8))), (0, IBV_WC_SUCCESS));
}

#[test]
fn another_process_writes_gpu_memory_that_needs_a_flush() {
    play_role_if_peer();
    let rig = Rig::infiniband();
    let (host, gpu) = (End::open(0, LEN), rig.softverbs.gpu_buffer_needing_flush(LEN));
    let target = End { mr: host.register(gpu.as_ptr(), LEN, ALL_ACCESS), ..host }.endpoint();
    let peer = Peer::start(&rig.fabric, target, "echo");
    assert_eq!((host.connect(peer.endpoint, LONG_RETRIES), host.post_receive(0)), (0, 0));
    host.fill(3);
    host.post(&[Request { flags: 0, ..host.notify(peer.endpoint, 70_000) }]).unwrap();
    assert_eq!((host.wait().byte_len, gpu.read(69_999, 2)), (70_000, vec![0, 0]));
    let flusher = host.with_new_qp();
    flusher.connect(flusher.endpoint(), LONG_RETRIES);
    assert_eq!((flusher.run(flusher.read(target, 1)), gpu.read(69_999, 2)), (IBV_WC_SUCCESS, vec![3, 0]));
}

#[test]
fn a_new_peer_costs_no_descriptor() {
    play_role_if_peer();
    let rig = Rig::infiniband();
    let end = End::open(0, LEN);
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let peer = Peer::start(&rig.fabric, end.endpoint(), "echo");
    let before = descriptors();
    assert_eq!(
        (end.connect(peer.endpoint, LONG_RETRIES), end.run(end.write(peer.endpoint, 8))),
        (0, IBV_WC_SUCCESS)
    );
    assert!(descriptors() <= before);
}
