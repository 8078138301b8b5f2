//! One directory with all that the GPU suites run.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::cargo;
use xtask::process::output_of;

use super::source;
use crate::packages;

/// Small enough to upload to a rented machine at once.
const SIZE_MAX: u64 = 64 << 20;

const PLUGIN: &str = "lib/libnccl-net-braid.so";

/// Each cargo target's kind and name, and its place in the pack.
const BINARIES: [(&str, &str, &str); 4] = [
    ("bin", "braid", "bin/braid"),
    ("test", "cuda", "bin/cuda-tests"),
    ("cdylib", "nccl_net_braid", PLUGIN),
    ("cdylib", "braid_python", "python/braid/_native.abi3.so"),
];

pub struct Pack(PathBuf);

impl Pack {
    pub fn at(directory: &Path) -> Result<Self> {
        ensure!(
            directory.join(PLUGIN).is_file(),
            "{} is not a pack; make one with `cargo xtask gpu`",
            directory.display()
        );
        Ok(Self(directory.canonicalize()?))
    }

    pub fn build(directory: &Path, profile: &str) -> Result<Self> {
        let is_unused = fs::read_dir(directory).map_or(true, |mut entries| entries.next().is_none());
        ensure!(is_unused, "{} is not empty; remove it, or name another directory", directory.display());
        packages::ensure_installed(packages::BUILD)?;
        for part in ["bin", "lib", "python"] {
            fs::create_dir_all(directory.join(part))
                .with_context(|| format!("cannot create {}", directory.display()))?;
        }
        copy_python(&cargo::root().join("userspace/python/braid"), &directory.join("python/braid"))?;
        for script in ["torch_cuda.py", "training.py"] {
            fs::copy(source(script), directory.join("python").join(script))?;
        }
        fs::copy(source("run"), directory.join("run"))?;
        compile("nccl_rank", &directory.join("bin"))?;
        compile("pcie", &directory.join("bin"))?;
        // By its process, since a build may have replaced the file.
        strip(Path::new(&format!("/proc/{}/exe", std::process::id())), &directory.join("bin/xtask"))?;
        let artifacts = build_artifacts(profile)?;
        for (kind, name, place) in BINARIES {
            let is_it = |artifact: &&Value| {
                let (target, is_test) = (&artifact["target"], artifact["profile"]["test"] == true);
                target["kind"][0] == kind && target["name"] == name && is_test == (kind == "test")
            };
            let built = artifacts.iter().find(is_it).and_then(|artifact| artifact["filenames"][0].as_str());
            strip(
                Path::new(built.with_context(|| format!("cargo built no {kind} called {name}"))?),
                &directory.join(place),
            )?;
        }
        let size = size_of(directory)?;
        // Unoptimised code is only for rehearsals, which go nowhere.
        ensure!(
            size <= SIZE_MAX || profile == "dev",
            "the pack has {} MiB, over its limit of {}",
            size >> 20,
            SIZE_MAX >> 20
        );
        println!(
            "Packed {:.1} MiB. Copy {} to a machine with a GPU, and start its `run`.",
            size as f64 / 1048576.0,
            directory.display()
        );
        Self::at(directory)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.0.join("bin").join(name)
    }

    pub fn python(&self) -> PathBuf {
        self.0.join("python")
    }
}

pub fn compile(name: &str, directory: &Path) -> Result<PathBuf> {
    let (program, source) = (directory.join(name.replace('_', "-")), source(&format!("{name}.c")));
    output_of(Command::new("cc").args(["-O2", "-s", "-pthread", "-o"]).args([&program, &source]).arg("-ldl"), "")?;
    Ok(program)
}

fn build_artifacts(profile: &str) -> Result<Vec<Value>> {
    let mut cargo = cargo::command();
    cargo.args(["build", "--message-format=json-render-diagnostics", "--profile", profile]);
    if profile == "dev" {
        // As the tests are built, so that nothing is compiled twice.
        cargo.args(["--workspace", "--tests"]);
    } else {
        let packages = ["braid-cli", "braid-gpu", "braid-nccl", "braid-python"];
        cargo.args(packages.into_iter().flat_map(|package| ["-p", package])).args(["--test", "cuda"]);
    }
    let output = cargo.args(["--lib", "--bins"]).stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

fn strip(from: &Path, to: &Path) -> Result<()> {
    output_of(Command::new("strip").arg("-o").args([to, from]), "").map(drop)
}

fn copy_python(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if path.join("__init__.py").is_file() {
            copy_python(&path, &to.join(name))?;
        } else if path.extension().is_some_and(|extension| extension == "py") {
            fs::copy(path, to.join(name))?;
        }
    }
    Ok(())
}

fn size_of(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size_of(&entry?.path())).sum()
    } else {
        Ok(path.metadata()?.len())
    }
}
