//! An initialised table, and connections made from it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::{CommConfig, HANDLE_SIZE, Handle, Logger, Raw};
use crate::stream::{self, Plan, Report, Stream};
use crate::{
    DEFAULT_TIMEOUT, End, Error, Listener, Properties, RecvComm, Result, SendComm, Table, log, poll_until,
};

/// One communicator's use of a table. Dropping it calls `finalize`, so let its comms go first.
pub struct Net {
    table: Table,
    context: Raw,
    config: CommConfig,
}

impl Table {
    /// Calls `init`, with the logger of [`log`].
    pub fn open(self) -> Result<Net> {
        self.open_with(CommConfig::default(), Some(log::LOGGER))
    }

    /// For a table before v11 whose `init` someone else has called.
    pub fn initialised(self) -> Net {
        Net { table: self, context: Raw::NULL, config: CommConfig::default() }
    }

    pub fn open_with(self, config: CommConfig, logger: Option<Logger>) -> Result<Net> {
        static NEXT_COMM_ID: AtomicU64 = AtomicU64::new(1);
        let (code, context) = self.init(NEXT_COMM_ID.fetch_add(1, Ordering::Relaxed), Some(config), logger);
        code.check("init")?;
        Ok(Net { table: self, context, config })
    }
}

impl Net {
    pub fn table(&self) -> Table {
        self.table
    }

    /// NULL before v11.
    pub fn context(&self) -> Raw {
        self.context
    }

    pub fn devices(&self) -> Result<c_int> {
        let (code, count) = self.table.devices();
        code.check("devices").map(|()| count)
    }

    pub fn properties(&self, device: c_int) -> Result<Properties> {
        self.table.properties(device).map_err(|code| Error::Call { call: "getProperties", code })
    }

    /// The first device of this name.
    pub fn device_named(&self, name: &str) -> Result<c_int> {
        for device in 0..self.devices()? {
            if self.properties(device)?.name == name {
                return Ok(device);
            }
        }
        Err(Error::setup(name, "there is no such device"))
    }

    /// Calls `makeVDevice`, and gives the new device.
    pub fn fuse(&self, members: &[c_int]) -> Result<c_int> {
        // SAFETY: the count is that of the members.
        let (code, device) = unsafe { self.table.make_vdevice(members.len() as c_int, members) };
        code.check("makeVDevice").map(|()| device)
    }

    pub fn listen(&self, device: c_int) -> Result<Listener> {
        let mut handle = [0; HANDLE_SIZE];
        // SAFETY: the context is live, and the handle has its full size.
        let (code, comm) = unsafe { self.table.listen(self.context, device, &mut handle) };
        code.check("listen")?;
        if comm.is_null() {
            return Err(Error::Contract("listen gave no comm"));
        }
        Ok(Listener::new(self.table, comm, handle))
    }

    /// One call of `connect`. Pass the same handle memory to each retry.
    pub fn try_connect(&self, device: c_int, handle: &mut Handle) -> Result<Option<SendComm>> {
        // SAFETY: the context is live, and the handle has its full size.
        let (code, comm) = unsafe { self.table.connect(self.context, device, Some(self.config), handle) };
        code.check("connect")?;
        Ok((!comm.is_null()).then(|| SendComm::new(self.table, comm)))
    }

    /// Connects to a listener that another thread or process is accepting on.
    pub fn connect(&self, device: c_int, mut handle: Handle) -> Result<SendComm> {
        poll_until("connect", DEFAULT_TIMEOUT, || self.try_connect(device, &mut handle))
    }

    /// Connects two devices of this process, driving both sides from this thread, and closes the listener.
    pub fn pair(&self, send_device: c_int, recv_device: c_int) -> Result<Pair> {
        self.pair_with(send_device, self, recv_device)
    }

    /// As [`Net::pair`], with the receiving side in another context or table version.
    pub fn pair_with(&self, send_device: c_int, receiver: &Net, recv_device: c_int) -> Result<Pair> {
        let listener = receiver.listen(recv_device)?;
        let mut handle = listener.handle();
        let (mut send, mut recv) = (None, None);
        let pair = poll_until("connect and accept", DEFAULT_TIMEOUT, || {
            if send.is_none() {
                send = self.try_connect(send_device, &mut handle)?;
            }
            if recv.is_none() {
                recv = listener.try_accept()?;
            }
            Ok(send.take_if(|_| recv.is_some()).and_then(|send| Some(Pair { send, recv: recv.take()? })))
        })?;
        listener.close().map(|()| pair)
    }

    /// What dropping does, with the result.
    pub fn finalize(self) -> Result<()> {
        std::mem::ManuallyDrop::new(self).end()
    }

    fn end(&self) -> Result<()> {
        // SAFETY: the context is live, and this is its last use.
        unsafe { self.table.finalize(self.context) }.check("finalize")
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// Both ends of a connection.
pub struct Pair {
    pub send: SendComm,
    pub recv: RecvComm,
}

impl Pair {
    /// Moves one message between new buffers, and checks its size and bytes.
    pub fn transfer(&self, size: usize, seed: u64) -> Result<()> {
        self.stream(Plan { seed, depth: 1, ..Plan::fixed(1, size) }).map(drop)
    }

    /// Runs both ends of a verified stream on this thread, and gives the receiver's report.
    pub fn stream(&self, plan: Plan) -> Result<Report> {
        let mut sender = Stream::new(End::Send(self.send.clone()), plan)?;
        let mut receiver = Stream::new(End::Recv(self.recv.clone()), plan)?;
        stream::run(&mut [&mut receiver, &mut sender], DEFAULT_TIMEOUT)?;
        Ok(receiver.report())
    }

    pub fn close(self) -> Result<()> {
        self.send.close().and(self.recv.close())
    }
}
