//! What the ranks' machines are, and which contenders they can run.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::flags::{Contender, Flags, Op};
use anyhow::{Context, Result, ensure};
use braid_results::Machine;

use crate::contender::{self, Setting, Variant};
use crate::job::Job;
use crate::kit::Kit;
use crate::plan::Case;
use crate::site::Site;

pub const DESCRIBE: &str = include_str!("machine.sh");

/// The distinct machines in what [`DESCRIBE`] printed.
pub fn parse(output: &str) -> Result<Vec<Machine>> {
    let mut machines = Vec::new();
    for line in output.lines().filter_map(|line| line.strip_prefix("machine\t")) {
        let fields: Vec<&str> = line.split('\t').collect();
        let (&[cpu, cores, kib, kernel, system, gpus], nics) =
            fields.split_first_chunk().context("a short description")?;
        let machine = Machine {
            cpu: cpu.into(),
            cores: cores.parse()?,
            memory_gib: (kib.parse::<f64>()? / f64::from(1 << 20)).round(),
            kernel: kernel.into(),
            system: system.into(),
            nics: nics.iter().map(|nic| nic.to_string()).collect(),
            gpus: gpus.trim().parse()?,
        };
        if !machines.contains(&machine) {
            machines.push(machine);
        }
    }
    ensure!(!machines.is_empty(), "no host described itself");
    Ok(machines)
}

/// Returns the contenders that cannot run, each with the reason, and notes the versions of those that can.
pub fn probe(
    site: &dyn Site,
    flags: &Flags,
    kit: &Kit,
    machines: &[Machine],
    versions: &mut BTreeMap<String, String>,
) -> Vec<(Contender, String)> {
    let mut lacking = kit.lacking.clone();
    let mut ask = |program: &str, script: &str, argument: &str, needed_by: &[Contender]| match site
        .run(&Job::script(script, &[argument], site.probed_ranks()), Duration::from_secs(flags.limit))
    {
        Ok(output) => drop(versions.insert(program.into(), output.lines().next().unwrap_or_default().into())),
        Err(error) => lacking.extend(needed_by.iter().map(|&it| (it, format!("{program} does not run: {error:#}")))),
    };
    ask("braid", r#""$1" --version"#, &kit.path("braid"), &[]);
    if kit.has("mpi-peer") {
        ask("Open MPI", "ompi_info --version", "", &[Contender::Mpi]);
    }
    if flags.uses_torch() {
        let script = r#"exec "$1" -B -c 'import importlib.metadata as it; print("torch", it.version("torch"))'"#;
        ask("torch", script, &kit.python, &[Contender::BraidTorch, Contender::Gloo, Contender::Nccl]);
        if flags.wants(Contender::BraidTorch) && !kit.has("site") {
            let script =
                r#"exec "$1" -B -c 'import importlib.metadata as it; print("its wheel", it.version("braid"))'"#;
            ask("braid's wheel", script, &kit.python, &[Contender::BraidTorch]);
        }
    }
    if machines.iter().any(|machine| machine.gpus == 0) {
        lacking.insert(0, (Contender::Nccl, "there is no NVIDIA GPU".into()));
    }
    lacking
}

/// The links and modes that these NICs refuse, each with braid's own reason. Any other failure is left to the rounds.
pub fn probe_links(site: &dyn Site, flags: &Flags, kit: &Kit) -> Vec<(Contender, String)> {
    use Contender::{BraidAttached, BraidRdma, BraidXdp, BraidZeroCopy};
    let setting = Setting { flags, kit, ifname: site.ifname(), op: Op::Allreduce, world: site.probed_ranks() };
    let mut lacking = Vec::new();
    for (modes, refusal) in [(&[BraidXdp, BraidAttached][..], "XDP"), (&[BraidZeroCopy], "XDP"), (&[BraidRdma], "RDMA")]
    {
        let job = contender::job(modes[0], &Variant::default(), &[Case { bytes: 8, iters: 1, warmup: 0 }], &setting);
        if modes.iter().any(|&mode| flags.wants(mode))
            && let Err(error) = site.run(&job, Duration::from_secs(flags.limit))
            && error.to_string().contains(refusal)
        {
            let advice = if error.to_string().contains("privileges") && !flags.sudo { "; add --sudo" } else { "" };
            lacking.extend(modes.iter().map(|&mode| (mode, format!("{error:#}{advice}"))));
        }
    }
    lacking
}
