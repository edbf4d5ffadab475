//! Sends that are not one write, or must wait: their parts queue by lane, and are cut into writes as room comes.

use super::{ChunkLimits, Send, SendCookie, SendQueues, Sender, Write};
use crate::transfer::LINE;
use crate::transfer::credit::{Credit, Ring};
use crate::transfer::imm_data::ImmData;
use crate::transfer::memory::Regions;

/// What is left to post of a send's share on one lane.
pub(super) struct Part {
    send: u8,
    striped: bool,
    offset: u32,
    end: u32,
    written: u32,
    target: u64,
    target_key: u32,
}

impl Sender {
    pub(super) fn plan(&mut self, ring: &Ring, index: u8, credit: &Credit) {
        let send = &mut self.sends[index.into()];
        let striped = self.stripes.is_striped(send.buffer.len);
        (send.parts_left, send.last_poll) = (0, 0);
        let mut offset = 0;
        self.stripes.split(send.buffer.len, |lane, len| {
            let target_key = match lane % usize::from(self.layout.rails) {
                0 => credit.first_key,
                rail => self.format.key(ring, send.sequence, rail),
            };
            let end = offset + len;
            self.lanes[lane].push_back(Part {
                send: index,
                striped,
                offset,
                end,
                written: 0,
                target: credit.address,
                target_key,
            });
            offset = end;
            send.parts_left += 1;
        });
        self.backlog += usize::from(send.parts_left);
    }

    #[inline(never)]
    pub(super) fn post_backlog(&mut self, wire: &mut impl SendQueues, regions: &Regions) {
        while let Some(&index) = self.replays.front() {
            let Some(credit) = self.format.read(wire.ring(), self.sends[index.into()].sequence) else {
                break;
            };
            self.replays.pop_front();
            self.backlog -= 1;
            self.plan(wire.ring(), index, &credit);
        }
        for (lane, parts) in self.lanes.iter_mut().enumerate() {
            while let Some(part) = parts.front_mut().filter(|_| wire.has_room(lane)) {
                let rail = lane % usize::from(self.layout.rails);
                let write = part.cut(&self.sends[part.send.into()], regions, rail, self.cuts);
                wire.write(lane, &write);
                if write.notice.is_some() {
                    parts.pop_front();
                    self.backlog -= 1;
                }
            }
        }
    }
}

impl Part {
    /// Takes the next write off the front. The last one carries the notice.
    fn cut(&mut self, send: &Send, regions: &Regions, rail: usize, cuts: ChunkLimits) -> Write {
        let left = self.end - self.offset;
        let is_last = left < LINE || left <= cuts.longest_with_notice.min(cuts.longest_write);
        let len = if is_last { left } else { cuts.longest_write.min(left / LINE * LINE) };
        // Each full-length write is signalled, so that a long message shows progress.
        let bytes = match (is_last, len == cuts.longest_write) {
            (true, _) => Some(len + self.written % cuts.longest_write),
            (false, true) => Some(len),
            (false, false) => None,
        };
        let region = regions.of(&send.buffer);
        let write = Write {
            source: send.buffer.address + u64::from(self.offset),
            source_key: region.keys[rail],
            on_gpu: region.on_gpu,
            target: self.target.wrapping_add(self.offset.into()),
            target_key: self.target_key,
            len,
            notice: is_last.then(|| ImmData::new(send.sequence, self.striped, self.written)),
            receipt: bytes.map(|bytes| SendCookie { send: self.send, bytes, ends_part: is_last }),
        };
        self.offset += len;
        self.written += len;
        write
    }
}
