//! `cargo xtask dist`: the wheel, and a tarball of the same programs for hosts that have no Python.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use xtask::cargo;
use xtask::process::{clear_braid_variables, output_of};

use crate::python;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PLUGIN: &str = "libnccl-net-braid.so";
const RCCL_PLUGIN: &str = "librccl-net-braid.so";
/// What goes in from the repository. The README links to the docs.
const SOURCES: [&str; 6] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md", "deploy", "docs", "tools"];
const CHECKSUMS: &str = "SHA256SUMS";

pub fn run(wheel: Option<PathBuf>) -> Result<()> {
    let wheel = wheel.map_or_else(python::wheel, Ok)?;
    let dist = cargo::root().join("dist");
    let scratch = TempDir::with_prefix("braid-dist-").context("cannot make a directory; set TMPDIR")?;
    pack(&wheel, scratch.path(), &dist)?.iter().for_each(|name| println!("{}", dist.join(name).display()));
    Ok(())
}

/// Puts the wheel, the tarball and their checksums into `dist`, and returns their names.
fn pack(wheel: &Path, scratch: &Path, dist: &Path) -> Result<[String; 3]> {
    let name = format!("braid-{VERSION}-linux-{}", env::consts::ARCH);
    let (tree, tarball) = (scratch.join(&name), format!("{name}.tar.gz"));
    lay_out(wheel, &scratch.join("wheel"), &tree).with_context(|| format!("cannot unpack {}", wheel.display()))?;
    // The same files then give the same bytes, whoever packs them.
    let mut tar = Command::new("tar");
    tar.args([
        "--sort=name",
        "--owner=0",
        "--group=0",
        "--numeric-owner",
        "--mode=u+w,go=u-w",
        "--mtime=2025-01-01 00:00Z",
    ]);
    output_of(tar.args(["-czf", &tarball, &name]).current_dir(scratch), "")?;
    fs::remove_dir_all(&tree)?;
    output_of(Command::new("tar").args(["-xzf", &tarball]).current_dir(scratch), "")?;
    check(&tree).context("the tarball does not work as unpacked")?;

    fs::create_dir_all(dist)?;
    fs::copy(scratch.join(&tarball), dist.join(&tarball))?;
    let wheel_name = wheel.file_name().context("the wheel has no name")?.to_string_lossy().into_owned();
    // Not `fs::copy`, which would empty a wheel that is there already.
    fs::write(dist.join(&wheel_name), fs::read(wheel)?)?;
    let sums = output_of(Command::new("sha256sum").args(["--", &wheel_name, &tarball]).current_dir(dist), "")?;
    fs::write(dist.join(CHECKSUMS), sums)?;
    Ok([wheel_name, tarball, CHECKSUMS.into()])
}

/// The programs are the wheel's, so they are compiled once, and run wherever it does.
fn lay_out(wheel: &Path, unzipped: &Path, tree: &Path) -> Result<()> {
    ensure!(fs::read(wheel)?.starts_with(b"PK"), "it is not a wheel");
    output_of(Command::new("python3").args(["-m", "zipfile", "-e"]).args([wheel, unzipped]), "")?;
    fs::create_dir(tree)?;
    let data = unzipped.join(format!("braid-{VERSION}.data"));
    for (directory, name) in [("scripts", "braid"), ("data/lib", PLUGIN)] {
        fs::rename(data.join(directory).join(name), tree.join(name))
            .with_context(|| format!("it has no {name} of version {VERSION}; build it with `cargo xtask wheel`"))?;
        fs::set_permissions(tree.join(name), fs::Permissions::from_mode(0o755))?;
    }
    symlink(PLUGIN, tree.join(RCCL_PLUGIN))?;
    output_of(Command::new("cp").arg("-R").args(SOURCES).arg(tree).current_dir(cargo::root()), "").map(drop)
}

fn check(tree: &Path) -> Result<()> {
    let braid = |argument: &str| {
        let mut command = Command::new(tree.join("braid"));
        clear_braid_variables(&mut command);
        output_of(command.arg(argument), "")
    };
    let version = braid("--version")?;
    ensure!(version.trim() == format!("braid {VERSION}"), "its command is {}", version.trim());
    let directory = tree.canonicalize()?.display().to_string();
    ensure!(braid("env")?.contains(&directory), "`braid env` does not find the plugin beside it");
    let load = "import ctypes, sys; [ctypes.CDLL(path).ncclNetPlugin_v8 for path in sys.argv[1:]]";
    output_of(Command::new("python3").args(["-c", load]).args([PLUGIN, RCCL_PLUGIN].map(|name| tree.join(name))), "")
        .map(drop)
}
