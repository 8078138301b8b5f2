//! TCP Reno's window with round-robin spraying, as a braid policy.
//!
//! With a scenario file as its argument it runs in the simulator; `--compare` before the file puts every built-in
//! controller, Pudica and ACC beside it. With none it is one of two ranks, named by
//! `BRAID_RANK`, `BRAID_WORLD` and `BRAID_MASTER`, and sends over the real network.

mod acc;
mod pudica;

use std::error::Error;

use braid::policy::{Congestion, Feedback, Instant, Lane, PathId, Paths, Permit, Policy};
use braid::{Config, Group, Membership, Rank, Region};
use braid_sim::{Scenario, run, run_with, table};

struct Reno {
    window: f64,
    last_cut: Instant,
    turn: usize,
}

impl Reno {
    fn new() -> Self {
        Self { window: 128.0 * 1024.0, last_cut: Instant::default(), turn: 0 }
    }
}

impl Policy for Reno {
    fn chunk_size(&mut self, lane: &Lane) -> Permit {
        if (lane.in_flight as f64) < self.window { Permit::Send(4 * lane.packet) } else { Permit::Blocked }
    }

    fn choose_path(&mut self, paths: &mut Paths) -> PathId {
        self.turn = (self.turn + 1) % paths.usable().len();
        paths.usable()[self.turn]
    }

    fn on_ack(&mut self, lane: &Lane, feedback: &Feedback) {
        let packet = lane.packet as f64;
        if feedback.losses.iter().any(|loss| loss.sent > self.last_cut) {
            (self.window, self.last_cut) = ((self.window / 2.0).max(2.0 * packet), lane.now);
        } else {
            self.window += packet * feedback.acked as f64 / self.window;
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let Some(file) = arguments.last() else { return on_the_wire() };
    let mut scenario = Scenario::load(file)?;
    let mut reports = vec![run_with(&scenario, Reno::new)?];
    if arguments[0] == "--compare" {
        reports.extend([run_with(&scenario, pudica::Pudica::default)?, run_with(&scenario, acc::Acc::default)?]);
        reports.iter_mut().zip(["reno", "pudica", "acc"]).for_each(|(report, name)| report.cc = name.into());
        for &cc in Congestion::ALL {
            scenario.cc = cc;
            reports.push(run(&scenario)?);
        }
    }
    print!("{}", table(&reports));
    Ok(())
}

fn on_the_wire() -> Result<(), Box<dyn Error>> {
    let group = Group::join_with(&Membership::from_env()?, &Config::from_env()?, Reno::new)?;
    let channel = group.connection(Rank(group.rank().0 ^ 1))?.channel(0);
    let message: Vec<u8> = (0..16 << 20).map(|at: u32| (at % 251) as u8).collect();
    let receiving = channel.recv(0, Region::zeroed(message.len())?);
    let sending = channel.send(0, Region::copy_of(&message)?);
    if *receiving.wait()?.region != *message {
        return Err("the message changed on the way".into());
    }
    sending.wait()?;
    println!("rank {} exchanged {} bytes, exact, over {}", group.rank(), message.len(), group.endpoint().link());
    Ok(())
}
