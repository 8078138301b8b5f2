//! A directory with every program that the ranks run, so that a rebuild cannot change one in mid-run.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::flags::{Contender, Flags};

pub struct Kit {
    _guard: TempDir,
    pub directory: String,
    pub python: String,
    /// The contenders whose programs could not be made, and why.
    pub lacking: Vec<(Contender, String)>,
}

impl Kit {
    /// With the program `braid`, and the script for torch's backends.
    pub fn new(flags: &Flags, braid: &Path) -> Result<Kit> {
        let private = fs::Permissions::from_mode(0o700);
        let guard = tempfile::Builder::new().prefix("braid-bench-").permissions(private).tempdir()?;
        let directory = guard.path().to_string_lossy().into_owned();
        // Open MPI splits its agent's path at spaces and colons, and `env` takes a word with `=` for a variable.
        let is_plain = directory.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c));
        ensure!(is_plain, "ranks cannot run from {directory}; set TMPDIR to a plain path, such as /tmp");
        let python = flags.python.clone().unwrap_or_else(|| "python3".into());
        let kit = Kit { _guard: guard, directory, python, lacking: Vec::new() };
        kit.copy(braid, "braid")?;
        kit.write("collectives.py", include_str!("../../torch/collectives.py"))?;
        Ok(kit)
    }

    pub fn copy(&self, source: &Path, name: &str) -> Result<()> {
        fs::copy(source, self.path(name)).map(drop).with_context(|| format!("cannot copy {}", source.display()))
    }

    pub fn has(&self, name: &str) -> bool {
        Path::new(&self.path(name)).exists()
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.directory)
    }

    /// Adds an executable file, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> Result<String> {
        let path = self.path(name);
        fs::write(&path, text).and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o755)))?;
        Ok(path)
    }
}
