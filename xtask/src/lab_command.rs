//! `cargo xtask lab`: the lab, by hand.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use xtask::cargo;
use xtask::lab::{Cloud, Fabric, Fault, HostSettings, Lab, Settings};

use crate::packages;
use crate::privilege::{Privilege, become_command};

#[derive(clap::Args)]
pub struct Args {
    /// Which lab; several can be up at once
    #[arg(long, global = true, env = "BRAID_LAB", default_value = "braid")]
    name: String,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Build two leaves under several spines, with hosts on each leaf
    Up {
        #[command(flatten)]
        fabric: Fabric,
        #[command(flatten)]
        hosts: HostSettings,
    },
    /// Build two hosts on one unshaped cable
    Pair(HostSettings),
    /// Build two hosts at the ends of a long route, with delay, routes of unequal length and a cap on each flow
    Cloud {
        #[command(flatten)]
        cloud: Cloud,
        #[command(flatten)]
        hosts: HostSettings,
    },
    #[command(hide = true)]
    Carry,
    /// Remove the lab
    Down,
    /// Run a command as root on a host, whose interface is eth0
    Exec {
        host: usize,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, required = true)]
        command: Vec<OsString>,
    },
    /// Print a host's address
    Addr { host: usize },
    /// Print the bytes that each spine has forwarded
    Spines,
    #[command(flatten)]
    Fault(Fault),
    /// Undo every fault
    Heal,
    /// In a lab of its own, run checked collectives under rotating faults, and fail unless memory stays flat
    Soak(Forwarded),
    /// In a lab of its own, time how long 64 ranks take to connect, and measure what an idle peer costs
    Crowd(Forwarded),
    /// In a lab of its own, run two jobs without the scheduler and with it, and compare the GPUs' utilisation
    Sched(Forwarded),
    /// In a lab of its own, time collectives beside `braid stage`, beside TCP and under loss
    Classes(crate::classes::Args),
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
struct Forwarded {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

const PURPOSE: &str = "work in the lab's network namespaces";

/// Builds the program as the user, and runs it as root.
fn stress(task: &str, profile: &str, Forwarded { arguments }: &Forwarded) -> Result<()> {
    packages::ensure_installed(&[packages::BUILD, packages::LAB].concat())?;
    let programs = cargo::build(&["--package", "braid-tests", "--bins", "--profile", profile])?;
    become_command(Privilege::acquire(PURPOSE).command(programs.path("braid-stress")?).arg(task).args(arguments))
}

/// As `stress`, with `braid` for the scheduler. The links set the pace, so the tests' build will do.
fn sched(Forwarded { arguments }: &Forwarded) -> Result<()> {
    packages::ensure_installed(&[packages::BUILD, packages::LAB].concat())?;
    let programs = cargo::build(&["--package", "braid-tests", "--package", "braid-cli", "--bins"])?;
    let mut command = Privilege::acquire(PURPOSE).command(programs.path("braid-stress")?);
    become_command(command.args(["sched", "--braid"]).arg(programs.path("braid")?).args(arguments))
}

pub fn run(Args { name, action }: Args) -> Result<()> {
    match action {
        // The soak keeps the debug assertions; the crowd is timed.
        Action::Soak(forwarded) => return stress("soak", "dev", &forwarded),
        Action::Crowd(forwarded) => return stress("crowd", "release", &forwarded),
        Action::Sched(forwarded) => return sched(&forwarded),
        Action::Classes(args) => return crate::classes::run(args),
        _ => {}
    }
    match Privilege::acquire(PURPOSE) {
        Privilege::Root => {}
        Privilege::Sudo => {
            return become_command(Privilege::Sudo.command(env::current_exe()?).args(env::args_os().skip(1)));
        }
        Privilege::Unavailable => bail!("the lab is made of network namespaces, which need root or sudo"),
    }
    let create = |settings| {
        packages::ensure_installed(packages::LAB)?;
        Lab::create(&name, settings).map(drop)
    };
    match action {
        Action::Up { fabric, hosts } => create(Settings { hosts, fabric: Some(fabric), cloud: None }),
        Action::Pair(hosts) => create(Settings { hosts, ..Settings::pair() }),
        Action::Cloud { cloud, hosts } => {
            create(Settings { hosts, cloud: Some(cloud), fabric: None })?;
            // It outlives this command, and ends with the lab.
            let mut route = Command::new(env::current_exe()?);
            route
                .args(["lab", "--name", &name, "carry"])
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            route.process_group(0).spawn()?;
            Lab::open(&name)?.await_route()
        }
        Action::Carry => Lab::open(&name)?.carry(),
        Action::Down => Lab::remove(&name),
        Action::Exec { host, command } => {
            become_command(Lab::open(&name)?.command(host, &command[0])?.args(&command[1..]))
        }
        Action::Addr { host } => Ok(writeln!(io::stdout(), "{}", Lab::open(&name)?.address(host)?)?),
        Action::Spines => {
            let mut spines = Lab::open(&name)?.spine_bytes()?.into_iter().enumerate();
            Ok(spines.try_for_each(|(spine, bytes)| writeln!(io::stdout(), "spine{spine} {bytes}"))?)
        }
        Action::Fault(fault) => Lab::open(&name)?.inject(fault),
        Action::Heal => Lab::open(&name)?.heal(),
        Action::Classes(_) | Action::Soak(_) | Action::Crowd(_) | Action::Sched(_) => {
            unreachable!("they need no lab that is up")
        }
    }
}
