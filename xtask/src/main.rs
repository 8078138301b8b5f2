//! `cargo xtask`: the one door to running, testing and experimenting with braid.

mod bench;
mod classes;
mod demo;
mod dist;
mod ebpf;
mod gpu;
mod guard;
mod hosts;
mod interruption;
mod lab_command;
mod packages;
mod privilege;
mod python;
mod run;
mod test;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use xtask::{bench_flags, cargo};

/// Builds, runs and tests braid.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compare braid with kernel TCP in a lab; with arguments, run `braid` with them on this host
    Run {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run every test, those that need root through sudo
    Test {
        /// Run only the tests of the wheel and the PyTorch backend
        #[arg(long, group = "suite")]
        python: bool,
        /// Run the CUDA and NCCL tests instead, which need a GPU
        #[arg(long, group = "suite")]
        gpu: bool,
        /// Run only the RDMA tests: on this host's device, or else on soft-RoCE in a guest
        #[arg(long, group = "suite")]
        rdma: bool,
        /// Run only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Measure braid beside Gloo, Open MPI, TCP and the links' limits, and write a report
    Bench(Box<bench_flags::LabFlags>),
    /// Build a bundle that tests and measures braid on a host with a GPU, with no network, root or compiler
    Gpu {
        /// A new directory
        #[arg(default_value = "dist/braid-gpu")]
        directory: PathBuf,
        /// The cargo profile to build with
        #[arg(long, default_value = "release")]
        profile: String,
    },
    /// Check the instructions that the protocol takes for each packet against their budgets
    Guard,
    /// Build the manylinux wheel
    Wheel,
    /// Build the wheel, and a tarball with the command and the NCCL plugin, into `dist`
    Dist {
        /// Build nothing, and take the programs from this wheel
        #[arg(long, value_name = "FILE")]
        wheel: Option<PathBuf>,
    },
    /// Build, use and break a network of namespaces
    Lab(lab_command::Args),
    /// Rebuild the committed XDP object
    Ebpf {
        /// Only check that it matches its source
        #[arg(long)]
        check: bool,
    },
    /// The part of `run` that needs root
    #[command(hide = true)]
    Demo { braid: PathBuf },
    /// The runner that `test` gives to cargo
    #[command(hide = true)]
    TestRunner {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, required = true)]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Run { arguments } if arguments.is_empty() => run::comparison(),
        Task::Run { arguments } if arguments[0].as_encoded_bytes().starts_with(b"--host") => hosts::run(&arguments),
        Task::Run { arguments } => run::braid(&arguments),
        Task::Test { python: true, filters, .. } => python::test(&filters),
        Task::Test { gpu: true, filters, .. } => gpu::test(&filters),
        Task::Test { rdma: true, filters, .. } => test::rdma(&filters),
        Task::Test { filters, .. } => test::all(&filters),
        Task::Bench(flags) => bench::run(&flags),
        Task::Gpu { directory, profile } => gpu::Pack::build(&directory, &profile).map(drop),
        Task::Guard => guard::run(),
        Task::Wheel => python::wheel().map(|wheel| println!("{}", wheel.display())),
        Task::Dist { wheel } => dist::run(wheel),
        Task::Lab(args) => lab_command::run(args),
        Task::Ebpf { check } => ebpf::run(cargo::root(), check),
        Task::Demo { braid } => demo::run(&braid),
        Task::TestRunner { command } => test::run_one_binary(&command),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
