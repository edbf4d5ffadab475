//! A device's asynchronous events.

use std::ffi::c_int;

use rdma_sys::ibv_qp;

/// An `ibv_async_event`. The number in a port event is the port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    PortActive(u8),
    PortError(u8),
    GidChange(u8),
    LidChange(u8),
    PkeyChange(u8),
    SmChange(u8),
    ClientReregister(u8),
    DeviceFatal,
    CqError,
    QpError { qp_num: u32, what: &'static str },
    Other(i32),
}

impl Event {
    /// The port whose state or address may have changed.
    pub fn port(self) -> Option<u8> {
        match self {
            Self::PortActive(port)
            | Self::PortError(port)
            | Self::GidChange(port)
            | Self::LidChange(port)
            | Self::PkeyChange(port)
            | Self::SmChange(port)
            | Self::ClientReregister(port) => Some(port),
            _ => None,
        }
    }
}

/// `ibv_async_event` with the type as an integer, since new kernels send types that no enum here lists.
#[repr(C)]
pub(super) struct RawEvent {
    element: Element,
    kind: c_int,
}

#[repr(C)]
union Element {
    qp: *mut ibv_qp,
    port: c_int,
}

impl RawEvent {
    pub fn empty() -> Self {
        Self { element: Element { qp: std::ptr::null_mut() }, kind: 0 }
    }

    /// # Safety
    /// `ibv_get_async_event` has filled it in, and it has not been acknowledged.
    pub unsafe fn decode(&self) -> Event {
        // SAFETY: the type says which member of the union is set, and verbs keeps the event's QP alive until the
        // acknowledgement.
        unsafe {
            let port = self.element.port as u8;
            let qp_error = |what| Event::QpError { qp_num: (*self.element.qp).qp_num, what };
            match self.kind {
                0 => Event::CqError,
                1 => qp_error("fatal error"),
                2 => qp_error("invalid request"),
                3 => qp_error("access violation"),
                8 => Event::DeviceFatal,
                9 => Event::PortActive(port),
                10 => Event::PortError(port),
                11 => Event::LidChange(port),
                12 => Event::PkeyChange(port),
                13 => Event::SmChange(port),
                17 => Event::ClientReregister(port),
                18 => Event::GidChange(port),
                other => Event::Other(other),
            }
        }
    }
}
