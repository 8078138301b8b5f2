//! Ranks on real hosts, started by `braid launch`. Each host gets a copy of the kit, at the path that it has here.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::flags::Flags;
use anyhow::{Context, Result, ensure};
use braid_process::{clear_braid_variables, output_of};

use super::{DETACHING, Site, isolate, mpirun_arguments};
use crate::job::{self, Job};
use crate::kit::Kit;

/// A host that shares this machine's temporary directory has the kit already. `mkdir` refuses one that is another's.
const UNPACK: &str = r#"if [ -O "$1" ]; then cat >/dev/null; else mkdir -m 700 "$1" && tar -xC "$1"; fi"#;
const FIND_INTERFACE: &str = r#"PATH=$PATH:/usr/sbin:/sbin
address=$(getent ahosts "$MASTER_ADDR" | awk 'NR == 1 { print $1 }')
ip -o address show to "${address:-$MASTER_ADDR}" | awk 'NR == 1 { print "interface", $2 }'"#;
const COUNT_XDP: &str = r#"PATH=$PATH:/usr/sbin:/sbin; ip -o link show "$1" | awk '/prog\/xdp/ { print "attached" }'"#;

pub struct Hosts<'a> {
    flags: &'a Flags,
    kit: &'a Kit,
    /// Each rank's `[USER@]HOST`.
    seats: Vec<String>,
    /// `braid launch`'s options that give those seats.
    list: Vec<String>,
    ssh: Vec<String>,
    /// The hosts that may hold a copy of the kit.
    supplied: Vec<String>,
    ifname: String,
    agent: String,
    /// The interface had an XDP program before the run, which is then part of what is measured.
    pub had_program: bool,
}

impl<'a> Hosts<'a> {
    pub fn connect(flags: &'a Flags, kit: &'a Kit) -> Result<Self> {
        let given = [("--hosts", &flags.hosts), ("--hostfile", &flags.hostfile), ("--master", &flags.master)];
        let mut list: Vec<String> =
            given.iter().filter_map(|(flag, value)| Some(format!("{flag}={}", value.as_ref()?))).collect();
        let mut launch = Command::new(kit.path("braid"));
        clear_braid_variables(&mut launch);
        let dry_run = output_of(launch.arg("launch").args(&list).args(["--dry-run", "true"]), "")?;
        let mut seats: Vec<String> =
            dry_run.lines().filter_map(|line| Some(line.split_once(" on ")?.1.into())).collect();
        let mut machines = seats.clone();
        machines.dedup();
        // It is the network that is measured, so slots count only on a lone host.
        if machines.len() > 1 {
            list.push("--per-host=1".into());
            seats.clone_from(&machines);
        }
        ensure!(seats.len() > 1, "a comparison needs two ranks; list another host, or give this one two slots");

        let mut ssh = shell_words::split(&flags.ssh).ok().filter(|words| !words.is_empty()).context("bad --ssh")?;
        ssh.extend(["-o", "BatchMode=yes", "-o", "ConnectTimeout=30"].map(String::from));
        let quoted = |host: &String| {
            format!("{}) host={};;\n", shell_words::quote(without_user(host)), shell_words::quote(host))
        };
        let cases: String = machines.iter().map(quoted).collect();
        let agent = format!(
            "#!/bin/sh\nhost=$1\ncase $1 in\n{cases}esac\nshift\nexec {} \"$host\" \"$@\"\n",
            shell_words::join(&ssh)
        );
        let agent = kit.write("enter-host", &agent)?;
        let mut hosts = Hosts {
            flags,
            kit,
            seats,
            list,
            ssh,
            supplied: Vec::new(),
            ifname: String::new(),
            agent,
            had_program: false,
        };
        for machine in machines.iter().filter(|host| !["localhost", "127.0.0.1", "::1"].contains(&host.as_str())) {
            hosts
                .supply(machine)
                .with_context(|| format!("cannot copy the programs to {machine} (a port goes in --ssh)"))?;
        }
        hosts.ifname = match &flags.ifname {
            Some(name) => name.clone(),
            None => {
                let found = hosts.run(&Job::script(FIND_INTERFACE, &[], 2), hosts.limit())?;
                found
                    .lines()
                    .find_map(|line| line.strip_prefix("interface "))
                    .context("no host has the master's address; give --ifname")?
                    .into()
            }
        };
        hosts.had_program = hosts.has_program()?;
        Ok(hosts)
    }

    fn has_program(&self) -> Result<bool> {
        Ok(self.run(&Job::script(COUNT_XDP, &[&self.ifname], self.seats.len()), self.limit())?.contains("attached"))
    }

    pub fn count(&self) -> usize {
        self.seats.len()
    }

    fn limit(&self) -> Duration {
        Duration::from_secs(self.flags.limit)
    }

    fn supply(&mut self, host: &str) -> Result<()> {
        self.supplied.push(host.into());
        let remote = shell_words::join(["sh", "-c", UNPACK, "sh", &self.kit.directory]);
        let mut copy = Command::new("sh");
        copy.args(["-c", r#"tar -cC "$0" . | "$@""#, &self.kit.directory]).args(&self.ssh).args([host, &remote]);
        job::run_all(vec![copy], self.limit(), || {}).map(drop)
    }
}

fn without_user(host: &str) -> &str {
    host.rsplit('@').next().unwrap_or(host)
}

impl Drop for Hosts<'_> {
    fn drop(&mut self) {
        let directory = &self.kit.directory;
        for host in &self.supplied {
            let remove = shell_words::join(["sh", "-c", r#"[ ! -O "$0" ] || rm -rf "$0""#, directory]);
            if let Err(error) = output_of(Command::new(&self.ssh[0]).args(&self.ssh[1..]).args([host, &remove]), "") {
                eprintln!("warning: {directory} may be left on {host}: {error:#}");
            }
        }
    }
}

impl Site for Hosts<'_> {
    fn run(&self, job: &Job, limit: Duration) -> Result<String> {
        let mut command;
        if let Some(options) = &job.mpirun {
            let ranks = self.seats[..job.world].iter().map(|seat| (without_user(seat).into(), job.words.clone()));
            command = Command::new("mpirun");
            command.args(mpirun_arguments(options, &self.agent, &self.ifname, ranks.collect()));
        } else {
            command = Command::new(self.kit.path("braid"));
            command.arg("launch").args(&self.list).args(["--ssh", &self.flags.ssh, "--no-label", "--grace", "1"]);
            command
                .args(self.flags.sudo.then_some("--sudo"))
                .args(["-n", &job.world.to_string(), "--"])
                .args(&job.words);
        }
        isolate(&mut command, job);
        // An agent would attach a program, and leave it there.
        command.envs((!self.had_program).then_some(("BRAID_AGENT", "/dev/null")));
        job::run_all(vec![command], limit, || {})
    }

    fn ifname(&self) -> &str {
        &self.ifname
    }

    fn probed_ranks(&self) -> usize {
        self.seats.len()
    }

    fn ensure_no_xdp(&self) -> Result<()> {
        let (deadline, ifname) = (Instant::now() + DETACHING, &self.ifname);
        while !self.had_program && self.has_program()? {
            ensure!(
                Instant::now() < deadline,
                "{ifname} has gained an XDP program, which would slow a peer; stop its owner"
            );
        }
        Ok(())
    }

    fn crossed(&self) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }
}
