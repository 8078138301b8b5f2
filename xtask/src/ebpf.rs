//! Rebuilds the committed XDP object, or checks that it matches its source.
//!
//! The object has no debug information and no local symbols, which would carry paths and hashes of the machine that
//! built it. So one compiler and one linker give the same bytes anywhere.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

const OBJECT: &str = "ebpf/braid-xdp.o";
const TARGET: &str = "bpfel-unknown-none";
const LLVM: u32 = 22;
const LINKER_VERSION: &str = "0.13.0";

pub fn run(root: &Path, check: bool) -> Result<()> {
    let build = Build::prepare(root)?;
    if check {
        for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
            let present = build.cargo(subcommand).arg("--version").output().is_ok_and(|output| output.status.success());
            ensure!(present, "{component} is missing; run: rustup component add {component}");
        }
        succeed(
            build.cargo("fmt").arg("--check"),
            "the XDP program is not formatted; run `cargo fmt` in ebpf/program",
        )?;
        succeed(build.compile("clippy").args(["--", "-D", "warnings"]), "clippy rejects the XDP program")?;
    }
    succeed(&mut build.compile("build"), "the XDP program does not build")?;
    let fresh = build.stripped_object()?;

    if fs::read(root.join(OBJECT)).is_ok_and(|committed| committed == fresh) {
        println!("{OBJECT} matches its source");
        return Ok(());
    }
    ensure!(
        !check,
        "{OBJECT} is not what its source builds to with {}; run `cargo xtask ebpf` and commit it",
        output_of("rustc", &["--version"]).unwrap_or_default()
    );
    fs::write(root.join(OBJECT), fresh).with_context(|| format!("cannot write {OBJECT}"))?;
    println!("wrote {OBJECT}");
    Ok(())
}

struct Build {
    program: PathBuf,
    target_directory: PathBuf,
    /// The standard library's source, from which `core` is built for eBPF.
    library: PathBuf,
    rustflags: Vec<String>,
    objcopy: String,
}

impl Build {
    fn prepare(root: &Path) -> Result<Self> {
        ensure!(
            output_of("bpf-linker", &["--version"]).is_some_and(|version| version.contains(LINKER_VERSION)),
            "bpf-linker {LINKER_VERSION} is missing; run: sudo apt-get install llvm-{LLVM}-dev libpolly-{LLVM}-dev \
             libzstd-dev && PATH=/usr/lib/llvm-{LLVM}/bin:$PATH cargo install --locked bpf-linker \
             --version {LINKER_VERSION} --no-default-features --features llvm-{LLVM}"
        );
        let objcopy = [format!("llvm-objcopy-{LLVM}"), "llvm-objcopy".into()]
            .into_iter()
            .find(|name| output_of(name, &["--version"]).is_some())
            .with_context(|| format!("llvm-objcopy is missing; run: sudo apt-get install llvm-{LLVM}"))?;
        let library = library()?;
        let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
        let remaps = [(home.as_deref(), "cargo"), (Some(root), "braid"), (Some(&library), "library")];
        let rustflags = remaps
            .into_iter()
            .filter_map(|(from, to)| Some(format!("--remap-path-prefix={}={to}", from?.display())))
            .collect();
        let target = root.join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()));
        Ok(Self {
            program: root.join("ebpf/program"),
            target_directory: target.join("ebpf"),
            library,
            rustflags,
            objcopy,
        })
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = xtask::cargo::command();
        cargo.current_dir(&self.program).arg(subcommand);
        cargo
    }

    fn compile(&self, subcommand: &str) -> Command {
        let mut cargo = self.cargo(subcommand);
        cargo.args(["--locked", "--release", "--target", TARGET, "-Z", "build-std=core"]);
        cargo.env("CARGO_TARGET_DIR", &self.target_directory);
        // `build-std` is unstable; this spares a second, nightly, toolchain.
        cargo.env("RUSTC_BOOTSTRAP", "1");
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library);
        // This outranks every other source of flags, so a user's own cannot reach the object.
        cargo.env("CARGO_ENCODED_RUSTFLAGS", self.rustflags.join("\x1f"));
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"CARGO_PROFILE_")) {
            cargo.env_remove(name);
        }
        cargo
    }

    fn stripped_object(&self) -> Result<Vec<u8>> {
        let built = self.target_directory.join(TARGET).join("release/braid-xdp");
        let mut objcopy = Command::new(&self.objcopy);
        let output = objcopy.arg("--discard-all").arg(built).arg("-").output().context("cannot run llvm-objcopy")?;
        ensure!(output.status.success(), "llvm-objcopy failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(output.stdout)
    }
}

fn library() -> Result<PathBuf> {
    let has_core = |library: &Path| library.join("core/Cargo.toml").is_file();
    if let Some(library) = env::var_os("BRAID_RUST_SRC").filter(|value| !value.is_empty()) {
        let library = std::path::absolute(library)?;
        ensure!(has_core(&library), "BRAID_RUST_SRC is {library:?}; it must name the `library` directory of rust-src");
        return Ok(library);
    }
    let sysroot = output_of("rustc", &["--print", "sysroot"]).context("cannot run rustc")?;
    let library = Path::new(&sysroot).join("lib/rustlib/src/rust/library");
    ensure!(
        has_core(&library),
        "rust-src is missing; run `rustup component add rust-src`, or set BRAID_RUST_SRC to its `library` directory"
    );
    Ok(library)
}

fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn succeed(command: &mut Command, complaint: &'static str) -> Result<()> {
    ensure!(command.status().context("cannot run cargo")?.success(), complaint);
    Ok(())
}
