//! A job's life: connect to every rank's shell, start them together, and stop them all at the first failure.

use std::io::ErrorKind;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};
use signal_hook::iterator::Signals;

use super::master::Ends;
use super::output::Stream;
use super::session::{Report, Session};
use super::{Plan, script};
use crate::session::Event;

/// sshd refuses some callers once ten have not yet logged in (MaxStartups), and others may be calling too.
const LOGINS_PER_HOST: usize = 4;
/// What a loaded host gets, beyond the grace period, to say that its rank has ended.
const STOP_MARGIN: Duration = Duration::from_secs(5);
/// ssh's own exit code for a connection that failed.
const UNREACHABLE: u8 = 255;
/// A shell reports death by a signal as this plus its number.
const SIGNALLED: u8 = 128;

pub struct Failure {
    pub code: u8,
    pub cause: String,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Connecting,
    Copying,
    Ready,
    Running,
    Exited,
    Closed,
}

struct Rank {
    state: State,
    session: Option<Session>,
    deadline: Option<Instant>,
    /// The code with which its shell refused to start it.
    refusal: Option<u8>,
}

struct Job<'a> {
    plan: &'a Plan,
    events: Sender<Event>,
    ranks: Vec<Rank>,
    ends: Vec<Option<Ends>>,
    port: Option<u16>,
    failure: Option<Failure>,
}

/// Returns the first failure, once every rank has ended.
pub fn run(plan: &Plan) -> Result<Option<Failure>> {
    let (events, received) = mpsc::channel();
    // Any other signal kills the launcher, and the ranks then stop because their input has closed.
    let (mut signals, signalled) = (Signals::new([SIGINT, SIGTERM]).context("cannot catch signals")?, events.clone());
    std::thread::spawn(move || signals.forever().try_for_each(|signal| signalled.send(Event::Signal(signal))));

    let waiting = |_| Rank { state: State::Waiting, session: None, deadline: None, refusal: None };
    let (ranks, ends) = (plan.placements.iter().map(waiting).collect(), vec![None; plan.placements.len()]);
    let mut job = Job { plan, events, ranks, ends, port: plan.master.port, failure: None };
    loop {
        job.connect()?;
        job.start_if_all_are_ready();
        if job.all_are(State::Closed) {
            return Ok(job.failure);
        }
        let next = job.ranks.iter().zip(0..).filter_map(|(rank, number)| Some((rank.deadline?, number))).min();
        let patience = next.map_or(Duration::MAX, |(deadline, _)| deadline.saturating_duration_since(Instant::now()));
        match received.recv_timeout(patience) {
            Ok(Event::Rank(rank, report)) => job.hear(rank, report),
            Ok(Event::Signal(SIGINT)) if job.failure.is_some() => return Ok(job.failure),
            Ok(Event::Signal(signal)) => job.fail(SIGNALLED + signal as u8, format!("stopped by {}", name_of(signal))),
            Ok(Event::OutputFailed(error)) => {
                let code = if error.kind() == ErrorKind::BrokenPipe { SIGNALLED + SIGPIPE as u8 } else { 1 };
                job.fail(code, format!("cannot write the ranks' output: {error}"));
            }
            Err(_) => next.into_iter().for_each(|(_, rank)| job.give_up_on(rank)),
        }
    }
}

impl Job<'_> {
    fn all_are(&self, state: State) -> bool {
        self.ranks.iter().all(|rank| rank.state == state)
    }

    /// Opens as many connections as the limits allow.
    fn connect(&mut self) -> Result<()> {
        let placements = &self.plan.placements;
        let is_opening = |rank: &Rank| matches!(rank.state, State::Connecting | State::Copying);
        let mut opening: Vec<usize> = self
            .ranks
            .iter()
            .zip(placements)
            .filter(|(rank, _)| is_opening(rank))
            .map(|(_, placement)| placement.node)
            .collect();
        for (rank, placement) in self.ranks.iter_mut().zip(placements).filter(|(rank, _)| rank.state == State::Waiting)
        {
            if opening.len() >= self.plan.fanout {
                break;
            }
            if opening.iter().filter(|&&node| node == placement.node).count() < LOGINS_PER_HOST {
                rank.session = Some(Session::open(self.plan, placement, &self.events)?);
                (rank.state, rank.deadline) =
                    (State::Connecting, Some(Instant::now() + self.plan.script.timeouts.connect));
                opening.push(placement.node);
            }
        }
        Ok(())
    }

    fn start_if_all_are_ready(&mut self) {
        if let Some(port) = self.port.filter(|_| self.all_are(State::Ready)) {
            let line = script::start_line(&self.plan.master.host(&self.plan.placements, &self.ends), port);
            for rank in &mut self.ranks {
                rank.session.iter().for_each(|session| session.start(&line));
                rank.state = State::Running;
            }
        }
    }

    fn hear(&mut self, number: usize, report: Report) {
        let (who, stop_by) = (self.describe(number), self.stop_by());
        let rank = &mut self.ranks[number];
        match (report, rank.state) {
            (Report::WantsProgram, State::Connecting) => {
                // A copy may be slow. If the host is lost meanwhile, ssh's keep-alives find that out.
                (rank.state, rank.deadline) = (State::Copying, None);
                if let Some((session, program)) = rank.session.as_ref().zip(self.plan.script.program.as_ref()) {
                    session.send_program(program.bytes.clone());
                }
            }
            (Report::Reserved(port), State::Connecting | State::Copying) => self.port = Some(port),
            (Report::Ready(ends), State::Connecting | State::Copying) => {
                (rank.state, rank.deadline, self.ends[number]) = (State::Ready, None, ends);
            }
            (Report::Exited(code), State::Connecting | State::Copying) => rank.refusal = Some(code),
            (Report::Exited(code), State::Running) => {
                rank.state = State::Exited;
                rank.session.iter_mut().for_each(Session::hang_up);
                if code != 0 {
                    self.fail(code, format!("{who} failed with {}", describe_code(code)));
                }
            }
            // Only now is all of its output through, however slowly ours is being read.
            (Report::Exited(_), State::Exited) => rank.deadline = Some(stop_by),
            (Report::Closed { last_error_line }, state) => {
                let code = rank.refusal.unwrap_or(UNREACHABLE);
                let said = last_error_line.trim_end_matches('.');
                let said = if said.is_empty() { "the connection closed" } else { said };
                self.close(number);
                match state {
                    State::Exited | State::Closed => {}
                    State::Running => self.fail(code, format!("lost {who}: {said}")),
                    _ if code != UNREACHABLE => self.fail(code, format!("cannot start {who}: {said}")),
                    _ => self.fail(code, format!("cannot start {who}: {said}; {}", self.login_advice(number))),
                }
            }
            _ => {}
        }
    }

    fn give_up_on(&mut self, number: usize) {
        let (who, state, timeouts) = (self.describe(number), self.ranks[number].state, self.plan.script.timeouts);
        self.close(number);
        match state {
            State::Connecting => {
                let (limit, advice) = (timeouts.connect.as_secs(), self.login_advice(number));
                let cause = format!("cannot start {who}: no login in {limit} s; {advice}, or raise --connect-timeout");
                self.fail(UNREACHABLE, cause);
            }
            State::Running => {
                let limit = (timeouts.lost_after + timeouts.grace).as_secs();
                notify(&format!("{who} has not confirmed its end; its host stops it within {limit} s"));
            }
            _ => {}
        }
    }

    /// Only the first failure counts: the later ones follow from it.
    fn fail(&mut self, code: u8, cause: String) {
        if self.failure.is_some() {
            return;
        }
        let stop_by = self.stop_by();
        for number in 0..self.ranks.len() {
            let rank = &mut self.ranks[number];
            match rank.state {
                State::Running => {
                    rank.session.iter_mut().for_each(Session::hang_up);
                    rank.deadline = Some(stop_by);
                }
                State::Exited => {}
                _ => self.close(number),
            }
        }
        if self.ranks.iter().any(|rank| rank.state == State::Running) {
            notify(&format!("{cause}; stopping every rank"));
        }
        self.failure = Some(Failure { code, cause });
    }

    fn close(&mut self, number: usize) {
        self.ranks[number] = Rank { state: State::Closed, session: None, deadline: None, refusal: None };
    }

    fn stop_by(&self) -> Instant {
        Instant::now() + self.plan.script.timeouts.grace + STOP_MARGIN
    }

    fn describe(&self, number: usize) -> String {
        format!("rank {number} on {}", self.plan.placements[number].host.name)
    }

    fn login_advice(&self, number: usize) -> String {
        self.plan.shell.advice(&self.plan.placements[number].host)
    }
}

fn notify(notice: &str) {
    let _ = Stream::Stderr.write(format!("braid launch: {notice}\n").as_bytes());
}

fn name_of(signal: i32) -> &'static str {
    Signal::try_from(signal).map_or("a signal", Signal::as_str)
}

fn describe_code(code: u8) -> String {
    match code.checked_sub(SIGNALLED).and_then(|signal| Signal::try_from(i32::from(signal)).ok()) {
        Some(signal) => format!("exit code {code} ({signal})"),
        None => format!("exit code {code}"),
    }
}
