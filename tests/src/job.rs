//! A command line for `braid bench`.

use std::collections::BTreeMap;

use xtask::process::{Background, clear_braid_variables};

use crate::{Rank, Ranks, Row, Testbed};

#[derive(Clone)]
pub struct Job<'a> {
    testbed: &'a Testbed,
    op: String,
    /// Flags, and variables, which are the names without dashes.
    settings: BTreeMap<&'static str, String>,
    unprivileged: bool,
}

impl<'a> Job<'a> {
    /// The sizes take a message through each regime: one packet, eager, announced, and several windows. `auto` has
    /// the most links to choose from when it may attach the XDP program.
    pub(crate) fn new(testbed: &'a Testbed, op: &str) -> Self {
        let job = Job { testbed, op: op.into(), settings: BTreeMap::new(), unprivileged: false };
        job.set("--sizes", "64,20000,70000,1M")
            .set("--iters", 3)
            .set("--warmup", 1)
            .set("--join-timeout", 20)
            .set("BRAID_ATTACH", 1)
    }

    /// Sets or replaces a flag (`--paths`) or a variable (`BRAID_KEY`).
    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.settings.insert(name, value.to_string());
        self
    }

    /// Lasts a few seconds on the default fabric, which leaves time to break something while it runs.
    pub fn long(self) -> Self {
        self.set("--sizes", "1M").set("--iters", 40)
    }

    /// Lasts until the test drops it.
    pub fn endless(self, size: &str) -> Self {
        self.set("--sizes", size).set("--iters", 1).set("--warmup", 1_000_000)
    }

    /// Runs as an ordinary user, with 1,024 descriptors.
    pub fn unprivileged(self) -> Self {
        Job { unprivileged: true, ..self }
    }

    /// Starts one rank, on the host with its number.
    pub fn start_rank(&self, rank: usize) -> Rank {
        self.start_on(rank, rank)
    }

    pub fn start_on(&self, host: usize, rank: usize) -> Rank {
        let job = self.clone().set("--rank", rank);
        let mut command = if job.unprivileged { job.testbed.unprivileged_braid(host) } else { job.testbed.braid(host) };
        clear_braid_variables(&mut command);
        command.args(["bench", &job.op, "--json"]);
        for (name, value) in &job.settings {
            if name.starts_with("--") {
                command.arg(format!("{name}={value}"))
            } else {
                command.env(name, value)
            };
        }
        Rank::new(rank, Background::start(&mut command).unwrap())
    }

    pub fn start(&self) -> Ranks {
        Ranks((0..self.world()).map(|rank| self.start_rank(rank)).collect())
    }

    /// Runs every rank to its end, and checks the results.
    pub fn run_exact(&self) -> Vec<Row> {
        self.assert_exact(self.start())
    }

    /// Checks that every rank succeeds, and that rank 0 reports on this very job with nothing wrong.
    pub fn assert_exact(&self, ranks: Ranks) -> Vec<Row> {
        let rows = ranks.succeed();
        assert_eq!(rows.len(), self.settings["--sizes"].split(',').count(), "{rows:?}");
        for row in &rows {
            let iters = self.settings["--iters"].parse().unwrap();
            assert_eq!((&row.op, row.world, row.iters, row.wrong), (&self.op, self.world(), iters, 0), "{row:?}");
        }
        rows
    }

    fn world(&self) -> usize {
        self.settings["--world"].parse().unwrap()
    }
}
