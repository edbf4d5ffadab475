//! A loopback relay for the control links between two ranks.
//!
//! Peers tell each other their own addresses and dial those later, so the relay rewrites the port in their
//! greetings as well as in the handle. A cut is a socket filter on the relay's sockets that drops every packet:
//! nothing is acknowledged or refused, and TCP backs off as it would on a dead cable. A firewall is a relay that
//! resets its links and stops listening, so that the kernel refuses each dial.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::Duration;

use keel_rig::{Order, Rank, Stream, wait_until};
use socket2::{Domain, SockFilter, SockRef, Socket, Type};

pub const HANDLE_PORT: Range<usize> = 10..12;

pub fn address_in(handle: &[u8]) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, u16::from_le_bytes(handle[HANDLE_PORT].try_into().unwrap())).into()
}

/// Stands in for one rank's listener.
struct Front {
    listener: TcpListener,
    own: SocketAddr,
    real: SocketAddr,
}

#[derive(Default)]
struct State {
    sockets: Vec<Weak<TcpStream>>,
    acceptors: Vec<thread::JoinHandle<()>>,
    is_cut: bool,
    /// Greetings are held back until this many more have come.
    greetings_awaited: usize,
    links: usize,
}

struct Shared {
    fronts: [Front; 2],
    state: Mutex<State>,
}

pub struct Relay(Arc<Shared>);

impl Relay {
    pub fn between(ranks: [&Rank; 2]) -> Self {
        let fronts = ranks.map(|rank| {
            let listener = bind_named_port();
            let real = address_in(&rank.ask::<Vec<u8>>(Order::Address));
            Front { own: listener.local_addr().unwrap(), listener, real }
        });
        let shared = Arc::new(Shared { fronts, state: Mutex::default() });
        let relay = Self(shared);
        relay.listen();
        relay
    }

    fn listen(&self) {
        for front in 0..2 {
            let shared = self.0.clone();
            SockRef::from(&shared.fronts[front].listener).listen(128).unwrap();
            let acceptor = thread::spawn(move || shared.accept(&shared.fronts[front]));
            self.0.state().acceptors.push(acceptor);
        }
    }

    /// Whether a firewall answers every packet with a reset.
    pub fn set_firewall(&self, rejects: bool) {
        if !rejects {
            return self.listen();
        }
        self.0.fronts.iter().for_each(|front| drop(SockRef::from(&front.listener).shutdown(Shutdown::Read)));
        let acceptors = std::mem::take(&mut self.0.state().acceptors);
        acceptors.into_iter().for_each(|acceptor| drop(acceptor.join()));
        self.reset();
    }

    /// As [`Rank::connect_to`], through the relay.
    pub fn connect_to<'a>(&self, sender: &'a Rank, receiver: &'a Rank, messages: u64) -> Stream<'a> {
        let (recv, mut handle) = receiver.listen(messages);
        let front = self.0.fronts.iter().find(|front| front.real == address_in(&handle)).unwrap();
        handle[HANDLE_PORT].copy_from_slice(&front.own.port().to_le_bytes());
        Stream { send: sender.connect(handle, messages), recv }
    }

    pub fn set_cut(&self, is_cut: bool) {
        let mut state = self.0.state();
        state.is_cut = is_cut;
        self.0.fronts.iter().for_each(|front| filter(SockRef::from(&front.listener), is_cut));
        state
            .sockets
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|socket| filter(SockRef::from(&*socket), is_cut));
    }

    /// Ends every present link with a reset, in both directions.
    pub fn reset(&self) {
        let sockets: Vec<_> =
            self.0.state().sockets.drain(..).filter_map(|socket| socket.upgrade()).collect();
        for socket in &sockets {
            SockRef::from(&**socket).set_linger(Some(Duration::ZERO)).unwrap();
            let _ = socket.shutdown(Shutdown::Read);
        }
    }

    /// Makes the next two greetings cross.
    pub fn cross_greetings(&self) {
        self.0.state().greetings_awaited = 2;
    }

    /// How many links it has carried.
    pub fn links(&self) -> usize {
        self.0.state().links
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.set_firewall(true);
    }
}

/// The kernel takes back a port of its own choice when the socket stops listening, but not one that was named.
fn bind_named_port() -> TcpListener {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&address.into()).unwrap();
        TcpListener::from(socket)
    };
    let chosen = bind((Ipv4Addr::LOCALHOST, 0).into());
    bind(chosen.local_addr().unwrap())
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn accept(self: &Arc<Self>, front: &Front) {
        while let Ok((caller, _)) = front.listener.accept() {
            let Ok(callee) = TcpStream::connect(front.real) else { continue };
            let (caller, callee) = (Arc::new(caller), Arc::new(callee));
            let mut state = self.state();
            state.links += 1;
            for (from, to) in [(caller.clone(), callee.clone()), (callee, caller)] {
                let _ = from.set_nodelay(true);
                filter(SockRef::from(&*from), state.is_cut);
                state.sockets.push(Arc::downgrade(&from));
                let shared = self.clone();
                thread::spawn(move || shared.forward(&from, &to));
            }
        }
    }

    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let (mut chunk, mut is_greeting) = ([0; 4096], true);
        while let Ok(len @ 1..) = from.read(&mut chunk) {
            if std::mem::take(&mut is_greeting) {
                self.fronts.iter().for_each(|front| front.rewrite_address(&mut chunk[..len]));
                let mut state = self.state();
                state.greetings_awaited = state.greetings_awaited.saturating_sub(1);
                drop(state);
                wait_until("the other end to dial too", || self.state().greetings_awaited == 0);
            }
            if to.write_all(&chunk[..len]).is_err() {
                break;
            }
        }
        // Wakes the other direction, after which both sockets close.
        let _ = to.shutdown(Shutdown::Read);
    }
}

impl Front {
    fn rewrite_address(&self, greeting: &mut [u8]) {
        let [real, own] = [self.real, self.own].map(|address| postcard::to_stdvec(&address).unwrap());
        if let Some(at) = greeting.windows(real.len()).position(|window| window == real) {
            greeting[at..at + real.len()].copy_from_slice(&own);
        }
    }
}

pub fn filter(socket: SockRef, drops_all: bool) {
    let kept_bytes = if drops_all { 0 } else { u32::MAX };
    socket.attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, kept_bytes)]).unwrap();
}
