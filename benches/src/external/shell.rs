//! Sends statements to the `datafusion-cuda` shell, and parses its output.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, path, thread};

use nix::pty::openpty;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use tempfile::TempDir;

use super::process::{Process, StderrTarget};
use super::{StatementStats, format_sql_literal};
use crate::Result;
use crate::options::Options;
use crate::statistics::to_milliseconds;

const PROMPT: &str = "\n> ";
/// The shell is considered idle after it uses no CPU time for this interval.
const IDLE_INTERVAL: Duration = Duration::from_millis(200);

pub struct Shell {
    process: Process,
    /// The shell's working directory, which receives its history file.
    _directory: TempDir,
}

impl Shell {
    /// Starts the shell with `gpu.mode=off`, so that it opens no GPU until the mode is changed.
    pub fn spawn(options: &Options) -> Result<Self> {
        let directory = TempDir::new()?;
        let mut command = match options.shell.components().count() {
            1 => Command::new(&options.shell),
            _ => Command::new(path::absolute(&options.shell)?),
        };
        command
            .args(["--format", "table", "--set", "gpu.mode=off"])
            .env("TERM", "dumb")
            .env_remove("RUST_LOG")
            .current_dir(&directory);

        // The shell reads a pipe to EOF before executing, so use a PTY. Raw mode has no line limit.
        let terminal = openpty(None, None)?;
        let mut mode = tcgetattr(&terminal.slave)?;
        cfmakeraw(&mut mode);
        tcsetattr(&terminal.slave, SetArg::TCSANOW, &mode)?;
        // The duplicates are close-on-exec, so the shell reads EOF when this process exits.
        let input = (terminal.slave.try_clone()?, terminal.master.try_clone()?);
        drop(terminal);

        let mut process = Process::spawn(command, input, StderrTarget::Responses)?;
        process.send_request("", PROMPT, Some(options.get_timeout()))?;
        Ok(Self {
            process,
            _directory: directory,
        })
    }

    /// Times `sql` from sending it to the next prompt.
    pub(super) fn execute_sql(
        &mut self,
        sql: &str,
        timeout: Option<Duration>,
    ) -> Result<StatementStats> {
        // The semicolon is on its own line, in case `sql` ends in a comment.
        let statement = format!("{}\n;\n", sql.trim_end().trim_end_matches(';'));
        let start = Instant::now();
        let output = self.process.send_request(&statement, PROMPT, timeout)?;
        let ms = to_milliseconds(start.elapsed());
        let parse_row_count = |line: &str| line.split_once(" row(s) fetched")?.0.parse().ok();
        let row_count = output
            .lines()
            .rev()
            .find_map(parse_row_count)
            .ok_or(output.trim())?;
        Ok(StatementStats { ms, row_count })
    }

    pub fn register_parquet(&mut self, table: &str, directory: &str) -> Result<()> {
        self.execute_sql(&format_create_external_table(table, directory), None)
            .map(drop)
    }

    /// Loads Parquet files, with the types of the Arrow schema that they were written from.
    pub fn register_memory(&mut self, table: &str, directory: &str) -> Result<()> {
        for sql in [
            format_create_external_table("files", directory)
                + " OPTIONS ('format.schema_force_view_types' 'false')",
            format!("CREATE TABLE {table} AS SELECT * FROM files"),
            "DROP TABLE files".into(),
        ] {
            self.execute_sql(&sql, None)?;
        }
        Ok(())
    }

    /// Polls the shell's CPU time, since it has no statement that waits for background work.
    pub fn wait_until_idle(&self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < timeout {
            let previous_ticks = self.read_cpu_ticks()?;
            thread::sleep(IDLE_INTERVAL);
            if self.read_cpu_ticks()? == previous_ticks {
                return Ok(());
            }
        }
        Err(format!("the shell is not idle after {timeout:?}").into())
    }

    fn read_cpu_ticks(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/stat", self.process.get_pid()))?;
        let (_, fields) = status
            .rsplit_once(") ")
            .ok_or("malformed /proc/PID/stat of the shell")?;
        let user_and_system_ticks = fields.split(' ').skip(11).take(2);
        user_and_system_ticks
            .map(|ticks| Ok(ticks.parse::<u64>()?))
            .sum()
    }
}

fn format_create_external_table(table: &str, directory: &str) -> String {
    let location = format_sql_literal(directory);
    format!("CREATE EXTERNAL TABLE {table} STORED AS PARQUET LOCATION {location}")
}
