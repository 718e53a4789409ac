//! Workers, each a process of the shell on loopback.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use datafusion_cuda::distributed::{TOKEN_VARIABLE, Url};

use crate::harness::TestResult;

const SHELL_NAME: &str = "datafusion-cuda";

/// The shell that cargo built along with this program, or with this test.
pub fn find_shell() -> TestResult<PathBuf> {
    let executable = env::current_exe()?;
    let mut candidates = executable
        .ancestors()
        .skip(1)
        .take(2)
        .map(|directory| directory.join(SHELL_NAME));
    let create_error =
        || format!("there is no {SHELL_NAME} beside {}", executable.display()).into();
    candidates
        .find(|path| path.is_file())
        .ok_or_else(create_error)
}

/// Killed when it is dropped.
pub struct WorkerProcess {
    process: Child,
    pub address: String,
}

impl WorkerProcess {
    /// With `device` `None`, it sees no GPU.
    pub fn start_worker(
        shell: &Path,
        address: &str,
        device: Option<&str>,
        token: &str,
    ) -> TestResult<Self> {
        let mut command = Command::new(shell);
        command
            .args(["worker", "--listen", address])
            .env(TOKEN_VARIABLE, token);
        match device {
            // Several share the GPU.
            Some(device) => command.args(["--device", device, "--memory-limit", "20%"]),
            None => (command.args(["--device", "0"])).env("CUDA_VISIBLE_DEVICES", "-1"),
        };
        Self::spawn_command(&mut command)
    }

    /// Runs a `worker` command, and waits for it to print its address.
    pub fn spawn_command(command: &mut Command) -> TestResult<Self> {
        let process = command.stdout(Stdio::piped()).spawn();
        let shell = command.get_program();
        let mut worker = Self {
            process: process.map_err(|error| format!("cannot run {}: {error}", shell.display()))?,
            address: String::new(),
        };
        let mut line = String::new();
        if let Some(output) = &mut worker.process.stdout {
            BufReader::new(output).read_line(&mut line)?;
        }
        let address = line.trim_end().strip_prefix("Listening on ");
        worker.address = address.ok_or("the worker did not start")?.into();
        Ok(worker)
    }

    pub fn get_url(&self) -> TestResult<Url> {
        Ok(format!("http://{}", self.address).parse()?)
    }

    /// The CPU time of the process, in ticks of Linux's clock.
    pub fn read_cpu_ticks(&self) -> TestResult<u64> {
        let status = fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        let after_name = status.rsplit(") ").next().unwrap_or_default();
        let times = after_name.split(' ').skip(11).take(2);
        Ok(times.map(str::parse::<u64>).sum::<Result<_, _>>()?)
    }

    pub fn kill_process(&mut self) {
        // Both fail only if the process has exited.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.kill_process();
    }
}
