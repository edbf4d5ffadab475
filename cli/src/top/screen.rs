//! The terminal in raw mode, on its alternate screen. It is restored however the program ends.

use std::io::{self, stdout};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{panic, process};

use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use ratatui::{DefaultTerminal, Frame, Terminal};

static IS_ENTERED: AtomicBool = AtomicBool::new(false);

/// The terminal. It is never dropped, since ratatui's drop would panic after a hang-up.
pub struct Screen(ManuallyDrop<DefaultTerminal>);

impl Screen {
    pub fn open() -> io::Result<Self> {
        leave_on_panic();
        let mut screen = Self(ManuallyDrop::new(Terminal::new(CrosstermBackend::new(stdout()))?));
        screen.enter()?;
        Ok(screen)
    }

    pub fn enter(&mut self) -> io::Result<()> {
        terminal::enable_raw_mode()?;
        IS_ENTERED.store(true, SeqCst);
        execute!(stdout(), EnterAlternateScreen)?;
        self.0.clear()
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.0.draw(draw).map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        leave();
    }
}

pub fn leave() {
    if IS_ENTERED.swap(false, SeqCst) {
        let _ = terminal::disable_raw_mode();
        let _ = execute!(stdout(), LeaveAlternateScreen, cursor::Show);
    }
}

/// Makes a panic in any thread restore the terminal, print its message and end the program.
fn leave_on_panic() {
    let tell = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        leave();
        tell(panic);
        process::exit(101);
    }));
}

#[cfg(test)]
mod tests {
    use std::{env, thread};

    use super::*;

    #[test]
    fn a_panic_in_another_thread_gives_the_terminal_back_and_ends_the_program() {
        const CHILD: &str = "KEEL_TEST_PANICS";
        if env::var_os(CHILD).is_some() {
            leave_on_panic();
            IS_ENTERED.store(true, SeqCst);
            let _ = thread::spawn(|| panic!("on purpose")).join();
            return;
        }
        let mut child = process::Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(CHILD, "1");
        let output = child.output().unwrap();
        assert_eq!(output.status.code(), Some(101));
        assert!(output.stdout.ends_with(b"\x1b[?1049l\x1b[?25h"), "{output:?}");
    }
}
