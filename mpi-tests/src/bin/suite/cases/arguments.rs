//! Arguments that are wrong or odd. The connection must work afterwards.

use std::ptr;

use anyhow::{Result, ensure};
use keel_driver::abi::{HANDLE_SIZE, PTR_HOST};
use keel_driver::{Code, Raw};

use crate::job::{Job, Message, SMALL, expect_eq};

pub fn junk_handle(job: &Job) -> Result<()> {
    job.with_net(|net| {
        // SAFETY: the handle has its full size.
        let outcome = unsafe { job.table.connect(net.context(), 0, None, &mut [0xff; HANDLE_SIZE]) };
        expect_eq("connect", outcome, (Code::INTERNAL_ERROR, Raw::NULL))
    })
}

pub fn register_null(job: &Job) -> Result<()> {
    job.with_link(|link| {
        // SAFETY: registering does not touch the memory with the CPU.
        let (code, _) = unsafe { job.table.reg_mr(link.raw(), ptr::null_mut(), SMALL, PTR_HOST) };
        ensure!(code != Code::SUCCESS, "a NULL buffer was registered");
        job.transfer_new(link, SMALL, 1)
    })
}

pub fn deregister_null(job: &Job) -> Result<()> {
    job.with_link(|link| {
        // SAFETY: NCCL passes a NULL handle after a failed registration.
        unsafe { job.table.dereg_mr(link.raw(), Raw::NULL) }.check("deregMr")?;
        job.transfer_new(link, SMALL, 1)
    })
}

pub fn nine_receives(job: &Job) -> Result<()> {
    job.with_link(|link| {
        if link.receives() {
            let memory = link.allocate(9 * SMALL)?;
            let data: [_; 9] = std::array::from_fn(|index| memory.as_ptr().wrapping_add(index * SMALL));
            let (tags, handles) = ([0, 1, 2, 3, 4, 5, 6, 7, 8], [memory.handle(); 9]);
            // SAFETY: all nine buffers are registered.
            let (code, _) =
                unsafe { job.table.irecv(link.raw(), 9, &data, &[SMALL; 9], &tags, &handles, Raw::JUNK) };
            expect_eq("irecv", code, Code::INTERNAL_ERROR)?;
        }
        job.barrier()?;
        job.transfer_new(link, SMALL, 1)
    })
}

pub fn close_null(job: &Job) -> Result<()> {
    job.with_net(|_| {
        let table = job.table;
        // SAFETY: NCCL closes NULL after a failed connect or accept.
        let codes = unsafe {
            [table.close_send(Raw::NULL), table.close_recv(Raw::NULL), table.close_listen(Raw::NULL)]
        };
        expect_eq("the three closes", codes, [Code::SUCCESS; 3])
    })
}

pub fn send_longer_than_receive(job: &Job) -> Result<()> {
    job.with_link(|link| {
        let memory = link.allocate(4 * SMALL)?;
        for (tag, room) in [(1, SMALL), (2, 1001), (3, 4 * SMALL)] {
            job.transfer(link, &memory, Message { room, ..Message::whole(4 * SMALL, tag) })?;
        }
        Ok(())
    })
}
