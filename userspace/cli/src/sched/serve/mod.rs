//! `braid sched serve`: the live scheduler. It keeps nothing that the jobs do not tell it again after a restart.
//!
//! Reports go into the [`Roster`], which makes jobs of them. The [`Governor`] says when those call for a new plan, and
//! `decide` makes one, on a thread of its own so that heartbeats go on.

mod decide;
mod governor;
mod job;
mod roster;
pub mod status;
#[cfg(test)]
mod tests;
mod vote;

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use braid::sched::{Event, Hub};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::decide::Decisions;
use self::governor::Governor;
use self::job::Job;
use self::roster::Roster;
use crate::{process, settings};

/// How often the loop looks for a finished plan or a signal.
const TICK: Duration = Duration::from_millis(50);
/// How often the jobs are gone over: twice in each of their reports.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// A review is followed by this many times its length, so that in a large cluster reviews take a fifth of the time.
const REVIEW_REST: u32 = 4;

#[derive(clap::Args)]
#[command(after_help = "\
Only jobs and operators with the same key are heard: BRAID_KEY, or else ~/.config/braid/key, which is made on first use.")]
pub struct Args {
    /// Where to listen, over TCP
    #[arg(long, env = "BRAID_SCHED_LISTEN", value_name = "IP:PORT", default_value = "0.0.0.0:29700")]
    listen: SocketAddr,
    /// Give classes only, and leave every job on all its paths
    #[arg(long, env = "BRAID_SCHED_CLASSES_ONLY", value_parser = clap::builder::BoolishValueParser::new())]
    classes_only: bool,
    /// Use no key, so that whoever reaches the port can sway the plan [env: BRAID_OPEN]
    #[arg(long)]
    open: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let keyring = settings::keyring(args.open)?;
    // Each endpoint takes a descriptor.
    process::raise_limit_on_open_files()?;
    // As a container's first process, it would otherwise ignore them.
    let stop = process::flag_set_by(&[SIGINT, SIGTERM]).context("cannot handle signals")?;
    let hub = Hub::listen(args.listen, keyring.first()).map_err(|cause| {
        anyhow!("cannot listen on {}: {cause}; give --listen an address of this host and a free port", args.listen)
    })?;
    tracing::info!("listening at {}", hub.address()?);
    if keyring.first().is_none() {
        tracing::warn!("BRAID_OPEN is set, so anyone who reaches this port can sway the plan");
    }
    let mut server = Server {
        hub,
        classes_only: args.classes_only,
        roster: Roster::default(),
        governor: Governor::default(),
        jobs: Vec::new(),
        decisions: Decisions::default(),
        planning: None,
        review_at: Instant::now(),
    };
    while !stop.load(Ordering::Relaxed) {
        server.step()?;
    }
    tracing::info!("stopping; the jobs run on");
    Ok(())
}

struct Server<'a> {
    hub: Hub<'a>,
    classes_only: bool,
    roster: Roster,
    governor: Governor,
    /// As of the last review.
    jobs: Vec<Job>,
    decisions: Decisions,
    planning: Option<JoinHandle<Decisions>>,
    review_at: Instant,
}

impl Server<'_> {
    fn step(&mut self) -> Result<()> {
        for (caller, event) in self.hub.wait(TICK).context("cannot wait for the jobs")? {
            match event {
                Event::Asked => self.hub.answer(caller, status::describe(&self.jobs, &self.decisions)),
                event => self.roster.note(caller, event),
            }
        }
        let now = Instant::now();
        if let Some(planning) = self.planning.take_if(|planning| planning.is_finished()) {
            let decisions = planning.join().map_err(|_| anyhow!("the planner failed"))?;
            decisions.log(&self.decisions);
            (self.decisions, self.review_at) = (decisions, now);
        }
        if now >= self.review_at {
            self.review(now)?;
            self.review_at = Instant::now() + REVIEW_INTERVAL.max(REVIEW_REST * now.elapsed());
        }
        Ok(())
    }

    fn review(&mut self, now: Instant) -> Result<()> {
        self.jobs = self.roster.jobs();
        if self.planning.is_none()
            && let Some(brief) = self.governor.review(&self.jobs, now)
        {
            let (before, classes_only) = (self.decisions.clone(), self.classes_only);
            let planning = thread::Builder::new().spawn(move || decide::decide(brief, &before, classes_only));
            self.planning = Some(planning.context("cannot start a thread")?);
        }
        for job in &self.jobs {
            // A job that no plan has seen keeps what orders it has, which may be those from before a restart.
            let Some(verdict) = self.decisions.verdicts.get(&job.name) else { continue };
            for (caller, orders) in self.roster.new_orders(job, verdict) {
                self.hub.order(caller, orders);
            }
        }
        Ok(())
    }
}
