//! What a run is given: the messages, the parameters of its epochs, and its faults.

use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::transfer::{LINE, MAX_GROUP, MAX_RAILS, QpLayout, WINDOW};

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub tag: i32,
    pub len: u32,
    pub capacity: u32,
}

impl Message {
    pub fn size(&self) -> u32 {
        self.len.min(self.capacity)
    }
}

/// Messages are numbered in the order of their receive buffers.
pub struct Workload {
    pub messages: Vec<Message>,
    pub groups: Vec<Range<usize>>,
    pub payloads: Vec<Vec<u8>>,
    /// The most receives that are open at once.
    pub depth: usize,
}

impl Workload {
    pub fn new(receives: &[Vec<Message>], depth: usize) -> Self {
        let messages = receives.concat();
        let mut next = 0;
        let groups = receives.iter().map(|group| {
            next += group.len();
            next - group.len()..next
        });
        let payloads = messages.iter().enumerate().map(|(number, message)| payload(number, message.len));
        Self { groups: groups.collect(), payloads: payloads.collect(), messages, depth }
    }
}

/// No word is zero or like any other, so the last word of a line serves as its flag.
fn payload(number: usize, len: u32) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8) as usize];
    for (index, word) in bytes.chunks_exact_mut(8).enumerate() {
        word.copy_from_slice(&(1 << 63 | (index as u64) << 32 | (number as u64) << 1 | 1).to_le_bytes());
    }
    bytes.truncate(len as usize);
    bytes
}

#[derive(Clone, Copy, Debug)]
pub struct EpochParams {
    pub layout: QpLayout,
    pub max_write: u32,
    pub send_depth: usize,
    pub credit_depth: usize,
    /// The immediates that each of the receiver's QPs holds.
    pub window: usize,
}

impl EpochParams {
    pub const SINGLE_QP: Self = Self {
        layout: QpLayout::SINGLE_QP,
        max_write: 1 << 20,
        send_depth: WINDOW,
        credit_depth: 32,
        window: WINDOW,
    };

    pub fn on_rails(rails: u8) -> Self {
        Self { layout: QpLayout { rails, ..QpLayout::SINGLE_QP }, ..Self::SINGLE_QP }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    SenderSuspects,
    ReceiverSuspects,
    BothSuspect,
    /// One QP carries nothing more.
    CutQp,
    /// One QP's acknowledgements come long after the others'.
    DelayAcknowledgements,
    /// Writes still land, and the sender never hears of it.
    LoseAcknowledgements,
    /// Writes still land and are acknowledged, and the receiver never hears of it.
    LoseImmediates,
    /// A new epoch begins, and one end cannot connect in it.
    FailConnect,
    /// Every control message so far comes again.
    RepeatControl,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::SenderSuspects,
        Self::ReceiverSuspects,
        Self::BothSuspect,
        Self::CutQp,
        Self::DelayAcknowledgements,
        Self::LoseAcknowledgements,
        Self::LoseImmediates,
        Self::FailConnect,
        Self::RepeatControl,
    ];
}

pub fn layouts() -> impl Strategy<Value = QpLayout> {
    let rails = prop_oneof![6 => 1..=3u8, 1 => 4..=MAX_RAILS as u8];
    let any_layout = (rails, 1..=3u8, any::<bool>()).prop_map(|(rails, qps_per_rail, split_on_every_qp)| {
        QpLayout { rails, qps_per_rail, split_on_every_qp, seed: 0 }
    });
    prop_oneof![1 => Just(QpLayout::SINGLE_QP), 2 => any_layout]
}

pub fn params() -> impl Strategy<Value = EpochParams> {
    let max_writes = select(&[LINE, 8 * LINE, 8192, 1 << 20][..]);
    let depths = || select(&[MAX_GROUP, 13, WINDOW][..]);
    (layouts(), max_writes, depths(), select(&[1, 4, 32][..]), depths()).prop_map(
        |(layout, max_write, send_depth, credit_depth, window)| EpochParams {
            layout,
            max_write,
            send_depth,
            credit_depth,
            window,
        },
    )
}

/// Tags repeat, and receives are longer than their sends, as long, or shorter. Some groups are of one size.
pub fn receives(longest: u32, count: Range<usize>) -> impl Strategy<Value = Vec<Vec<Message>>> {
    let len = prop_oneof![1 => Just(0), 2 => (1..4u32).prop_map(|lines| lines * LINE), 3 => 1..600u32, 3 => 0..longest];
    let spare = prop_oneof![Just(0), 0..300, -300..300];
    let message = (-1..3, len, spare)
        .prop_map(|(tag, len, spare): (i32, u32, i32)| Message {
            tag,
            len,
            capacity: len.saturating_add_signed(spare),
        })
        .boxed();
    let group = || vec(message.clone(), 1..=MAX_GROUP);
    let of_one_size = group()
        .prop_map(|group| group.iter().map(|message| Message { tag: message.tag, ..group[0] }).collect());
    vec(prop_oneof![2 => vec(message.clone(), 1), 1 => group(), 1 => of_one_size], count)
}

/// Each with the steps between it and the one before. Short gaps strike during a recovery.
pub fn faults() -> impl Strategy<Value = Vec<(usize, Fault)>> {
    vec((prop_oneof![0..12usize, 0..200usize], select(&Fault::ALL[..])), 0..10)
}
