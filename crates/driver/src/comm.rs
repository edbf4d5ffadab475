//! Comms, registrations and requests that clean up after themselves.
//!
//! A registration keeps its comm and its memory alive, so dropping things in any order gives NCCL's order:
//! deregister, free, close. The `close` and `deregister` methods act at once, and give the result.

use std::ffi::{c_int, c_void};
use std::ops::{Deref, Range};
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;

use crate::abi::{Code, Handle, JUNK_INT, MAX_RECVS, Raw};
use crate::{Buffer, DEFAULT_TIMEOUT, Error, Result, Table, poll_until};

type Close = unsafe fn(&Table, Raw) -> Code;

/// A comm of any of the three kinds; NULL once it is closed.
struct Endpoint {
    table: Table,
    raw: AtomicPtr<c_void>,
    close: Close,
}

impl Endpoint {
    fn new(table: Table, raw: Raw, close: Close) -> Self {
        Self { table, raw: AtomicPtr::new(raw.0), close }
    }

    #[inline]
    fn raw(&self) -> Raw {
        Raw(self.raw.load(Ordering::Relaxed))
    }

    fn take(&self) -> Raw {
        Raw(self.raw.swap(ptr::null_mut(), Ordering::Relaxed))
    }

    fn close(&self, call: &'static str) -> Result<()> {
        match self.take() {
            Raw::NULL => Ok(()),
            // SAFETY: the comm was open, and nothing can use it again.
            raw => unsafe { (self.close)(&self.table, raw) }.check(call),
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = self.close("close");
    }
}

pub struct Listener {
    endpoint: Endpoint,
    handle: Handle,
}

impl Listener {
    pub(crate) fn new(table: Table, raw: Raw, handle: Handle) -> Self {
        Self { endpoint: Endpoint::new(table, raw, Table::close_listen), handle }
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn raw(&self) -> Raw {
        self.endpoint.raw()
    }

    /// Leaves the listener open.
    pub fn into_raw(self) -> Raw {
        self.endpoint.take()
    }

    /// One call of `accept`.
    pub fn try_accept(&self) -> Result<Option<RecvComm>> {
        let table = self.endpoint.table;
        // SAFETY: the listener is open.
        let (code, comm) = unsafe { table.accept(self.raw()) };
        code.check("accept")?;
        Ok((!comm.is_null()).then(|| RecvComm(Comm(Arc::new(Endpoint::new(table, comm, Table::close_recv))))))
    }

    pub fn accept(&self) -> Result<RecvComm> {
        poll_until("accept", DEFAULT_TIMEOUT, || self.try_accept())
    }

    pub fn close(self) -> Result<()> {
        self.endpoint.close("closeListen")
    }
}

/// What the two ends of a connection share. Clones are the same comm.
#[derive(Clone)]
pub struct Comm(Arc<Endpoint>);

impl Comm {
    pub fn table(&self) -> Table {
        self.0.table
    }

    #[inline]
    pub fn raw(&self) -> Raw {
        self.0.raw()
    }

    /// Leaves the comm open and its registrations in place, whatever is dropped later.
    pub fn abandon(&self) -> Raw {
        self.0.take()
    }

    /// Registers a new host buffer.
    pub fn allocate(&self, size: usize) -> Result<Registration> {
        self.register(&Buffer::new(size.max(1)))
    }

    pub fn register(&self, buffer: &Buffer) -> Result<Registration> {
        // SAFETY: the registration keeps the buffer alive.
        let outcome =
            unsafe { self.0.table.reg_mr(self.raw(), buffer.as_ptr(), buffer.size(), buffer.kind()) };
        self.registration("regMr", buffer, outcome)
    }

    pub fn register_dma_buf(&self, buffer: &Buffer, offset: u64, fd: RawFd) -> Result<Registration> {
        let (data, size) = (buffer.as_ptr(), buffer.size());
        // SAFETY: the registration keeps the buffer alive.
        let outcome =
            unsafe { self.0.table.reg_mr_dma_buf(self.raw(), data, size, buffer.kind(), offset, fd) };
        self.registration("regMrDmaBuf", buffer, outcome)
    }

    fn registration(
        &self,
        call: &'static str,
        buffer: &Buffer,
        outcome: (Code, Raw),
    ) -> Result<Registration> {
        let handle = written(call, outcome)?.ok_or(Error::Contract("a registration gave a NULL handle"))?;
        Ok(Registration { handle, buffer: buffer.clone(), comm: self.clone() })
    }

    #[inline]
    fn request(&self, call: &'static str, count: usize, outcome: (Code, Raw)) -> Result<Option<Request>> {
        Ok(written(call, outcome)?.map(|raw| Request { table: self.0.table, raw, count }))
    }
}

/// The pointer that a call had to write, unless it is NULL.
#[inline]
fn written(call: &'static str, (code, pointer): (Code, Raw)) -> Result<Option<Raw>> {
    code.check(call)?;
    match pointer {
        Raw::NULL => Ok(None),
        Raw::JUNK => Err(Error::Contract("a call succeeded and left its output unwritten")),
        _ => Ok(Some(pointer)),
    }
}

#[derive(Clone)]
pub struct SendComm(Comm);

impl SendComm {
    pub(crate) fn new(table: Table, raw: Raw) -> Self {
        Self(Comm(Arc::new(Endpoint::new(table, raw, Table::close_send))))
    }

    /// One call of `isend`; `None` if it declined.
    #[inline]
    pub fn isend(&self, slice: Slice<'_>, tag: c_int) -> Result<Option<Request>> {
        // SAFETY: the slice is registered, and its memory stays until it is deregistered.
        let outcome =
            unsafe { self.0.0.table.isend(self.raw(), slice.data.0.cast(), slice.size, tag, *slice.handle) };
        self.request("isend", 1, outcome)
    }

    /// Repeats `isend` until it accepts.
    pub fn send(&self, slice: Slice<'_>, tag: c_int) -> Result<Request> {
        poll_until("isend", DEFAULT_TIMEOUT, || self.isend(slice, tag))
    }

    pub fn close(self) -> Result<()> {
        self.0.0.close("closeSend")
    }
}

#[derive(Clone)]
pub struct RecvComm(Comm);

impl RecvComm {
    /// One call of `irecv` for a group of tagged buffers; `None` if it declined.
    #[inline]
    pub fn irecv(&self, group: &[(Slice<'_>, c_int)]) -> Result<Option<Request>> {
        self.irecv_over(Raw::JUNK, group)
    }

    /// Posts one buffer as NCCL posts LL and LL128 from v9.
    pub fn recv_needing_no_completion(&self, slice: Slice<'_>, tag: c_int) -> Result<Request> {
        self.irecv_over(Raw::OPTIONAL_COMPLETION, &[(slice, tag)])?.ok_or(Error::Contract("irecv declined"))
    }

    /// `slot` is what the request holds before the call.
    #[inline]
    fn irecv_over(&self, slot: Raw, group: &[(Slice<'_>, c_int)]) -> Result<Option<Request>> {
        let columns = Columns::of(group.iter().map(|&(slice, _)| slice));
        let mut tags = [JUNK_INT; MAX_RECVS];
        tags.iter_mut().zip(group).for_each(|(to, &(_, tag))| *to = tag);
        let Columns { count, data, sizes, handles } = &columns;
        let sizes = &sizes[..group.len()];
        // SAFETY: the slices are registered, and their memory stays until they are deregistered.
        let outcome = unsafe { self.0.0.table.irecv(self.raw(), *count, data, sizes, &tags, handles, slot) };
        self.request("irecv", group.len(), outcome)
    }

    /// Posts a group, and takes declining for an error.
    #[inline]
    pub fn recv_group(&self, group: &[(Slice<'_>, c_int)]) -> Result<Request> {
        self.irecv(group)?.ok_or(Error::Contract("irecv declined"))
    }

    /// Posts one buffer, and takes declining for an error.
    #[inline]
    pub fn recv(&self, slice: Slice<'_>, tag: c_int) -> Result<Request> {
        self.recv_group(&[(slice, tag)])
    }

    /// `None` means that the flush is already finished.
    pub fn iflush(&self, slices: &[Slice<'_>]) -> Result<Option<Request>> {
        let Columns { count, data, sizes, handles } = Columns::of(slices.iter().copied());
        // SAFETY: the slices are registered, and their memory stays until they are deregistered.
        let outcome = unsafe { self.0.0.table.iflush(self.raw(), count, &data, &sizes, &handles) };
        self.request("iflush", 0, outcome)
    }

    pub fn close(self) -> Result<()> {
        self.0.0.close("closeRecv")
    }
}

impl Deref for SendComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

impl Deref for RecvComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

/// Either end of a connection.
#[derive(Clone)]
pub enum End {
    Send(SendComm),
    Recv(RecvComm),
}

impl End {
    pub fn close(self) -> Result<()> {
        match self {
            Self::Send(comm) => comm.close(),
            Self::Recv(comm) => comm.close(),
        }
    }
}

impl Deref for End {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        let (Self::Send(SendComm(comm)) | Self::Recv(RecvComm(comm))) = self;
        comm
    }
}

/// Slices as the parallel arrays that the table takes.
struct Columns {
    count: c_int,
    data: [*mut u8; MAX_RECVS],
    sizes: [usize; MAX_RECVS],
    handles: [Raw; MAX_RECVS],
}

impl Columns {
    #[inline]
    fn of<'a>(slices: impl ExactSizeIterator<Item = Slice<'a>>) -> Self {
        let mut columns = Self {
            count: slices.len() as c_int,
            data: [ptr::null_mut(); MAX_RECVS],
            sizes: [0; MAX_RECVS],
            handles: [Raw::NULL; MAX_RECVS],
        };
        for (index, slice) in slices.enumerate() {
            columns.data[index] = slice.data.0.cast();
            columns.sizes[index] = slice.size;
            columns.handles[index] = *slice.handle;
        }
        columns
    }
}

/// A buffer registered on one comm. It derefs to the buffer.
pub struct Registration {
    handle: Raw,
    buffer: Buffer,
    comm: Comm,
}

impl Registration {
    pub fn handle(&self) -> Raw {
        self.handle
    }

    /// The same registration, as that of one range of its buffer.
    pub fn into_part(mut self, range: Range<usize>) -> Self {
        self.buffer = self.buffer.part(range);
        self
    }

    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Slice<'_> {
        Slice { handle: &self.handle, data: Raw(self.buffer.start_of(&range).cast()), size: range.len() }
    }

    #[inline]
    pub fn all(&self) -> Slice<'_> {
        self.slice(0..self.buffer.size())
    }

    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let (comm, handle) = (self.comm.raw(), std::mem::replace(&mut self.handle, Raw::NULL));
        if comm.is_null() || handle.is_null() {
            return Ok(());
        }
        // SAFETY: the comm is open, and this is the handle's last use.
        unsafe { self.comm.0.table.dereg_mr(comm, handle) }.check("deregMr")
    }
}

impl Deref for Registration {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

/// A range of a registration.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    /// The registration's, which it borrows.
    handle: &'a Raw,
    data: Raw,
    size: usize,
}

/// An open send, receive or flush. Do not test it once it was reported done, or once its comm is closed.
#[derive(Debug)]
pub struct Request {
    table: Table,
    raw: Raw,
    /// How many sizes `test` reports; none for a flush.
    count: usize,
}

impl Request {
    pub fn raw(&self) -> Raw {
        self.raw
    }

    /// One call of `test`; `None` while the request is open.
    #[inline]
    pub fn test(&self) -> Result<Option<Sizes>> {
        let mut sizes = [JUNK_INT; MAX_RECVS];
        // SAFETY: the request came from this table, and no group is wider than `sizes`.
        let (code, done) = unsafe { self.table.test(self.raw, (self.count > 0).then_some(&mut sizes)) };
        code.check("test")?;
        match done {
            0 => Ok(None),
            JUNK_INT => Err(Error::Contract("test left `done` unwritten")),
            _ if sizes.get(self.count).is_some_and(|&beyond| beyond != JUNK_INT) => {
                Err(Error::Contract("test wrote more sizes than the request has"))
            }
            _ => Ok(Some(Sizes { sizes: sizes.map(|size| size as usize), count: self.count })),
        }
    }

    pub fn wait(&self) -> Result<Sizes> {
        self.wait_for(DEFAULT_TIMEOUT)
    }

    pub fn wait_for(&self, limit: Duration) -> Result<Sizes> {
        poll_until("a request", limit, || self.test())
    }
}

/// The byte counts of a finished request, as a slice.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    sizes: [usize; MAX_RECVS],
    count: usize,
}

impl Deref for Sizes {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.sizes[..self.count]
    }
}
