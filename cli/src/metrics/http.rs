//! As much HTTP as a scraper needs, with bounds on every client's time and memory.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: usize = 16 * 1024;
/// A client's time to send its request, and again to read the reply.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

pub fn serve(listener: &TcpListener, metrics: impl FnMut() -> Result<String> + Send) -> ! {
    // One scrape at a time, however many clients ask.
    let metrics = &Mutex::new(metrics);
    let gather = || metrics.lock().unwrap_or_else(PoisonError::into_inner)();
    let clients = &AtomicUsize::new(0);
    thread::scope(|scope| {
        loop {
            let Some(Ok((stream, _))) = (clients.load(Relaxed) < MAX_CLIENTS).then(|| listener.accept())
            else {
                thread::sleep(RETRY_INTERVAL);
                continue;
            };
            clients.fetch_add(1, Relaxed);
            let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                let _ = respond(stream, gather);
                clients.fetch_sub(1, Relaxed);
            });
            if spawned.is_err() {
                clients.fetch_sub(1, Relaxed);
            }
        }
    })
}

fn respond(mut stream: TcpStream, gather: impl Fn() -> Result<String>) -> io::Result<()> {
    let request = read_request(&mut stream)?;
    let words: Vec<_> = request.lines().next().unwrap_or_default().split([' ', '?']).collect();
    let (status, body) = match words[..] {
        ["GET" | "HEAD", "/metrics", ..] => match gather() {
            Ok(text) => ("200 OK", text),
            Err(error) => ("500 Internal Server Error", format!("{error:#}\n")),
        },
        ["GET" | "HEAD", ..] => ("404 Not Found", "The metrics are at /metrics\n".into()),
        _ => ("405 Method Not Allowed", "Only GET and HEAD are served\n".into()),
    };
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if words[0] == "HEAD" { "" } else { &body }
    );
    let (began, mut left) = (Instant::now(), reply.as_bytes());
    while !left.is_empty() {
        stream.set_write_timeout(time_left(began)?)?;
        left = &left[stream.write(left)?..];
    }
    Ok(())
}

fn read_request(stream: &mut TcpStream) -> io::Result<String> {
    let (began, mut request, mut len) = (Instant::now(), [0; MAX_REQUEST], 0);
    loop {
        stream.set_read_timeout(time_left(began)?)?;
        len += match stream.read(&mut request[len..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            more => more,
        };
        let text = String::from_utf8_lossy(&request[..len]);
        if text.contains("\n\r\n") || text.contains("\n\n") {
            return Ok(text.into_owned());
        }
    }
}

fn time_left(began: Instant) -> io::Result<Option<Duration>> {
    CLIENT_TIMEOUT.checked_sub(began.elapsed()).map(Some).ok_or_else(|| ErrorKind::TimedOut.into())
}
