//! The worker, on every rank: it connects and measures as told, and checks that the traffic took the intended rail.

use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use keel::observe::status::{Session, Status};
use keel_driver::{Error, Handle, Listener, Net, RecvComm, SendComm, poll_until};

use super::control::ControlSocket;
use super::link::State;
use super::protocol::{Finish, Instruction, LinkFailure, Reply, Task, TaskResult};

use super::traffic;
use crate::describe::is_sender;
use crate::logger::Warnings;
use crate::output::printable;
use crate::plugin;

/// A last resort: Keel gives up sooner on a pair that has no path, and says why.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Worker {
    thread: JoinHandle<()>,
    ending: Receiver<Result<Instruction>>,
}

impl Worker {
    pub fn start(net: Option<Net>, control: ControlSocket, keepalive_timeout: Duration) -> Self {
        let ((task_sender, tasks), (ending_sender, ending)) = (mpsc::channel(), mpsc::channel());
        let writer = control.writer().clone();
        control.spawn_reader(keepalive_timeout, move |instruction| match instruction {
            Ok(Instruction::Work(task)) => task_sender.send(task).is_ok(),
            last => {
                let _ = ending_sender.send(last);
                false
            }
        });
        let thread = thread::spawn(move || {
            let Some(net) = net else { return tasks.iter().for_each(drop) };
            let warnings = Warnings::collect();
            let mut stage = Stage::Idle;
            for task in tasks {
                let is_closing = matches!(task, Task::Close);
                let outcome = stage.advance(&net, task, &warnings);
                // A failure has its cause, which the warnings that follow from it would only bury.
                let warnings = Some(warnings.take()).filter(|_| outcome.is_ok() && !is_closing);
                writer.send(&Reply { outcome, warnings: warnings.unwrap_or_default() });
            }
            drop(stage);
            drop(net);
            warnings.take();
        });
        Self { thread, ending }
    }

    /// Waits for rank 0's last instruction. An abort does not wait for the current task.
    pub fn wait(self) -> Result<Finish> {
        match self.ending.recv().map_err(|_| anyhow!("this rank's worker has crashed"))? {
            Ok(Instruction::Finish(finish)) => {
                let _ = self.thread.join();
                Ok(finish)
            }
            Ok(Instruction::Abort(cause)) => bail!(printable(cause)),
            Ok(Instruction::Work(_)) => unreachable!("tasks go to the worker thread"),
            Err(cause) => bail!("rank 0 {cause}"),
        }
    }
}

enum Stage {
    Idle,
    Listening { listener: Listener, device: i32 },
    Connected { send: SendComm, recv: RecvComm, nics: [String; 2] },
}

impl Stage {
    fn advance(&mut self, net: &Net, task: Task, warnings: &Warnings) -> Result<TaskResult, LinkFailure> {
        let failure = |state, error| LinkFailure { state, detail: warnings.explain(error).to_string() };
        match (task, &*self) {
            (Task::Listen { device }, _) => {
                let listener = net.listen(device).map_err(|error| failure(State::Failed, error))?;
                let handle = listener.handle().to_vec();
                *self = Self::Listening { listener, device };
                Ok(TaskResult::Listening { handle })
            }
            (Task::Connect { handle, nics }, Self::Listening { listener, device }) => {
                let (send, recv) = connect(net, *device, listener, &handle)
                    .map_err(|error| failure(State::Unreachable, error))?;
                let on_rail = check_rail(&nics, warnings);
                // The other end may still be connecting, and must not see this one close.
                *self = Self::Connected { send, recv, nics };
                on_rail.map(|()| TaskResult::Connected)
            }
            (Task::Measure { goes_first, load, seed }, Self::Connected { send, recv, nics }) => {
                let outcome =
                    traffic::measure(send, recv, goes_first, load, seed).map_err(|error| match error {
                        Error::WrongByte { .. } | Error::WrongSize { .. } => failure(State::Corrupt, error),
                        _ => failure(State::Failed, error),
                    });
                let outcome = match (outcome, check_rail(nics, warnings)) {
                    (Err(LinkFailure { state: State::Failed, .. }) | Ok(_), Err(failure)) => Err(failure),
                    (outcome, _) => outcome,
                };
                if outcome.is_err() {
                    // This ends the other end's wait.
                    *self = Self::Idle;
                }
                outcome
            }
            (Task::Close, _) => {
                *self = Self::Idle;
                Ok(TaskResult::Closed)
            }
            _ => Err(failure(State::Failed, Error::Contract("rank 0 asked for a task out of order"))),
        }
    }
}

fn connect(
    net: &Net,
    device: i32,
    listener: &Listener,
    handle: &[u8],
) -> Result<(SendComm, RecvComm), Error> {
    let mut handle = Handle::try_from(handle).map_err(|_| Error::Contract("the other end gave no handle"))?;
    let (mut send, mut recv) = (None, None);
    poll_until("connecting", CONNECT_TIMEOUT, || {
        if send.is_none() {
            send = net.try_connect(device, &mut handle)?;
        }
        if recv.is_none() {
            recv = listener.try_accept()?;
        }
        // The handshake runs on the plugin's threads, and a launcher may have bound them all to one core.
        thread::sleep(Duration::from_micros(200));
        Ok(send.clone().zip(recv.clone()))
    })
}

/// Fails if the connection left the intended rail: after a failover, the figures would be another rail's.
fn check_rail([ours, theirs]: &[String; 2], warnings: &Warnings) -> Result<(), LinkFailure> {
    let Status { sessions, recent_faults, .. } = plugin::status(None);
    let senders = sessions.into_iter().filter(is_sender);
    let session = senders.max_by_key(|session| session.id).unwrap_or_default().inner;
    // The plugin masks control characters in what a peer tells it.
    let theirs = &theirs.replace(char::is_control, "?");
    let is_elsewhere = session.rails.iter().any(|rail| (&rail.nic, &rail.peer_nic) != (ours, theirs));
    let Session { id, path, trouble, counters, rails, error, .. } = session;
    let fault = recent_faults.into_iter().find(|fault| fault.session == Some(id) && fault.kind == "trouble");
    let cause = trouble.clone().or(fault.map(|fault| fault.inner.text));
    let (state, detail) = if is_elsewhere {
        // With no fault, the path never worked, and the warning at connecting has the reason.
        let cause = cause.or_else(|| warnings.take().into_iter().next());
        (State::Rerouted, cause.unwrap_or(format!("{ours} -> {theirs} does not work. Keel used {path}")))
    } else if counters.recoveries > 0 {
        (State::Failed, format!("a fault interrupted it: {}", cause.unwrap_or(path)))
    } else if rails.is_empty() {
        (State::Failed, error.or(trouble).unwrap_or_else(|| "its connection has ended".into()))
    } else {
        return Ok(());
    };
    Err(LinkFailure { state, detail })
}
