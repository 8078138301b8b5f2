//! What a comparison leaves behind.

use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use braid_results::Run;

use crate::report;

pub fn publish(run: &Run, out: &Path) -> Result<()> {
    make_directory(out)?;
    let page = write(out, "report.html", &report::page(run))?;
    if let Some(headline) = report::headline(run) {
        write(out, "headline.svg", &headline)?;
    }
    std::io::Write::write_all(&mut std::io::stdout(), report::text(run).as_bytes())?;
    eprintln!("\nWrote {}", page.display());
    Ok(())
}

pub fn make_directory(path: &Path) -> Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|it| !it.exists() && *it != Path::new("")).collect();
    fs::create_dir_all(path).with_context(|| format!("cannot make {}; choose another --out", path.display()))?;
    missing.into_iter().try_for_each(give_to_user)
}

pub fn write(directory: &Path, name: &str, text: &str) -> Result<PathBuf> {
    let path = directory.join(name);
    fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    give_to_user(&path).map(|()| path)
}

/// Under sudo, what is left behind is the user's.
fn give_to_user(path: &Path) -> Result<()> {
    let id = |name| env::var(name).ok()?.parse().ok().filter(|_| nix::unistd::geteuid().is_root());
    chown(path, id("SUDO_UID"), id("SUDO_GID")).with_context(|| format!("cannot give {} to you", path.display()))
}
