//! Installs the system packages that are missing, or names the command that does.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::process::find_program;

use crate::privilege::Privilege;

/// A Debian package, and how to tell on any distribution that what it provides is there.
#[derive(Clone, Copy)]
pub struct Package(pub &'static str, pub Provides);

#[derive(Clone, Copy)]
pub enum Provides {
    Program(&'static str),
    Library(&'static str),
    File(&'static str),
    PythonModule(&'static str),
}

/// For the raw AF_XDP peer, whose libxdp and libbpf are compiled from source. braid itself needs only a C compiler.
pub const BUILD: &[Package] = &[
    Package("clang", Provides::Program("clang")),
    Package("gcc", Provides::Program("gcc")),
    Package("m4", Provides::Program("m4")),
    Package("make", Provides::Program("make")),
    Package("pkg-config", Provides::Program("pkg-config")),
    Package("libelf-dev", Provides::Library("libelf")),
    Package("zlib1g-dev", Provides::Library("zlib")),
];

pub const LAB: &[Package] = &[
    Package("iproute2", Provides::Program("tc")),
    Package("ethtool", Provides::Program("ethtool")),
    Package("nftables", Provides::Program("nft")),
];

/// A peer of `cargo xtask bench`.
pub const MPI: &[Package] = &[OPEN_MPI, OPEN_MPI_HEADERS];
const OPEN_MPI: Package = Package("openmpi-bin", Provides::Program("ompi_info"));
const OPEN_MPI_HEADERS: Package = Package("libopenmpi-dev", Provides::Library("ompi"));

/// Not `openssh-server`, which would start a service. Without it the tests of `braid launch` are skipped.
pub const TESTS: &[Package] = &[
    Package("binutils", Provides::Program("strip")),
    Package("fish", Provides::Program("fish")),
    Package("gdb", Provides::Program("gdb")),
    Package("iputils-ping", Provides::Program("ping")),
    OPEN_MPI,
    OPEN_MPI_HEADERS,
    Package("openssh-client", Provides::Program("ssh")),
    Package("python3-pip", Provides::Program("pip3")),
    Package("python3-venv", Provides::PythonModule("ensurepip")),
    Package("tshark", Provides::Program("tshark")),
    Package("zsh", Provides::Program("zsh")),
];

/// For another kernel and driver, and for soft-RoCE.
pub const GUEST: &[Package] = &[
    Package("busybox-static", Provides::Program("busybox")),
    Package("ibverbs-providers", Provides::File("/etc/libibverbs.d/rxe.driver")),
    Package("kmod", Provides::Program("depmod")),
    Package("libibverbs-dev", Provides::Library("libibverbs")),
    Package("qemu-system-x86", Provides::Program("qemu-system-x86_64")),
];

impl Package {
    fn is_present(&self) -> bool {
        match self.1 {
            Provides::Program(name) => find_program(name).is_some(),
            Provides::Library(name) => succeeds("pkg-config", ["--exists", name]),
            Provides::File(path) => Path::new(path).exists(),
            Provides::PythonModule(name) => succeeds("python3", ["-c", &format!("import {name}")]),
        }
    }
}

fn succeeds(program: &str, arguments: [&str; 2]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|output| output.status.success())
}

pub fn ensure_installed(packages: &[Package]) -> Result<()> {
    let missing: Vec<&str> = packages.iter().filter(|package| !package.is_present()).map(|package| package.0).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(find_program("apt-get").is_some(), "install this system's equivalents of these Debian packages: {names}");
    let advice = format!("system packages are missing; as root, run: apt-get update && apt-get install {names}");
    let privilege = Privilege::acquire(&format!("install {names}"));
    ensure!(privilege != Privilege::Unavailable, advice);

    eprintln!("Installing {names}.");
    let apt_get = || {
        let mut command = privilege.command("env");
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-y"]);
        // Its progress goes to standard error, since standard output may be someone's JSON.
        command.stdout(std::io::stderr());
        command
    };
    // One unreachable repository fails the update, and yet the installation may work; so only that decides.
    apt_get().arg("update").status().context("cannot run apt-get")?;
    // A fresh machine is often still installing its own updates, and ranks on one host may start together.
    let patience = ["-o", "DPkg::Lock::Timeout=300"];
    ensure!(
        apt_get().args(patience).args(["install", "--no-install-recommends"]).args(missing).status()?.success(),
        advice
    );
    Ok(())
}
