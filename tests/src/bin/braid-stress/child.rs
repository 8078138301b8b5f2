//! A worker, as its supervisor sees it.

use std::io::{BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use xtask::process::LAB_KEY;
use xtask::process::POLL_INTERVAL;

use crate::messages::{Order, Report};

/// Far beyond what any order takes on a busy machine, a peer's time-out included.
const PATIENCE: Duration = Duration::from_secs(90);

/// Killed when dropped.
pub struct Child {
    process: process::Child,
    reports: Receiver<String>,
    _records: TempDir,
}

impl Child {
    /// `command` runs this program on a lab's host. What the worker complains of goes to this process's standard error.
    pub fn start(command: &mut Command) -> Result<Child> {
        let records = TempDir::new()?;
        command.arg("worker").env("BRAID_RECORD_DIR", records.path()).envs([LAB_KEY]);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start a worker")?;
        let (lines, (sender, reports)) = (BufReader::new(process.stdout.take().expect("it is piped")), mpsc::channel());
        thread::spawn(move || lines.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Child { process, reports, _records: records })
    }

    pub fn tell(&self, order: &Order) -> Result<()> {
        let (mut input, line) = (self.process.stdin.as_ref().expect("it is piped"), serde_json::to_string(order)?);
        writeln!(input, "{line}").context("a worker has ended")
    }

    pub fn hear(&self) -> Result<Report> {
        match self.reports.recv_timeout(PATIENCE) {
            Ok(line) => Ok(serde_json::from_str(&line)?),
            Err(RecvTimeoutError::Timeout) => bail!("a worker has not answered for {PATIENCE:?}"),
            Err(RecvTimeoutError::Disconnected) => bail!("a worker has ended"),
        }
    }

    pub fn ask(&self, order: &Order) -> Result<Report> {
        self.tell(order).and_then(|()| self.hear())
    }

    /// Waits until it has finished `more` further rounds.
    pub fn await_rounds(&self, more: u64) -> Result<()> {
        let (target, deadline) = (self.ask(&Order::Report)?.rounds + more, Instant::now() + PATIENCE);
        while self.ask(&Order::Report)?.rounds < target {
            ensure!(Instant::now() < deadline, "{more} rounds did not finish in {PATIENCE:?}");
            thread::sleep(5 * POLL_INTERVAL);
        }
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn ask_all(children: &[Child], order: &Order) -> Result<Vec<Report>> {
    children.iter().try_for_each(|child| child.tell(order))?;
    children.iter().map(Child::hear).collect()
}

/// Makes a group of them and sets it to work. Returns their addresses.
pub fn set_to_work(children: &[Child], rest_ms: u64) -> Result<Vec<String>> {
    let members: Vec<_> = ask_all(children, &Order::Listen)?.into_iter().map(|report| report.address).collect();
    ask_all(children, &Order::Form { members: members.clone() })?;
    ask_all(children, &Order::Work { channel: 0, rest_ms }).map(|_| members)
}

/// Ends them in good order, and checks that each succeeded.
pub fn finish_all(mut children: Vec<Child>) -> Result<()> {
    children.iter_mut().for_each(|child| child.process.stdin = None);
    let deadline = Instant::now() + PATIENCE;
    for child in &mut children {
        while child.process.try_wait()?.is_none() {
            ensure!(Instant::now() < deadline, "a worker did not end in {PATIENCE:?}");
            thread::sleep(POLL_INTERVAL);
        }
        let status = child.process.wait()?;
        ensure!(status.success(), "a worker ended with {status}");
    }
    Ok(())
}
