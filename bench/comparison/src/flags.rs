//! The flags that `braid evaluate` and `cargo xtask bench` share.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};

/// MPI counts in an `int`.
const MAX_SIZE: u64 = 1 << 30;

#[derive(Clone, Debug, clap::Args)]
pub struct Flags {
    /// The operations; the last two run only in the lab
    #[arg(long, value_enum, value_delimiter = ',', default_value = "pingpong,stream,allreduce,alltoall,ddp,fsdp")]
    pub ops: Vec<Op>,
    /// Run only these [default: all]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "CONTENDERS")]
    pub only: Vec<Contender>,
    /// Leave these out
    #[arg(long, value_enum, value_delimiter = ',', value_name = "CONTENDERS", hide_possible_values = true)]
    pub skip: Vec<Contender>,
    /// Sizes, such as 64,4K,32M, up to 1G [default: by operation and network]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    pub sizes: Vec<u64>,
    /// How often each contender takes its turn
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..=1000))]
    pub rounds: u16,
    /// Iterations, as a percentage of the default
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    pub effort: u32,
    /// Try every variant of TCP, and run the peers' slowest cases too
    #[arg(long)]
    pub thorough: bool,
    /// A setting for braid's ranks, which is saved with the results; may be repeated
    #[arg(long, value_name = "BRAID_NAME=VALUE", value_parser = parse_setting)]
    pub env: Vec<(String, String)>,
    /// How long one job may take
    #[arg(long, value_name = "SECONDS", default_value_t = 90, value_parser = value_parser!(u64).range(1..=86_400))]
    pub limit: u64,

    /// Where results.json, report.html and headline.svg go [default: a new directory, or beside --report's file]
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    pub out: Option<PathBuf>,
    /// Run nothing, and report on these saved results
    #[arg(long, value_name = "FILE", help_heading = "Files")]
    pub report: Option<PathBuf>,
    /// An interpreter that has torch [default: python3; in the lab, the tests']
    #[arg(long, value_name = "PROGRAM", help_heading = "Files")]
    pub python: Option<String>,

    /// Hosts, as `braid launch` takes them
    #[arg(long, value_name = "LIST", group = "list", help_heading = "Real hosts")]
    pub hosts: Option<String>,
    /// A file of hosts, likewise
    #[arg(long, value_name = "FILE", group = "list", help_heading = "Real hosts")]
    pub hostfile: Option<String>,
    /// The SSH command
    #[arg(long, value_name = "COMMAND", default_value = "ssh", requires = "list", help_heading = "Real hosts")]
    pub ssh: String,
    /// Run the ranks as root, which gives them AF_XDP without the agent
    #[arg(long, requires = "list", help_heading = "Real hosts")]
    pub sudo: bool,
    /// The first host's address on the network to measure [default: the one that SSH reaches]
    #[arg(long, value_name = "HOST", requires = "list", help_heading = "Real hosts")]
    pub master: Option<String>,
    /// The interface that every contender uses [default: the first host's that has that address]
    #[arg(long, value_name = "IF", requires = "list", help_heading = "Real hosts")]
    pub ifname: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Op {
    Pingpong,
    Stream,
    Allreduce,
    Alltoall,
    /// A training step, in the lab
    Ddp,
    Fsdp,
}

impl Op {
    pub fn trains(self) -> bool {
        matches!(self, Self::Ddp | Self::Fsdp)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Condition {
    Healthy,
    Slow,
    Loss1,
    Loss5,
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Contender {
    BraidAuto,
    BraidAttached,
    BraidXdp,
    BraidZeroCopy,
    BraidUdp,
    BraidTcp,
    BraidRdma,
    BraidTorch,
    Tcp,
    Mpi,
    Gloo,
    Nccl,
    RawXdp,
    RawUdp,
    Memcpy,
}

/// As it is written in a flag, and in the results.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}

impl Flags {
    pub fn wants(&self, contender: Contender) -> bool {
        (self.only.is_empty() || self.only.contains(&contender)) && !self.skip.contains(&contender)
    }

    pub fn has_hosts(&self) -> bool {
        self.hosts.is_some() || self.hostfile.is_some()
    }

    pub fn uses_torch(&self) -> bool {
        let has_collective = self.ops.iter().any(|op| !matches!(op, Op::Pingpong | Op::Stream));
        let wants_torch =
            [Contender::BraidTorch, Contender::Gloo, Contender::Nccl].into_iter().any(|it| self.wants(it));
        has_collective && wants_torch
    }
}

fn parse_size(text: &str) -> Result<u64, String> {
    braid_text::parse::size(text, 1..=MAX_SIZE)
}

fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some(("BRAID_KEY", _)) => {
            Err("a key would be saved with the results; export BRAID_KEY, and braid's ranks get it")
        }
        Some((name, value)) if name.starts_with("BRAID_") => Ok((name.into(), value.into())),
        _ => Err("expected BRAID_NAME=VALUE"),
    }
}
