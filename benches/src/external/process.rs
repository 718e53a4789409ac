//! A child process that serves one request at a time.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use crate::Result;

/// The destination of the child's standard error.
#[derive(PartialEq)]
pub enum StderrTarget {
    Inherit,
    Responses,
}

pub struct Process {
    program: String,
    child: Child,
    request_writer: File,
    /// A socket, because a pipe has no read timeout.
    response_reader: UnixStream,
}

impl Process {
    /// `input` is the child's end of its standard input, followed by the parent's end.
    pub fn spawn(
        mut command: Command,
        input: (OwnedFd, OwnedFd),
        stderr_target: StderrTarget,
    ) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let (output, response_reader) = UnixStream::pair()?;
        let output = OwnedFd::from(output);
        if stderr_target == StderrTarget::Responses {
            command.stderr(output.try_clone()?);
        }
        let child = (command.stdin(input.0).stdout(output).spawn())
            .map_err(|error| format!("cannot start {program}: {error}"))?;
        Ok(Self {
            program,
            child,
            request_writer: input.1.into(),
            response_reader,
        })
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends `request`, and returns the child's output up to `terminator`.
    pub fn send_request(
        &mut self,
        request: &str,
        terminator: &str,
        timeout: Option<Duration>,
    ) -> Result<String> {
        self.response_reader.set_read_timeout(timeout)?;
        // If the child has exited, the read below detects that and captures its final output.
        self.request_writer.write_all(request.as_bytes()).ok();
        let (mut response, mut buffer) = (Vec::new(), [0; 8192]);
        while !response.ends_with(terminator.as_bytes()) {
            match self.response_reader.read(&mut buffer) {
                Ok(0) => {
                    let (status, output) = (self.child.wait()?, String::from_utf8_lossy(&response));
                    let message = format!("{} exited ({status}) {output}", self.program);
                    return Err(message.trim_end().into());
                }
                Ok(byte_count) => response.extend(&buffer[..byte_count]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    // A late response would be attributed to the next request.
                    self.terminate_child();
                    return Err(format!("timed out after {:?}", timeout.unwrap_or_default()).into());
                }
                Err(error) => return Err(error.into()),
            }
        }
        response.truncate(response.len() - terminator.len());
        Ok(String::from_utf8_lossy(&response).into_owned())
    }

    /// Returns after the child has exited, which releases its GPU memory.
    fn terminate_child(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.terminate_child();
    }
}
