//! Child processes that neither outlive their owner nor block it for ever, and the memory that a process may use.

mod memory;

use std::env;
use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

pub use self::memory::available_memory;

/// How often a waiting parent looks at its children: prompt to a person, and no load on the run being measured.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs a short command to its end with a short `input`, and returns what it printed.
pub fn output_of(command: &mut Command, input: &str) -> Result<String> {
    // In its own group, Ctrl-C cannot cut short a step of building or removing a lab.
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run `{}`", describe(command)))?;
    let written = child.stdin.take().expect("stdin is piped").write_all(input.as_bytes());
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{}` failed: {}", describe(command), complaint.trim().replace('\n', "; "));
    written?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Keeps the caller's own `BRAID_*` settings out of a run whose settings are fixed.
pub fn clear_braid_variables(command: &mut Command) {
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"BRAID_")) {
        command.env_remove(name);
    }
}

/// A running process whose output is being collected. Dropping it kills the process.
pub struct Background {
    child: Child,
    readers: Option<[JoinHandle<String>; 2]>,
}

/// How a process ended.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    /// Whether it ran past its deadline and was killed.
    pub overdue: bool,
}

impl Background {
    pub fn start(command: &mut Command) -> Result<Background> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run `{}`", describe(command)))?;
        let stdout = collect(child.stdout.take().expect("stdout is piped"));
        let stderr = collect(child.stderr.take().expect("stderr is piped"));
        Ok(Background { child, readers: Some([stdout, stderr]) })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn has_failed(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(Some(status)) if !status.success())
    }

    /// Waits for the process to end, and kills it if it has not by `deadline`.
    pub fn finish(mut self, deadline: Instant) -> Result<Finished> {
        while self.is_running() && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
        let overdue = self.is_running();
        self.child.kill()?;
        let status = self.child.wait()?;
        let readers = self.readers.take().expect("only `finish` takes the readers");
        let [stdout, stderr] = readers.map(|reader| reader.join().map_err(|_| anyhow!("lost a process's output")));
        Ok(Finished { status, stdout: stdout?, stderr: stderr?, overdue })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn collect(mut pipe: impl Read + Send + 'static) -> JoinHandle<String> {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        // What came before an error is still worth showing.
        let _ = pipe.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_past_its_deadline_is_killed() {
        let finished = Background::start(Command::new("sleep").arg("60")).unwrap().finish(Instant::now()).unwrap();
        assert!(finished.overdue && !finished.status.success());
    }

    #[test]
    fn a_failed_command_is_reported_with_its_complaint() {
        let error = output_of(&mut Command::new("sh"), "echo no such device >&2; exit 1").unwrap_err();
        assert_eq!(error.to_string(), "`sh` failed: no such device");
    }
}
