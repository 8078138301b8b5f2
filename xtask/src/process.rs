//! Child processes, and the administrator's tools.

use std::env;
use std::path::PathBuf;
use std::process::Command;

pub use braid_process::*;

/// Stands in for the key file among the ranks of a lab, which nothing outside can reach, so that a run makes none.
pub const LAB_KEY: (&str, &str) = ("BRAID_USER_KEY", "the lab's key");

/// Looks on `PATH`, and then in the administrator's directories, which Debian leaves off a user's.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    directories.map(|directory| directory.join(name)).find(|program| program.is_file())
}

/// A command for an administrator's tool, which can in turn find the others.
pub fn admin_command(program: &str) -> Command {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut command = Command::new(program);
    command.env("PATH", path);
    command
}
