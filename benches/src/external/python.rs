//! Runs one of the `*_timer.py` scripts. Each request and response is one line of JSON.

use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use tempfile::TempDir;

use super::StatementStats;
use super::process::{Process, StderrTarget};
use crate::Result;
use crate::options::Options;

pub struct Python {
    process: Process,
    /// Contains the scripts and their spill files.
    _directory: TempDir,
}

impl Python {
    /// Starts the interpreter, and returns after `script` has completed its imports.
    pub fn spawn(options: &Options, script: &str) -> Result<Self> {
        let directory = TempDir::new()?;
        let main_path = directory.path().join("main.py");
        fs::write(&main_path, script)?;
        fs::write(directory.path().join("timer.py"), include_str!("timer.py"))?;
        let mut command = Command::new(&options.python);
        command.arg(main_path);
        let (child_end, parent_end) = io::pipe()?;
        let mut process = Process::spawn(
            command,
            (child_end.into(), parent_end.into()),
            StderrTarget::Inherit,
        )?;
        process.send_request("", "ready\n", Some(options.get_timeout()))?;
        Ok(Self {
            process,
            _directory: directory,
        })
    }

    /// `request` is the name of one of the script's actions, followed by its arguments.
    pub(super) fn call_action(
        &mut self,
        request: &[&str],
        timeout: Option<Duration>,
    ) -> Result<StatementStats> {
        let request = serde_json::to_string(request)? + "\n";
        let response = self.process.send_request(&request, "\n", timeout)?;
        Ok(serde_json::from_str::<Result<StatementStats, String>>(
            &response,
        )??)
    }
}
