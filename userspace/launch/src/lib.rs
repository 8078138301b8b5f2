//! Starts a command on many hosts over SSH, as the ranks of one job.
//!
//! Each rank has a connection of its own, to a shell that reads `rank.sh` and its settings from standard input. So a
//! host needs nothing installed, and no variable is ever in an argument list. No rank starts until all are connected.

mod hostfile;
mod hosts;
mod inventory;
mod job;
mod keys;
mod master;
mod output;
mod script;
mod session;
mod variables;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{ValueHint, value_parser};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::hosts::{MAX_RANKS, Placement};
pub use self::job::Failure;
use self::master::Master;
use self::script::{Program, Script};
use self::session::Shell;

/// Subcommands that run as a job, and so need no `braid` before them.
const OWN_JOBS: [&str; 3] = ["bench", "doctor", "stage"];
/// A day, which keeps every deadline from overflowing.
const MAX_SECONDS: u64 = 24 * 3600;

#[derive(clap::Args)]
pub struct Options {
    /// Hosts, each as [USER@]HOST[:SLOTS], with commas between
    #[arg(short = 'H', long, alias = "host", env = "BRAID_HOSTS", value_name = "LIST", value_hint = ValueHint::Hostname)]
    hosts: Option<String>,
    /// A file with a host on each line, as `HOST slots=N` or `HOST:N`
    #[arg(short = 'f', long, env = "BRAID_HOSTFILE", value_name = "FILE", value_hint = ValueHint::FilePath)]
    hostfile: Option<PathBuf>,
    /// Ranks on every host, in place of its slots
    #[arg(long, env = "BRAID_PER_HOST", value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_RANKS as i64))]
    per_host: Option<u16>,
    /// Use only the first N slots
    #[arg(short = 'n', long, env = "BRAID_RANKS", value_name = "N", value_parser = value_parser!(u16).range(1..))]
    ranks: Option<u16>,
    /// Where the ranks meet; torch's MASTER_PORT is the port before it [default: the first host, and a free port]
    #[arg(long, env = "BRAID_MASTER", value_name = "[HOST][:PORT]")]
    master: Option<Master>,
    /// Pass a variable on: NAME, NAME=VALUE or PREFIX*; may be repeated
    #[arg(short = 'x', long = "env", env = "BRAID_ENV", value_name = "VARIABLE")]
    variables: Vec<OsString>,
    /// The ranks' directory [default: this one where it exists, or else the home directory]
    #[arg(long, env = "BRAID_CHDIR", value_name = "DIR", value_hint = ValueHint::DirPath)]
    chdir: Option<PathBuf>,
    /// Copy this braid program to each host's cache, and put it first on the ranks' PATH
    #[arg(long, env = "BRAID_COPY", value_parser = BoolishValueParser::new())]
    copy: bool,
    /// Run the ranks as root, through sudo without a password
    #[arg(long, env = "BRAID_SUDO", value_parser = BoolishValueParser::new())]
    sudo: bool,
    /// Leave the rank and host off each line of output
    #[arg(long, env = "BRAID_NO_LABEL", value_parser = BoolishValueParser::new())]
    no_label: bool,

    /// The SSH command, with options such as -i or -p
    #[arg(long, env = "BRAID_SSH", value_name = "COMMAND", default_value = "ssh", help_heading = "Connections")]
    ssh: String,
    /// The most connections to be opening at once; lower it to 8 behind a jump host
    #[arg(long, env = "BRAID_FANOUT", value_name = "N", default_value_t = 32, help_heading = "Connections")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    fanout: u16,
    /// How long a login may take
    #[arg(long, env = "BRAID_CONNECT_TIMEOUT", value_name = "SECONDS", default_value_t = 30)]
    #[arg(help_heading = "Connections", value_parser = value_parser!(u64).range(1..=MAX_SECONDS))]
    connect_timeout: u64,
    /// How long a connection may be silent before both of its ends stop the job; by default, longer than the ranks wait
    /// for a silent host
    #[arg(long, env = "BRAID_LOST_AFTER", value_name = "SECONDS", default_value_t = 150)]
    #[arg(help_heading = "Connections", value_parser = value_parser!(u64).range(4..=MAX_SECONDS))]
    lost_after: u64,
    /// How long a rank has between SIGTERM and SIGKILL
    #[arg(long, env = "BRAID_GRACE", value_name = "SECONDS", default_value_t = 5)]
    #[arg(help_heading = "Connections", value_parser = value_parser!(u64).range(0..=MAX_SECONDS))]
    grace: u64,

    /// The command and its arguments, which no shell interprets; `bench`, `doctor` and `stage` are braid's own
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Everything about a job that is known before a host is called.
struct Plan {
    placements: Vec<Placement>,
    master: Master,
    shell: Shell,
    script: Script,
    labelled: bool,
    fanout: usize,
}

#[derive(Clone, Copy)]
struct Timeouts {
    connect: Duration,
    lost_after: Duration,
    grace: Duration,
}

/// The host of each rank.
pub fn hosts(options: &Options) -> Result<Vec<String>> {
    Ok(options.plan()?.placements.iter().map(|placement| placement.host.to_string()).collect())
}

/// Runs the job to its end, and returns its first failure.
pub fn launch(options: &Options) -> Result<Option<Failure>> {
    let mut plan = options.plan()?;
    keys::add(&mut plan.script.variables, &plan.script.command)?;
    make_room_for(plan.placements.len())?;
    job::run(&plan)
}

impl Options {
    fn plan(&self) -> Result<Plan> {
        let hosts = match (&self.hosts, &self.hostfile) {
            (Some(list), None) => hosts::from_list(list)?,
            (None, Some(path)) => hostfile::from_file(path)?,
            (None, None) => anyhow::bail!("name the hosts, with --hosts node1,node2 or --hostfile FILE"),
            _ => anyhow::bail!("--hosts (BRAID_HOSTS) and --hostfile (BRAID_HOSTFILE) are both set; keep one"),
        };
        let mut command = self.command.clone();
        let name = command[0].to_string_lossy().into_owned();
        ensure!(!name.is_empty() && !name.starts_with('-'), "{name:?} is not a command; put options before `--`");
        if OWN_JOBS.contains(&name.as_str()) {
            command.insert(0, "braid".into());
        }
        let [connect, lost_after, grace] = [self.connect_timeout, self.lost_after, self.grace].map(Duration::from_secs);
        let timeouts = Timeouts { connect, lost_after, grace };
        let own_path = std::env::current_exe().context("cannot find this program")?;
        let master = self.master.clone().unwrap_or_default();
        let script = Script {
            reserves_port: master.port.is_none(),
            command,
            variables: variables::forwarded(&self.variables, std::env::vars_os().collect())?,
            directory: self.chdir.clone().or_else(|| std::env::current_dir().ok()).unwrap_or_default(),
            directory_is_required: self.chdir.is_some(),
            program: self.copy.then(|| Program::read(&own_path)).transpose()?,
            own_directory: own_path.parent().unwrap_or(&own_path).to_owned(),
            timeouts,
        };
        Ok(Plan {
            placements: hosts::place(&hosts, self.per_host.map(usize::from), self.ranks.map(usize::from))?,
            master,
            shell: Shell::new(&self.ssh, self.sudo, timeouts)?,
            script,
            labelled: !self.no_label,
            fanout: self.fanout.into(),
        })
    }
}

/// A rank holds three pipes. The limit is raised only as far as needed, since ranks on this host inherit it.
fn make_room_for(ranks: usize) -> Result<()> {
    let needed = 3 * ranks as u64 + 64;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(needed <= hard, "{ranks} ranks need {needed} open files, and the limit is {hard}; raise `ulimit -Hn`");
    Ok(setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed), hard)?)
}
