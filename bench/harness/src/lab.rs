//! Ranks in a lab of namespaces, one on each host.

use std::cell::Cell;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_comparison::job::{self, Job};
use braid_comparison::kit::Kit;
use braid_comparison::site::{DETACHING, Site, isolate, mpirun_arguments};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xtask::lab::{Fault, Lab, Settings, TemporaryLab};
use xtask::process::{POLL_INTERVAL, admin_command, output_of};

const IFNAME: &str = "eth0";
/// Each job meets on ports of its own, below those that the kernel hands out.
const PORTS: std::ops::Range<u16> = 20_000..30_000;

pub struct InLab {
    lab: TemporaryLab,
    /// The cores to share out among the ranks, if they are pinned.
    cores: Option<Vec<usize>>,
    all_cores: usize,
    agent: String,
    directory: String,
    port: Cell<u16>,
}

impl InLab {
    pub fn build(settings: Settings, fault: Option<Fault>, pinned: bool, kit: &Kit) -> Result<InLab> {
        job::check_interruption()?;
        let lab = Lab::temporary(settings)?;
        fault.into_iter().try_for_each(|fault| lab.inject(fault))?;
        let allowed = sched_getaffinity(Pid::this())?;
        let cores: Vec<usize> = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();

        // What `mpirun` calls in place of ssh. With a name and a directory of its own, a host looks like a machine.
        let mut agent = String::from("#!/bin/sh\ncase $1 in\n");
        for host in 0..settings.host_count() {
            agent += &format!("{}) host={};;\n", lab.address(host)?, namespace(&lab, host)?);
        }
        agent += &format!("esac\nshift\nexport TMPDIR={}/$host\nmkdir -p $TMPDIR\n", kit.directory);
        agent += "exec ip netns exec $host unshare --uts sh -c \"echo $host >/proc/sys/kernel/hostname; $*\"\n";
        let (agent, directory) = (kit.write("enter-host", &agent)?, kit.directory.clone());
        Ok(InLab {
            lab,
            all_cores: cores.len(),
            cores: pinned.then_some(cores),
            agent,
            directory,
            port: Cell::new(PORTS.start),
        })
    }

    /// Even hosts are on one leaf, and odd hosts on the other.
    fn host_of(&self, job: &Job, rank: usize) -> usize {
        let half = job.world / 2;
        if job.ranks_by_leaf && half > 0 { 2 * (rank % half) + rank / half } else { rank }
    }

    fn words(&self, job: &Job, rank: usize) -> Vec<String> {
        let Some(cores) = self.cores.as_ref().filter(|_| job.may_pin) else { return job.words.clone() };
        let share = cores.chunks(cores.len() / job.world).nth(rank).expect("there is a core for each rank");
        let list = share.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        [vec!["taskset".into(), "-c".into(), list], job.words.clone()].concat()
    }

    fn rank(&self, job: &Job, rank: usize) -> Result<Command> {
        let (words, master, port) = (self.words(job, rank), self.lab.address(0)?, self.port.get());
        let mut command = self.lab.command(self.host_of(job, rank), &words[0])?;
        isolate(command.args(&words[1..]), job);
        for (names, value) in [
            (&["RANK", "BRAID_RANK"][..], rank.to_string()),
            (&["WORLD_SIZE", "BRAID_WORLD"], job.world.to_string()),
            (&["MASTER_ADDR"], master.to_string()),
            (&["MASTER_PORT"], port.to_string()),
            (&["BRAID_MASTER"], format!("{master}:{}", port + 1)),
            // Or NCCL would know that its ranks share a machine.
            (&["NCCL_HOSTID"], format!("host{rank}")),
        ] {
            command.envs(names.iter().map(|name| (name, &value)));
        }
        Ok(command)
    }

    fn mpirun(&self, job: &Job, options: &[String]) -> Result<Command> {
        let seat = |rank| Ok((self.lab.address(self.host_of(job, rank))?.to_string(), self.words(job, rank)));
        let ranks = (0..job.world).map(seat).collect::<Result<_>>()?;
        let mut command = self.lab.command(0, "mpirun")?;
        // It cannot see that its hosts share the cores, and would spin where a neighbour has work.
        let yields = if job.world > self.all_cores || self.lab.settings().fabric.is_some() { "1" } else { "0" };
        command.args(["--mca", "mpi_yield_when_idle", yields]).env("TMPDIR", &self.directory);
        isolate(command.args(mpirun_arguments(options, &self.agent, IFNAME, ranks)), job);
        Ok(command)
    }

    /// Whatever is in this lab's namespaces was started by a job, as Open MPI's daemons are.
    fn sweep(&self) {
        for host in 0..self.lab.settings().host_count() {
            let listed = namespace(&self.lab, host)
                .and_then(|it| output_of(admin_command("ip").args(["netns", "pids", &it]), ""));
            for process in listed.unwrap_or_default().lines().filter_map(|line| line.parse().ok()) {
                let _ = kill(Pid::from_raw(process), Signal::SIGKILL);
            }
        }
    }
}

fn namespace(lab: &Lab, host: usize) -> Result<String> {
    Ok(lab.namespace_file(host)?.file_name().context("a namespace has a name")?.to_string_lossy().into_owned())
}

impl Site for InLab {
    fn run(&self, job: &Job, limit: Duration) -> Result<String> {
        self.port.set(Some(self.port.get() + 2).filter(|port| PORTS.contains(port)).unwrap_or(PORTS.start));
        match &job.mpirun {
            Some(options) => job::run_all(vec![self.mpirun(job, options)?], limit, || self.sweep()),
            None => job::run_all((0..job.world).map(|rank| self.rank(job, rank)).collect::<Result<_>>()?, limit, || {}),
        }
    }

    fn ifname(&self) -> &str {
        IFNAME
    }

    fn probed_ranks(&self) -> usize {
        1
    }

    fn ensure_no_xdp(&self) -> Result<()> {
        let deadline = Instant::now() + DETACHING;
        for host in 0..self.lab.settings().host_count() {
            while self.lab.has_xdp_program(host)? {
                ensure!(Instant::now() < deadline, "host {host} has an XDP program, which would slow a peer");
                sleep(POLL_INTERVAL);
            }
        }
        Ok(())
    }

    fn crossed(&self) -> Result<Vec<u64>> {
        if self.lab.settings().fabric.is_some() {
            return self.lab.spine_bytes();
        }
        (0..2).map(|host| self.lab.host_bytes(host)).collect()
    }
}
