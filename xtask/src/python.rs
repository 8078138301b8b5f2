//! `cargo xtask test --python` and `cargo xtask wheel`.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use xtask::cargo;
use xtask::process::find_program;

use crate::packages;
use crate::privilege::Privilege;

/// A virtual environment in the user's cache, shared by every checkout: torch takes gigabytes.
struct Environment {
    name: &'static str,
    requirements: &'static [&'static str],
}

const NEWEST_TORCH: Environment = Environment {
    name: "torch-2.16.0",
    requirements: &[
        "torch==2.16.0",
        "numpy",
        "pytest>=8.3",
        "transformers>=5,<6",
        "accelerate>=1.16,<2",
        "lightning>=2.6,<3",
        "ray[train]>=2.61,<3",
        // For PyTorch's own tests.
        "expecttest",
        "hypothesis",
        // torchft does not import with a newer OpenTelemetry.
        "torchft>=0.2,<0.3",
        "opentelemetry-sdk==1.39.1",
    ],
};
/// The oldest that the backend supports.
const OLDEST_TORCH: Environment =
    Environment { name: "torch-2.8.0", requirements: &["torch==2.8.0", "numpy", "pytest>=8.3"] };
const WHEEL_TOOLS: Environment = Environment { name: "wheel", requirements: &["auditwheel", "build"] };

/// pytest's exit code when the filters match nothing.
const NO_TESTS: i32 = 5;

/// Run in a new environment, outside the checkout, with the wheel and nothing else installed.
const CHECK_INSTALLATION: &str = "
import ctypes, pathlib, subprocess, sys
import braid, braid._native
prefix = pathlib.Path(sys.prefix)
assert pathlib.Path(braid.__file__).with_name('py.typed').is_file()
assert subprocess.check_output([prefix / 'bin/braid', '--version'], text=True).split() == ['braid', braid.__version__]
for name in ('nccl', 'rccl'):
    ctypes.CDLL(str(prefix / f'lib/lib{name}-net-braid.so')).ncclNetPlugin_v8
assert str(prefix / 'lib') in subprocess.check_output([prefix / 'bin/braid', 'env'], text=True)
";

/// Runs pytest on the newest torch, and in CI on the oldest too, with the library that the workspace's own tests were built beside.
pub fn test(filters: &[String]) -> Result<()> {
    let (library, xtask) = match env::var_os("BRAID_TEST_LIBRARY") {
        Some(library) => (library.into(), env::current_exe()?),
        None => {
            // The same packages and features as for the Rust tests, so that nothing is compiled twice.
            let programs = cargo::build(&["--workspace", "--lib", "--bins", "--tests"])?;
            let xtask = programs.path("xtask")?;
            (xtask.with_file_name("libbraid_python.so"), xtask.to_owned())
        }
    };
    let privilege = Privilege::acquire("run the PyTorch tests that need network namespaces and XDP");
    if privilege != Privilege::Unavailable {
        packages::ensure_installed(packages::LAB)?;
    }
    let mut runs = vec![(NEWEST_TORCH, NEWEST_TORCH.python()?, "")];
    if env::var("CI").is_ok_and(|ci| ci == "true") {
        runs.push((OLDEST_TORCH, OLDEST_TORCH.python()?, "not newest_only"));
    }
    let site = xtask.with_file_name("python");
    run(Command::new(&runs[0].1)
        .arg(cargo::root().join("userspace/python/packaging/stage.py"))
        .arg(library)
        .arg(&site))?;

    let bundle = TempDir::with_prefix("braid-gpu-").context("cannot make a directory; set TMPDIR")?;
    if filters.is_empty() || filters.iter().any(|filter| filter.contains("bundle")) {
        crate::gpu::Pack::build(bundle.path(), "dev")?;
    }

    let mut failed = Vec::new();
    for (environment, python, marks) in runs {
        eprintln!("Testing with {}.", environment.name);
        // Through `env`, since sudo would clear these. Root must leave no bytecode among the user's files.
        let mut pytest = privilege.command("env");
        pytest.arg(format!("PYTHONPATH={}", site.display())).arg(format!("BRAID_TEST_XTASK={}", xtask.display()));
        pytest.arg(format!("BRAID_TEST_BUNDLE={}", bundle.path().display()));
        pytest.args((privilege == Privilege::Sudo).then_some("PYTHONDONTWRITEBYTECODE=1"));
        pytest.arg(python).args(["-m", "pytest", "-m", marks, "-k", &filters.join(" or ")]);
        let status = pytest.current_dir(cargo::root()).status().context("cannot run pytest")?;
        if !status.success() && (filters.is_empty() || status.code() != Some(NO_TESTS)) {
            failed.push(environment.name);
        }
    }
    ensure!(failed.is_empty(), "some tests failed with {}; their output is above", failed.join(" and "));
    Ok(())
}

/// Builds the wheel for this machine's architecture into `dist`, and checks it as installed.
pub fn wheel() -> Result<PathBuf> {
    let tools = WHEEL_TOOLS.python()?;
    let (dist, architecture) = (cargo::root().join("dist"), env::consts::ARCH);
    let mut build = Command::new(&tools);
    build.args(["-m", "build", "--wheel", &format!("--config-setting=manylinux={architecture}"), "--outdir"]);
    run(build.arg(&dist).arg(cargo::root()))?;
    let platform = format!("manylinux_2_28_{architecture}");
    let wheel = dist.join(format!("braid-{}-cp310-abi3-{platform}.whl", env!("CARGO_PKG_VERSION")));

    // maturin has checked the extension, but not the two programs that were added after it.
    let audit = Command::new(&tools).args(["-m", "auditwheel", "show"]).arg(&wheel).output()?;
    let audit = String::from_utf8_lossy(&audit.stdout);
    let glibc = oldest_glibc_minor(&audit);
    ensure!(glibc.is_some_and(|minor| minor <= 28), "the wheel needs more than {platform} gives:\n{audit}");

    let scratch = TempDir::with_prefix("braid-wheel-").context("cannot make a directory; set TMPDIR")?;
    install(scratch.path(), &[wheel.as_os_str()])
        .and_then(|python| run(Command::new(python).args(["-I", "-c", CHECK_INSTALLATION]).current_dir(&scratch)))
        .context("the wheel does not work as installed")?;
    Ok(wheel)
}

/// An interpreter with the newest torch that the backend supports.
pub fn with_torch() -> Result<PathBuf> {
    NEWEST_TORCH.python()
}

/// The N of `manylinux_2_N` in auditwheel's verdict, which it wraps at any space.
fn oldest_glibc_minor(audit: &str) -> Option<u32> {
    let audit = audit.split_whitespace().collect::<Vec<_>>().join(" ");
    let (_, tag) = audit.split_once("is consistent with the following platform tag: \"")?;
    tag.strip_prefix("manylinux_2_")?.split('_').next()?.parse().ok()
}

impl Environment {
    /// Its interpreter, once whatever it lacks is installed.
    fn python(&self) -> Result<PathBuf> {
        let home = || env::home_dir().map(|home| home.join(".cache"));
        let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from).or_else(home);
        let directory = cache.context("set HOME or XDG_CACHE_HOME")?.join("braid").join(self.name);
        install(&directory, &self.requirements.iter().map(OsStr::new).collect::<Vec<_>>())
    }
}

/// Installs into the environment at `directory`, which is made if need be, and returns its interpreter.
fn install(directory: &Path, requirements: &[&OsStr]) -> Result<PathBuf> {
    let python = directory.join("bin/python");
    let uv = find_program("uv");
    if !python.exists() || (uv.is_none() && !directory.join("bin/pip").exists()) {
        eprintln!("Making a Python environment in {}.", directory.display());
        let mut venv = Command::new("python3");
        venv.args(["-m", "venv"]).args(uv.as_ref().map(|_| "--without-pip")).arg(directory);
        run(&mut venv).context("install Python 3.11 or later, with Debian's python3-venv or its equivalent")?;
    }
    let mut installer = Command::new(uv.as_ref().unwrap_or(&python));
    match uv {
        Some(_) => installer.args(["pip", "install", "--quiet", "--python"]).arg(&python),
        None => installer.args(["-m", "pip", "install", "--quiet"]),
    };
    run(installer.args(requirements))?;
    Ok(python)
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed; its output is above");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_manylinux_verdict_gives_a_glibc() {
        let audit =
            |tag| format!("braid-manylinux_2_28.whl is consistent with\nthe following platform tag:\n\"{tag}\".");
        assert_eq!(oldest_glibc_minor(&audit("manylinux_2_34_x86_64")), Some(34));
        assert_eq!(oldest_glibc_minor(&audit("linux_x86_64")), None);
    }
}
