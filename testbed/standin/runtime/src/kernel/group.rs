//! What one group of GPU threads does: it moves a list of slices over fixed connections.

use std::collections::VecDeque;

use super::connection::{Connection, Direction};
use super::view::View;

/// One step of an algorithm: the sum of its sources goes to each of its destinations.
#[derive(Clone, Copy)]
pub struct Slice {
    pub len: usize,
    /// The user's input, if that is a source.
    pub input: Option<View>,
    pub receive: bool,
    /// The slice's place in the user's output. A zero-copy connection works there.
    pub output: View,
    /// Whether the output is a destination.
    pub store: bool,
    pub send: bool,
}

pub struct Group {
    receives: Vec<Connection>,
    sends: Vec<Connection>,
    slices: VecDeque<Slice>,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Queued,
    Running,
    Done,
}

impl Group {
    pub fn new(receives: Vec<Connection>, sends: Vec<Connection>, slices: VecDeque<Slice>) -> Self {
        Self { receives, sends, slices, state: State::Queued }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Moves the slices whose sources have arrived and whose destinations have room. Returns whether any did.
    pub fn progress(&mut self) -> bool {
        self.open();
        let before = self.slices.len();
        while let Some(&slice) = self.slices.front()
            && self.is_ready(slice)
        {
            self.transfer(slice);
            self.post(slice);
            self.slices.pop_front();
        }
        if self.slices.is_empty() && !self.sends.iter().any(Connection::is_sending_user_buffer) {
            self.close();
        }
        self.slices.len() != before
    }

    /// After an abort NCCL's kernels run to their end without waiting, and the proxy sees their steps.
    pub fn run_aborted(&mut self) {
        self.open();
        while let Some(slice) = self.slices.pop_front() {
            self.post(slice);
        }
        self.close();
    }

    fn open(&mut self) {
        if self.state == State::Queued {
            self.receives.iter_mut().for_each(|connection| connection.open(Direction::Receive));
            self.sends.iter_mut().for_each(|connection| connection.open(Direction::Send));
            self.state = State::Running;
        }
    }

    fn close(&mut self) {
        self.receives.iter().chain(&self.sends).for_each(Connection::close);
        self.state = State::Done;
    }

    fn is_ready(&mut self, slice: Slice) -> bool {
        (!slice.send || self.sends.iter().all(Connection::has_room))
            && (!slice.receive || self.receives.iter_mut().all(|connection| connection.poll(slice.len)))
    }

    fn transfer(&mut self, slice: Slice) {
        let receives = self.receives.iter_mut().filter(|_| slice.receive);
        let received = receives.map(|connection| connection.read(slice.len, slice.output));
        let sources = slice.input.map(|input| input.to_vec(slice.len)).into_iter().chain(received);
        let data = sources.reduce(add).expect("a slice has a source");
        let mut store = slice.store;
        for connection in self.sends.iter().filter(|_| slice.send) {
            connection.write(&data);
            // The NIC takes what is forwarded from the output, and anything else from the input.
            store |= connection.zero_copy && slice.receive;
        }
        if store {
            slice.output.write(&data);
        }
    }

    fn post(&mut self, slice: Slice) {
        if slice.send {
            self.sends.iter_mut().for_each(|connection| connection.post_send(slice.len));
        }
        if slice.receive {
            self.receives.iter_mut().for_each(Connection::post_receive);
        }
    }
}

/// Adds arrays of int32.
fn add(mut sum: Vec<u8>, other: Vec<u8>) -> Vec<u8> {
    let word = |bytes: &[u8]| u32::from_ne_bytes(bytes.try_into().unwrap());
    for (sum, other) in sum.chunks_exact_mut(4).zip(other.chunks_exact(4)) {
        sum.copy_from_slice(&word(sum).wrapping_add(word(other)).to_ne_bytes());
    }
    sum
}
