//! Ends a run whose case hangs.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{process, thread};

/// Ends the process, and so the job, when a case hangs: a call stuck inside a plugin cannot be cancelled.
pub struct Watchdog(Sender<String>);

impl Watchdog {
    pub fn start(limit: Duration) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let Ok(mut message) = receiver.recv() else { return };
            loop {
                match receiver.recv_timeout(limit) {
                    Ok(next) => message = next,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        println!("{message}");
                        process::exit(1);
                    }
                }
            }
        });
        Self(sender)
    }

    /// Starts the limit afresh. If it passes, `message` are printed.
    pub fn arm(&self, message: String) {
        self.0.send(message).expect("the watchdog has ended");
    }
}
