//! Sizes, depths and flushes.

use keel_driver::poll_until;
use serial_test::serial;
use softverbs_control::Placement;

use keel_driver::End;
use keel_driver::stream::{self, Stream};

use crate::rig::*;

#[test]
fn a_comm_holds_256_receives_and_256_sends() {
    for width in [1, MAX_RECVS] {
        case().run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Host, 256 * width * 128)?;
            source.fill(0..source.size(), 1);
            let line = |index: usize| index * 128..(index + 1) * 128;
            let mut receives = Vec::new();
            for first in (0..256).map(|group| group * width) {
                let group: Vec<_> =
                    (first..first + width).map(|at| (target.slice(line(at)), at as i32)).collect();
                receives.push(pair.recv.recv_group(&group)?);
            }
            // The receiver tests nothing meanwhile, and the sender nothing before it holds 256.
            for first in (0..width).map(|batch| batch * 256) {
                let send =
                    |at| poll_until("isend", TIMEOUT, || pair.send.isend(source.slice(line(at)), at as i32));
                finish(&(first..first + 256).map(send).collect::<Result<Vec<_>>>()?)?;
            }
            assert_eq!(finish(receives.iter().rev())?, vec![vec![128; width]; 256]);
            target.verify(0..target.size(), 1)
        });
    }
}

#[test]
fn an_empty_message_uses_up_a_receive() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 64)?;
        source.fill(0..64, 1);
        assert_eq!(finish(&begin(&pair, &source, &target, 0)?)?, [[0], [0]]);
        assert!(is_blank(&target, 0..64));
        let nothing = pair.recv.register(&target.part(0..0))?;
        assert_eq!(
            finish(&[pair.recv.recv(nothing.all(), 0)?, pair.send.send(source.slice(0..0), 0)?])?,
            [[0], [0]]
        );
        deliver(&pair, &source, &target, 64, 2)
    });
}

#[test]
fn a_message_is_cut_at_the_smaller_ports_largest() {
    for smaller in [0, 1] {
        case_on(Topology::roce(2).device(smaller, |device| device.max_msg_sz = 4096)).run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Host, 1_000_001)?;
            let work = rig.work_of(|| deliver(&pair, &source, &target, 1_000_001, 1))?;
            assert_eq!(writes_in(&target, &work).iter().map(|(_, write)| write.len).max(), Some(4096));
            Ok(())
        });
    }
}

#[test]
#[serial(cores)]
fn a_message_may_exceed_one_gibibyte() {
    case().run(|_, net| net.pair(0, 1)?.transfer((1 << 30) + 4097, 1));
}

#[test]
fn a_send_longer_than_its_receive_is_cut_with_one_warning() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 4096)?;
        for seed in 0..3 {
            source.fill(0..4096, seed);
            let requests = [pair.recv.recv(target.slice(0..1000), 0)?, pair.send.send(source.all(), 0)?];
            assert_eq!(finish(&requests)?, [[1000], [1000]]);
            target.verify(0..1000, seed)?;
        }
        assert!(is_blank(&target, 1000..4096));
        assert_eq!((count_warnings(&["4096 bytes was cut to the 1000"]), count_warnings(&[])), (1, 1));
        Ok(())
    });
}

#[test]
fn bytes_may_land_in_any_order() {
    case().run(|rig, net| {
        rig.fabric.set_placement(Placement::Torn, 7);
        let fused = net.fuse(&[0, 1])?;
        [2, fused]
            .into_iter()
            .try_for_each(|device| net.pair(device, device)?.stream(Plan::mixed(300, 40_000)).map(drop))
    });
}

#[test]
fn a_flush_costs_nothing_for_host_memory_or_when_it_is_off() {
    for (memory, disabled) in [(Memory::Host, 0), (Memory::Gpu, 1)] {
        case().set("NCCL_GDR_FLUSH_DISABLE", disabled).run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, memory, 64)?;
            finish(&begin(&pair, &source, &target, 64)?)?;
            assert!(pair.recv.iflush(&[target.all()])?.is_none());
            assert_eq!(rig.verbs.live().qps, 2);
            Ok(())
        });
    }
}

#[test]
fn what_a_closed_peer_sent_still_arrives_and_can_be_flushed() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        rig.fabric.link("soft0").set_delay(std::time::Duration::from_millis(20));
        source.fill(0..4096, 1);
        let [_untested, receive] = begin(&pair, &source, &target, 4096)?;
        let unanswered = pair.recv.recv(target.all(), 0)?;
        drop(source);
        pair.send.close()?;
        refused(unanswered.wait_for(TIMEOUT), Code::REMOTE_ERROR, &["the peer has closed"]);
        assert_eq!(*receive.wait_for(TIMEOUT)?, [4096]);
        finish(&pair.recv.iflush(&[target.all()])?)?;
        target.verify(0..4096, 1)
    });
}

/// NCCL 2.21 to 2.23 advance the pointer into a registered buffer, and keep the old size.
#[test]
fn a_flush_may_be_given_a_size_that_passes_the_end_of_its_registration() {
    case().version(8).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        source.fill(0..4096, 1);
        finish(&begin(&pair, &source, &target, 4096)?)?;
        // SAFETY: the first byte is registered, and a flush reads no other.
        unsafe {
            let (data, handles) = ([target.as_ptr().add(4000)], [target.handle()]);
            let (code, flush) = net.table().iflush(pair.recv.raw(), 1, &data, &[4096], &handles);
            code.check("iflush")?;
            eventually("the flush", || net.table().test(flush, None) == (Code::SUCCESS, 1));
        }
        target.verify(0..4096, 1)
    });
}

#[test]
fn a_guarded_stream_finds_a_write_to_a_buffer_whose_receive_is_done() {
    case().run(|_, net| {
        let pair = net.pair(0, 1)?;
        let plan = Plan { is_grouped: true, is_guarded: true, min_size: 1, ..Plan::mixed(100, 9000) };
        let ring = Buffer::new(plan.ring_size());
        let mut receiver = Stream::in_memory(End::Recv(pair.recv.clone()), plan, pair.recv.register(&ring)?);
        let mut sender = Stream::new(End::Send(pair.send), plan)?;
        stream::run(&mut [&mut receiver, &mut sender], TIMEOUT)?;

        ring.write(0, &[!ring.read(0..1)[0]]);
        [&mut receiver, &mut sender].into_iter().for_each(|end| end.end_at(200));
        let error = stream::run(&mut [&mut receiver, &mut sender], TIMEOUT).unwrap_err();
        assert!(error.to_string().contains("written after its receive was done"), "{error}");
        Ok(())
    });
}
