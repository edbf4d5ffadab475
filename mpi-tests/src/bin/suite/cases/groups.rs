//! Grouped receives, matched by tag.

use anyhow::{Context, Result};
use keel_driver::End;
use keel_driver::Registration;

use crate::job::{Job, expect_eq, finish, prepare, wait};

const SIZES: [usize; 8] = [1, 64, 256, 1024, 4096, 16384, 65536, 131072];
const BATCHES: usize = 255;

/// The order in which one side posts the eight messages.
type Order = [usize; 8];

pub fn in_order(job: &Job) -> Result<()> {
    let order = std::array::from_fn(|message| message);
    batches(job, order, order)
}

pub fn shuffled(job: &Job) -> Result<()> {
    batches(job, [6, 2, 0, 7, 3, 5, 1, 4], [4, 7, 1, 3, 0, 6, 5, 2])
}

/// Each batch has its own tags, and its own eight registrations on each side.
fn batches(job: &Job, receive_order: Order, send_order: Order) -> Result<()> {
    job.with_link(|link| {
        let order = if link.receives() { receive_order } else { send_order };
        let batch = |batch: usize| {
            let mut messages = Vec::new();
            for message in order {
                let tag = (batch * SIZES.len() + message) as i32;
                messages.push((prepare(link, SIZES[message], tag as u64)?, tag));
            }
            let group: Vec<_> = messages.iter().map(|(memory, tag)| (memory.all(), *tag)).collect();
            if let End::Recv(comm) = &link.end {
                let sizes = wait(&comm.recv_group(&group)?)?;
                expect_eq("the sizes", &sizes[..], &order.map(|message| SIZES[message]))?;
                for (memory, tag) in &messages {
                    memory.verify(0..memory.size(), *tag as u64)?;
                }
            } else {
                let sends = group.iter().map(|&(slice, tag)| link.post(slice, tag));
                for (request, (memory, tag)) in sends.collect::<Result<Vec<_>, _>>()?.iter().zip(&messages) {
                    finish(link, request, memory, *tag as u64)?;
                }
            }
            messages.into_iter().map(|(memory, _)| memory).try_for_each(Registration::deregister)?;
            job.barrier()
        };
        (0..BATCHES).try_for_each(|number| batch(number).with_context(|| format!("batch {number}")))
    })
}
