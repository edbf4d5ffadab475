//! Bad arguments get a code and a message, and harm no connection.

use std::ptr::null_mut;

use keel_driver::abi::HANDLE_SIZE;
use keel_driver::{Table, pattern};

use crate::rig::*;

const BAD: Code = Code::INVALID_ARGUMENT;
/// Where a handle has its protocol version and its token.
const VERSION_AT: usize = 8;
const TOKEN_AT: usize = 32;

/// Runs `misuse` in a table of each size width, while a message is open on the connection that it is given.
fn beside_traffic(misuse: impl Fn(&Rig, &Net, Table, &Pair) -> Result<()>) {
    for version in [8, 12] {
        case().version(version).run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Host, 4096)?;
            source.fill(0..4096, 1);
            let open = begin(&pair, &source, &target, 4096)?;
            misuse(rig, net, net.table(), &pair)?;
            assert_eq!(finish(&open)?, [[4096], [4096]]);
            target.verify(0..4096, 1)?;
            pair.transfer(4096, 2)?;
            net.pair(0, 1)?.transfer(4096, 3)
        });
    }
}

#[test]
fn a_garbage_or_foreign_handle() {
    beside_traffic(|_, net, _, _| {
        let (mut garbage, mut foreign) = ([0; HANDLE_SIZE], [0; HANDLE_SIZE]);
        pattern::fill(&mut garbage, 1);
        // NCCL's own begins with a `sockaddr_in`.
        foreign[..8].copy_from_slice(&[libc::AF_INET as u8, 0, 0, 0, 127, 0, 0, 1]);
        for (handle, cause) in
            [([0; HANDLE_SIZE], "garbage"), (garbage, "garbage"), (foreign, "NCCL's own transport")]
        {
            refused(net.connect(0, handle), Code::INTERNAL_ERROR, &[cause, "fell back", "NCCL_NET=keel"]);
        }
        Ok(())
    });
}

#[test]
fn another_protocol_version() {
    beside_traffic(|_, net, _, _| {
        let listener = net.listen(0)?;
        let mut handle = listener.handle();
        handle[VERSION_AT] = 99;
        refused(net.connect(0, handle), Code::INVALID_USAGE, &["protocol version 99", "same release"]);
        Ok(())
    });
}

#[test]
fn a_wrong_token_leaves_the_listener_usable() {
    beside_traffic(|_, net, _, _| {
        let listener = net.listen(0)?;
        let mut handle = listener.handle();
        handle[TOKEN_AT] ^= 1;
        refused(net.connect(0, handle), Code::REMOTE_ERROR, &["token"]);
        assert!(listener.try_accept()?.is_none());
        Pair { send: net.connect(0, listener.handle())?, recv: listener.accept()? }.transfer(64, 1)
    });
}

#[test]
fn the_handle_of_a_closed_listener() {
    beside_traffic(|_, net, _, _| {
        let handle = net.listen(0)?.handle();
        refused(net.connect(0, handle), Code::REMOTE_ERROR, &["listener was closed"]);
        Ok(())
    });
}

#[test]
fn a_device_out_of_range() {
    beside_traffic(|_, net, _, _| {
        let listener = net.listen(0)?;
        for device in [-1, 4, i32::MAX] {
            let cause = [&format!("device {device} is out of range"), "0 to 3"];
            refused(net.properties(device), BAD, &cause);
            refused(net.listen(device), BAD, &cause);
            refused(net.connect(device, listener.handle()), BAD, &cause);
        }
        Ok(())
    });
}

#[test]
fn null_pointers() {
    beside_traffic(|_, net, table, pair| {
        let (source, target) = (pair.send.allocate(64)?, pair.recv.allocate(64)?);
        let (send, recv, handles) = (pair.send.raw(), pair.recv.raw(), [target.handle()]);
        // SAFETY: Keel checks each of these.
        unsafe {
            rejected(table.reg_mr(send, null_mut(), 64, PTR_HOST), BAD, &["NULL buffer"]);
            rejected(table.isend(send, null_mut(), 64, 0, source.handle()), BAD, &["buffer is NULL"]);
            rejected(
                table.irecv(recv, 1, &[null_mut()], &[64], &[0], &handles, Raw::JUNK),
                BAD,
                &["buffer is NULL"],
            );
            rejected(table.iflush(recv, 1, &[null_mut()], &[64], &handles), BAD, &["buffer is NULL"]);
            rejected(table.isend(send, source.as_ptr(), 64, 0, Raw::NULL), BAD, &["not registered"]);
            rejected(
                table.isend(Raw::NULL, source.as_ptr(), 64, 0, source.handle()),
                BAD,
                &["NULL or stale"],
            );
            rejected(table.listen(net.context(), 0, null_mut()), BAD, &["`handle` is NULL"]);
            rejected(table.connect(net.context(), 0, None, null_mut()), BAD, &["`handle` is NULL"]);
            rejected(table.accept(Raw::NULL), BAD, &["listen comm"]);
            refused(table.test(Raw::NULL, None).0.check("test"), BAD, &["request"]);
        }
        Ok(())
    });
}

#[test]
fn a_group_that_is_too_wide_or_empty() {
    beside_traffic(|_, _, table, pair| {
        let (target, recv) = (pair.recv.allocate(64)?, pair.recv.raw());
        let (data, handles) = ([target.as_ptr(); 9], [target.handle(); 9]);
        // SAFETY: Keel checks the count.
        unsafe {
            for count in [9, 0, -1] {
                let posted = table.irecv(recv, count, &data, &[8; 9], &[0; 9], &handles, Raw::JUNK);
                rejected(posted, Code::INTERNAL_ERROR, &[&format!("{count} buffers"), "1 to 8"]);
            }
            rejected(table.iflush(recv, 9, &data, &[8; 9], &handles), Code::INTERNAL_ERROR, &["9 buffers"]);
        }
        Ok(())
    });
}

#[test]
fn a_buffer_outside_its_registration() {
    beside_traffic(|_, _, table, pair| {
        let memory = Buffer::new(4096);
        let part = memory.part(1000..2000);
        let (source, target) = (pair.send.register(&part)?, pair.recv.register(&part)?);
        let (send, recv, handles) = (pair.send.raw(), pair.recv.raw(), [target.handle(); 2]);
        let cause = ["outside its registration of 1000 bytes"];
        // SAFETY: Keel checks the ranges.
        unsafe {
            for (offset, size) in [(999, 10), (1000, 1001), (1999, 2), (3000, 1)] {
                // The good buffer before it must not be posted either.
                let (data, sizes) = ([part.as_ptr(), memory.as_ptr().add(offset)], [8, size]);
                rejected(table.isend(send, data[1], size, 0, source.handle()), BAD, &cause);
                rejected(table.irecv(recv, 2, &data, &sizes, &[0, 1], &handles, Raw::JUNK), BAD, &cause);
            }
            rejected(table.iflush(recv, 1, &[memory.as_ptr()], &[8], &handles), BAD, &cause);
            rejected(table.isend(send, part.as_ptr(), usize::MAX, 0, source.handle()), BAD, &["size of -1"]);
            rejected(
                table.isend(send, part.as_ptr(), 8, 0, target.handle()),
                BAD,
                &["not registered on this"],
            );
        }
        Ok(())
    });
}

#[test]
fn a_bad_registration() {
    beside_traffic(|rig, _, table, pair| {
        let (gpu, comm) = (rig.verbs.gpu_buffer(4096), pair.recv.raw());
        // SAFETY: Keel checks the type and the descriptor.
        unsafe {
            rejected(table.reg_mr(comm, gpu.as_ptr(), 4096, 77), BAD, &["memory type 77"]);
            rejected(
                table.reg_mr_dma_buf(comm, gpu.as_ptr(), 4096, PTR_CUDA, 0, 1 << 20),
                BAD,
                &["not open"],
            );
        }
        Ok(())
    });
}

#[test]
fn stale_comms_stay_stale_when_their_place_is_reused() {
    beside_traffic(|_, net, table, _| {
        let (old, listener) = (net.pair(0, 1)?, net.listen(0)?);
        let (send, recv, listen) = (old.send.raw(), old.recv.raw(), listener.raw());
        old.close().and(listener.close())?;
        let (heir, _listener) = (net.pair(0, 1)?, net.listen(0)?);
        let source = heir.send.allocate(64)?;
        // SAFETY: Keel's handles carry a generation.
        unsafe {
            for comm in [send, recv, Raw::JUNK] {
                refused(table.close_send(comm).check("closeSend"), BAD, &["stale"]);
                refused(table.close_recv(comm).check("closeRecv"), BAD, &["stale"]);
                rejected(table.reg_mr(comm, source.as_ptr(), 64, PTR_HOST), BAD, &["stale"]);
                rejected(table.isend(comm, source.as_ptr(), 64, 0, source.handle()), BAD, &["stale"]);
                refused(table.dereg_mr(comm, source.handle()).check("deregMr"), BAD, &["stale"]);
            }
            refused(table.close_listen(listen).check("closeListen"), BAD, &["stale"]);
            rejected(table.accept(listen), BAD, &["stale"]);
        }
        heir.transfer(64, 1)
    });
}

#[test]
fn stale_memory_handles_and_requests() {
    beside_traffic(|rig, net, table, _| {
        let pair = net.pair(0, 1)?;
        let stale = pair.send.allocate(64)?.handle();
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 64)?;
        // SAFETY: Keel's handles carry a generation.
        unsafe {
            refused(table.dereg_mr(pair.send.raw(), stale).check("deregMr"), BAD, &["already released"]);
            rejected(table.isend(pair.send.raw(), source.as_ptr(), 64, 0, stale), BAD, &["already released"]);
        }
        let mut done = Vec::from(begin(&pair, &source, &target, 64)?);
        done.extend(pair.recv.iflush(&[target.all()])?);
        finish(&done)?;
        let heirs = begin(&pair, &source, &target, 64)?;
        done.iter().for_each(|request| refused(request.test(), BAD, &["already reported done"]));
        finish(&heirs)?;

        let orphan = pair.recv.recv(target.all(), 0)?;
        pair.close()?;
        refused(orphan.test(), BAD, &["stale"]);
        Ok(())
    });
}

#[test]
fn the_wrong_end_of_a_connection() {
    beside_traffic(|_, _, table, pair| {
        let (source, target) = (pair.send.allocate(64)?, pair.recv.allocate(64)?);
        let (send, recv, data) = (pair.send.raw(), pair.recv.raw(), [source.as_ptr()]);
        // SAFETY: Keel checks the kind of a comm.
        unsafe {
            rejected(table.isend(recv, target.as_ptr(), 64, 0, target.handle()), BAD, &["receive comm"]);
            rejected(
                table.irecv(send, 1, &data, &[64], &[0], &[source.handle()], Raw::JUNK),
                BAD,
                &["send comm"],
            );
            refused(table.close_recv(send).check("closeRecv"), BAD, &["mixed up"]);
            refused(table.close_send(source.handle()).check("closeSend"), BAD, &["stale"]);
        }
        Ok(())
    });
}

#[test]
fn a_stale_context_and_calls_before_init() {
    case().run_bare(|rig| {
        let table = Keel::load().table(rig.version);
        assert_eq!(table.devices(), (Code::INVALID_USAGE, 0));
        let (net, stale) = (rig.open()?, rig.open()?.context());
        // SAFETY: Keel checks contexts.
        unsafe {
            refused(table.finalize(stale).check("finalize"), BAD, &["already finalized"]);
            rejected(table.listen(stale, 0, &mut [0; HANDLE_SIZE]), BAD, &["already finalized"]);
        }
        net.pair(0, 1)?.transfer(64, 1)
    });
}

#[test]
fn a_bad_send_is_refused_while_good_ones_wait_for_credit() {
    case().run(|_, net| {
        let pair = net.pair(0, 1)?;
        // An empty ring looks as if the very first credit may have come.
        pair.transfer(8, 1)?;
        let source = pair.send.allocate(64)?;
        for _ in 0..200 {
            assert!(
                pair.send.isend(source.all(), 0)?.is_none() && pair.send.isend(source.all(), 0)?.is_none()
            );
            // SAFETY: Keel checks the range.
            let outcome =
                unsafe { net.table().isend(pair.send.raw(), std::ptr::null_mut(), 8, 0, source.handle()) };
            rejected(outcome, BAD, &["the buffer is NULL"]);
        }
        Ok(())
    });
}
