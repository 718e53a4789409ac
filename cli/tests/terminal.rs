//! Runs the shell under a pseudo-terminal, to test its interactive behavior.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(120);
const LONG_RUNNING_QUERY: &str = "SELECT max(value % 7) FROM range(1000000000000000)";
const CTRL_C: &str = "\x03";
const ERASE_LINE: &str = "\x1b[2K";

struct Terminal {
    shell: Child,
    master: File,
    output_receiver: Receiver<Vec<u8>>,
    unread_output: Vec<u8>,
    directory: TempDir,
}

/// Returns the master and the slave of a new pseudo-terminal.
fn open_terminal() -> (File, File) {
    let (mut master, mut slave) = (0, 0);
    let size = libc::winsize {
        ws_row: 24,
        ws_col: 120,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the pointers are valid or may be null, and nothing else owns the new descriptors.
    unsafe {
        let status = libc::openpty(&mut master, &mut slave, ptr::null_mut(), ptr::null(), &size);
        assert_eq!(status, 0, "{}", io::Error::last_os_error());
        // Unlike the originals, copies are not inherited by the shells of other tests.
        let duplicate_file = |descriptor| File::from_raw_fd(descriptor).try_clone().unwrap();
        (duplicate_file(master), duplicate_file(slave))
    }
}

impl Terminal {
    fn spawn_shell(arguments: &[&str]) -> Self {
        Self::spawn_shell_with_stderr(arguments, None)
    }

    /// Standard error goes to the terminal too, unless `stderr` is given.
    fn spawn_shell_with_stderr(arguments: &[&str], stderr: Option<Stdio>) -> Self {
        let (directory, (master, slave)) = (TempDir::new().unwrap(), open_terminal());
        let create_stdio = || Stdio::from(slave.try_clone().unwrap());
        let mut command = Command::new(env!("CARGO_BIN_EXE_datafusion-cuda"));
        command
            .args(arguments)
            .current_dir(&directory)
            .env("TERM", "xterm")
            .env("CUDA_VISIBLE_DEVICES", "-1")
            .stdin(create_stdio())
            .stdout(create_stdio())
            .stderr(stderr.unwrap_or_else(create_stdio));
        // SAFETY: these calls may be made after a fork. They set the controlling terminal.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                if libc::setsid() < 0 || libc::ioctl(0, libc::TIOCSCTTY, 0) < 0 {
                    return Err(io::Error::last_os_error());
                }
                Ok(())
            });
        }

        let (sender, output_receiver) = channel();
        let mut output = master.try_clone().unwrap();
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(byte_count @ 1..) = output.read(&mut buffer)
                && sender.send(buffer[..byte_count].to_vec()).is_ok()
            {}
        });
        Self {
            shell: command.spawn().unwrap(),
            master,
            output_receiver,
            unread_output: Vec::new(),
            directory,
        }
    }

    fn send_keys(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for the prompt, and types a line.
    fn enter_line(&mut self, line: &str) {
        self.read_until("> ");
        self.send_keys(&format!("{line}\r"));
    }

    /// Returns the shell's output up to the next occurrence of `pattern`.
    fn read_until(&mut self, pattern: &str) -> String {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let mut windows = self.unread_output.windows(pattern.len());
            if let Some(index) = windows.position(|window| window == pattern.as_bytes()) {
                let read: Vec<_> = self.unread_output.drain(..index + pattern.len()).collect();
                return String::from_utf8_lossy(&read[..index]).into_owned();
            }
            let remaining_time = deadline.saturating_duration_since(Instant::now());
            match self.output_receiver.recv_timeout(remaining_time) {
                Ok(chunk) => self.unread_output.extend(chunk),
                Err(_) => panic!(
                    "no {pattern:?} in {:?}",
                    String::from_utf8_lossy(&self.unread_output)
                ),
            }
        }
    }

    /// Fails unless the shell uses at most one CPU tick in 500 ms within `TIMEOUT`.
    fn wait_until_idle(&self) {
        let read_cpu_ticks = || {
            let status = fs::read_to_string(format!("/proc/{}/stat", self.shell.id())).unwrap();
            let times = status
                .rsplit(") ")
                .next()
                .unwrap()
                .split(' ')
                .skip(11)
                .take(2);
            times.map(|time| time.parse::<u64>().unwrap()).sum::<u64>()
        };
        let start = Instant::now();
        loop {
            let before = read_cpu_ticks();
            thread::sleep(Duration::from_millis(500));
            if read_cpu_ticks() - before <= 1 {
                return;
            }
            assert!(
                start.elapsed() < TIMEOUT,
                "the shell is still busy after {TIMEOUT:?}"
            );
        }
    }

    fn cancel_statement(&mut self) {
        self.send_keys(CTRL_C);
        self.wait_until_idle();
        self.enter_line("SELECT 6 * 7 AS product;");
        self.read_until("| 42 ");
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

#[test]
fn ctrl_c_cancels_a_statement_without_exiting() {
    let mut terminal = Terminal::spawn_shell(&[]);
    fs::write(
        terminal.directory.path().join("long.sql"),
        format!("{LONG_RUNNING_QUERY};"),
    )
    .unwrap();
    for line in [
        &format!("{LONG_RUNNING_QUERY};"),
        &format!("CREATE TABLE t AS {LONG_RUNNING_QUERY};"),
        r"\i long.sql",
    ] {
        terminal.enter_line(line);
        terminal.read_until(" rows read");
        terminal.cancel_statement();
    }
    terminal.enter_line("SELECT * FROM t;");
    terminal.read_until("not found");
    terminal.enter_line(r"\q");
    assert!(terminal.shell.wait().unwrap().success());
}

#[test]
fn ctrl_c_stops_a_query_on_the_gpu() {
    let mut terminal = Terminal::spawn_shell(&[
        "--set=gpu.device=emulator",
        "--set=gpu.mode=force",
        "--set=gpu.chunk_rows=100000",
    ]);
    terminal.enter_line(&format!("{LONG_RUNNING_QUERY};"));
    terminal.read_until(" sent to the GPU, ");
    terminal.cancel_statement();
}

#[test]
fn ctrl_c_ends_a_script() {
    let mut terminal = Terminal::spawn_shell(&["-c", LONG_RUNNING_QUERY]);
    terminal.read_until(" rows read");
    terminal.send_keys(CTRL_C);
    assert_eq!(terminal.shell.wait().unwrap().signal(), Some(libc::SIGINT));
}

/// Runs `sql` with a doubling row count until it shows progress. Returns the shell's output between
/// the last progress update and `end_marker`.
fn read_after_progress(terminal: &mut Terminal, sql: &str, end_marker: &str) -> String {
    for row_count in (20..50).map(|bits| 1u64 << bits) {
        terminal.enter_line(&format!("{};", sql.replace("ROWS", &row_count.to_string())));
        if let Some((_, rest)) = terminal.read_until(end_marker).rsplit_once(" rows read") {
            return rest.into();
        }
    }
    panic!("no progress was shown");
}

#[test]
fn progress_is_erased_before_a_result_or_an_error() {
    let mut terminal = Terminal::spawn_shell(&[]);
    for (sql, end_marker) in [
        ("SELECT max(value % 7) FROM range(ROWS)", "+--"),
        (
            "SELECT value FROM range(ROWS) WHERE value % ROWS = 1",
            "+--",
        ),
        (
            "SELECT max(1 / (ROWS - 1 - value)) FROM range(ROWS)",
            "Arrow error",
        ),
    ] {
        let rest = read_after_progress(&mut terminal, sql, end_marker);
        assert!(rest.contains(ERASE_LINE), "{sql}: {rest:?}");
    }
}

#[test]
fn progress_is_neither_piped_nor_shown_when_quiet() {
    let mut piped = Terminal::spawn_shell_with_stderr(&[], Some(Stdio::piped()));
    let mut quiet = Terminal::spawn_shell(&["-q"]);
    for terminal in [&mut piped, &mut quiet] {
        terminal.enter_line(&format!("{LONG_RUNNING_QUERY};"));
        thread::sleep(Duration::from_secs(3));
        terminal.send_keys(CTRL_C);
        assert!(!terminal.read_until("^C").contains("running"));
    }
    piped.shell.kill().unwrap();
    let errors = io::read_to_string(piped.shell.stderr.take().unwrap()).unwrap();
    assert!(!errors.contains("running"), "{errors}");
}
