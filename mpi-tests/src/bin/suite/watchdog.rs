use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{process, thread};

/// Ends the process, and so the job, when a case hangs: a call stuck inside a plugin cannot be cancelled.
pub struct Watchdog(Sender<String>);

impl Watchdog {
    pub fn start(limit: Duration) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let Ok(mut last_words) = receiver.recv() else { return };
            loop {
                match receiver.recv_timeout(limit) {
                    Ok(next) => last_words = next,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        println!("{last_words}");
                        process::exit(1);
                    }
                }
            }
        });
        Self(sender)
    }

    /// Starts the limit afresh. If it passes, `last_words` are printed.
    pub fn arm(&self, last_words: String) {
        self.0.send(last_words).expect("the watchdog has ended");
    }
}
