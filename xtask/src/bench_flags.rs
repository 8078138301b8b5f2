//! The flags of `cargo xtask bench`. xtask reads them to know what to build, and the harness to know what to run.

use std::path::PathBuf;

use braid_comparison::flags::{self, Condition};
use clap::{ValueEnum, value_parser};

use crate::lab::{MTU_RANGE, Nic};

#[derive(Clone, Debug, clap::Args)]
// xtask adds the programs that it built after the user's flags.
#[command(args_override_self = true)]
pub struct LabFlags {
    /// What to run; with a host list, the hosts take the place of the pair and the fabric
    #[arg(long, value_enum, value_delimiter = ',', default_value = "pair,fabric,protocol")]
    pub suites: Vec<Suite>,
    /// The pair's MTUs
    #[arg(long, value_delimiter = ',', default_value = "1500,9000", value_parser = value_parser!(u16).range(MTU_RANGE))]
    pub mtu: Vec<u16>,
    /// The pair's offloads, each of which is run at every MTU
    #[arg(long, value_enum, value_delimiter = ',', default_value = "tso")]
    pub nic: Vec<Nic>,
    /// The fabric's MTU
    #[arg(long, value_name = "MTU", default_value_t = 3498, value_parser = value_parser!(u16).range(MTU_RANGE))]
    pub fabric_mtu: u16,
    /// The fabric's conditions
    #[arg(long, value_enum, value_delimiter = ',', default_value = "healthy,slow,loss5,dead")]
    pub faults: Vec<Condition>,
    /// The cloud's round trips, each of which is run clean, and with 0.1% loss on routes that differ by 2 ms
    #[arg(long, value_name = "MS", value_delimiter = ',', default_value = "1,10,60,100", value_parser = value_parser!(u32).range(..=1000))]
    pub rtt: Vec<u32>,
    /// Pin no rank, where each could have cores of its own
    #[arg(long)]
    pub no_pin: bool,
    /// Take braid, braid-peers and libbraid_python.so from here, and build no release
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    pub programs: Option<PathBuf>,
    #[command(flatten)]
    pub common: flags::Flags,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Suite {
    Pair,
    Fabric,
    Cloud,
    Protocol,
}

impl LabFlags {
    pub fn uses_lab(&self) -> bool {
        !self.common.has_hosts() && self.suites.iter().any(|&suite| suite != Suite::Protocol)
    }

    pub fn uses_torch(&self) -> bool {
        self.common.uses_torch() && (self.common.has_hosts() || self.uses_lab())
    }
}
