//! What a checkout adds to the kit: the other peers, and the PyTorch backend as it was just built.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use braid_comparison::flags::Contender;
use braid_comparison::kit::Kit;
use xtask::bench_flags::LabFlags;
use xtask::cargo::root;
use xtask::process::{find_program, output_of};

pub fn assemble(flags: &LabFlags) -> Result<Kit> {
    let programs = flags.programs.as_deref().context("give --programs, or start this by `cargo xtask bench`")?;
    let mut kit = Kit::new(&flags.common, &programs.join("braid")).context("see --programs")?;
    kit.copy(&programs.join("braid-peers"), "braid-peers").context("see --programs")?;
    kit.write("training.py", include_str!("../../torch/training.py"))?;
    kit.write("train.py", include_str!("../../../examples/train/train.py"))?;
    if flags.common.wants(Contender::Mpi) {
        let failure = compile_mpi_peer(&kit).err();
        kit.lacking.extend(failure.map(|error| (Contender::Mpi, format!("{error:#}"))));
    }
    if flags.common.wants(Contender::BraidTorch) && flags.uses_torch() {
        let failure = stage_package(&kit, &programs.join("libbraid_python.so")).err();
        kit.lacking.extend(failure.map(|error| (Contender::BraidTorch, format!("{error:#}"))));
    }
    Ok(kit)
}

fn compile_mpi_peer(kit: &Kit) -> Result<()> {
    for tool in ["mpicc", "mpirun"] {
        ensure!(find_program(tool).is_some(), "there is no {tool}; run: apt-get install openmpi-bin libopenmpi-dev");
    }
    let source = kit.write("mpi-peer.c", include_str!("../../mpi/peer.c"))?;
    output_of(Command::new("mpicc").args(["-O3", &source, "-o", &kit.path("mpi-peer")]), "").map(drop)
}

fn stage_package(kit: &Kit, library: &Path) -> Result<()> {
    ensure!(library.is_file(), "there is no {}; run: cargo build --profile dist -p braid-python", library.display());
    // The hosts' interpreter may not be on this machine.
    let python = if Path::new(&kit.python).is_file() { &kit.python } else { "python3" };
    let script = root().join("userspace/python/packaging/stage.py");
    output_of(Command::new(python).arg(script).arg(library).arg(kit.path("site")), "").map(drop)
}
