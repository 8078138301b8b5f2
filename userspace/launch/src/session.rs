//! One rank's connection: the ssh process, and the threads that feed it and read it.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::hosts::{Host, Placement};
use super::master::Ends;
use super::output::{Piece, Relay, Stream};
use super::{Plan, Timeouts, variables};

/// Signs of life in one `--lost-after`, so that a late one does not end a job.
const BEATS: u32 = 4;

/// How to get a shell on a host.
pub struct Shell {
    ssh: Vec<String>,
    sudo: bool,
}

impl Shell {
    pub fn new(ssh: &str, sudo: bool, timeouts: Timeouts) -> Result<Shell> {
        let mut ssh = shell_words::split(ssh).context("bad --ssh")?;
        ensure!(!ssh.is_empty(), "--ssh is empty; give a command, such as 'ssh -i KEY'");
        // ssh keeps the first value that it gets, so the user's options win.
        let options = [
            "BatchMode=yes".to_owned(),
            // A shared connection carries only ten sessions (sshd's MaxSessions).
            "ControlPath=none".to_owned(),
            "ClearAllForwardings=yes".to_owned(),
            "RemoteCommand=none".to_owned(),
            format!("ServerAliveInterval={}", (timeouts.lost_after / BEATS).as_secs()),
            format!("ServerAliveCountMax={}", BEATS - 1),
        ];
        ssh.extend(options.into_iter().flat_map(|option| ["-o".to_owned(), option]));
        Ok(Shell { ssh, sudo })
    }

    /// What to try when no shell came.
    pub fn advice(&self, host: &Host) -> String {
        let ssh = if host.is_local() { String::new() } else { format!("ssh {host} ") };
        format!("check that `{ssh}{}true` works without asking anything", if self.sudo { "sudo " } else { "" })
    }

    fn on(&self, host: &Host) -> Command {
        let shell: &[&str] = if self.sudo { &["sudo", "-n", "sh", "-s"] } else { &["sh", "-s"] };
        if host.is_local() {
            let mut command = Command::new(shell[0]);
            command.args(&shell[1..]);
            return command;
        }
        let mut command = Command::new(&self.ssh[0]);
        command.args(&self.ssh[1..]).arg("-T");
        command.args(host.ssh_port.iter().flat_map(|port| ["-p".to_owned(), port.to_string()]));
        // The login shell may be any kind, so it gets only these fixed words.
        command.arg("--").arg(host.to_string()).arg(format!("exec {} -- $SSH_CONNECTION", shell.join(" ")));
        command
    }
}

/// What a session has to tell.
pub enum Report {
    WantsProgram,
    /// Rank 0's shell holds this port and the one before it against other launches.
    Reserved(u16),
    Ready(Option<Ends>),
    /// Comes once on each stream, after all that the rank wrote there.
    Exited(u8),
    Closed {
        last_error_line: String,
    },
}

enum Order {
    Program(Arc<[u8]>),
    Start(String),
}

pub struct Session {
    child: Child,
    orders: Option<Sender<Order>>,
}

impl Session {
    pub fn open(plan: &Plan, placement: &Placement, events: &Sender<Event>) -> Result<Session> {
        let mut command = plan.shell.on(&placement.host);
        variables::kept_back().iter().for_each(|name| _ = command.env_remove(name));
        // In a group of its own, ssh outlives Ctrl-C and relays the rank's last words.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let program = command.get_program().display().to_string();
        let mut child = command.spawn().with_context(|| format!("cannot run {program}; install it, or see --ssh"))?;
        let ((stdin, stdout), stderr) =
            child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take()).expect("all three are piped");
        let (orders, received) = mpsc::channel();
        let session = Session { child, orders: Some(orders) };

        let mark = format!("braid-{:016x}", fastrand::u64(..));
        let label =
            if plan.labelled { format!("[{} {}] ", placement.rank, placement.host.name) } else { String::new() };
        let (script, beat) = (plan.script.render(placement, &mark), plan.script.timeouts.lost_after / BEATS);
        // If the shell has gone, the readers say so.
        spawn(move || drop(feed(stdin, &script, &received, beat)))?;
        let (relay, emit) = (Relay::new(&label, &mark), emitter(placement.rank, Stream::Stderr, events.clone()));
        let errors = spawn(move || relay.run(stderr, emit))?;
        let (relay, rank, events) = (Relay::new(&label, &mark), placement.rank, events.clone());
        spawn(move || {
            relay.run(stdout, emitter(rank, Stream::Stdout, events.clone()));
            let last_error_line = errors.join().unwrap_or_default();
            let _ = events.send(Event::Rank(rank, Report::Closed { last_error_line }));
        })?;
        Ok(session)
    }

    pub fn send_program(&self, bytes: Arc<[u8]>) {
        self.order(Order::Program(bytes));
    }

    pub fn start(&self, line: &str) {
        self.order(Order::Start(line.into()));
    }

    /// Closes the shell's input, at which `watch.sh` stops whatever is left of the rank.
    pub fn hang_up(&mut self) {
        self.orders = None;
    }

    fn order(&self, order: Order) {
        if let Some(orders) = &self.orders {
            let _ = orders.send(order);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A shell that sudo started cannot be killed, and ends with its input.
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new().spawn(work).context("cannot start a thread; raise `ulimit -u`")
}

/// In a thread of its own, the heartbeat goes on while the launcher's output is held up.
fn feed(mut shell: ChildStdin, script: &[u8], orders: &Receiver<Order>, beat: Duration) -> io::Result<()> {
    shell.write_all(script)?;
    let mut started = false;
    loop {
        match orders.recv_timeout(beat) {
            Ok(Order::Program(bytes)) => shell.write_all(&bytes)?,
            Ok(Order::Start(line)) => {
                shell.write_all(line.as_bytes())?;
                started = true;
            }
            Err(RecvTimeoutError::Timeout) if started => shell.write_all(b".")?,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

fn emitter(rank: usize, stream: Stream, events: Sender<Event>) -> impl FnMut(Piece) {
    move |piece| {
        let event = match piece {
            Piece::Lines(lines) => stream.write(lines).err().map(Event::OutputFailed),
            Piece::Message(message) => parse(message).map(|report| Event::Rank(rank, report)),
        };
        if let Some(event) = event {
            let _ = events.send(event);
        }
    }
}

fn parse(message: &str) -> Option<Report> {
    match message.split_once(' ').unwrap_or((message, "")) {
        ("copy", _) => Some(Report::WantsProgram),
        ("port", port) => port.parse().ok().filter(|&port| port > 1).map(Report::Reserved),
        ("ready", connection) => Some(Report::Ready(Ends::parse(connection))),
        ("exit", code) => code.parse().ok().map(Report::Exited),
        _ => None,
    }
}

pub enum Event {
    Rank(usize, Report),
    Signal(i32),
    OutputFailed(io::Error),
}
