//! The text that a rank's shell reads. Everything that a user wrote is in single quotes there.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::Timeouts;
use super::hosts::Placement;
use super::variables::{self, Variables};

pub struct Script {
    pub command: Vec<OsString>,
    pub variables: Variables,
    /// Whether rank 0's shell finds the port at which the ranks meet.
    pub reserves_port: bool,
    pub directory: PathBuf,
    pub directory_is_required: bool,
    /// This program, if it is to be copied.
    pub program: Option<Program>,
    /// Where this program is, which on a shared file system is where the hosts have it too.
    pub own_directory: PathBuf,
    pub timeouts: Timeouts,
}

pub struct Program {
    pub bytes: Arc<[u8]>,
    /// Tells builds apart in a host's cache.
    digest: u64,
}

impl Program {
    pub fn read(path: &Path) -> Result<Program> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {} to copy it", path.display()))?;
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        Ok(Program { digest: hasher.finish(), bytes: bytes.into() })
    }
}

impl Script {
    /// `mark` begins the shell's messages to the launcher.
    pub fn render(&self, placement: &Placement, mark: &str) -> Vec<u8> {
        let number = |number: u64| OsString::from(number.to_string());
        let program = self.program.as_ref();
        let settings = [
            ("mark", mark.into()),
            ("tag", format!("{:016x}", fastrand::u64(..)).into()),
            ("directory", self.directory.clone().into()),
            ("directory_is_required", if self.directory_is_required { "1" } else { "" }.into()),
            ("reserves_port", if self.reserves_port && placement.rank == 0 { "1" } else { "" }.into()),
            ("own_directory", self.own_directory.clone().into()),
            ("digest", program.map(|program| format!("{:016x}", program.digest)).unwrap_or_default().into()),
            ("bytes", number(program.map_or(0, |program| program.bytes.len() as u64))),
            ("lost_after", number(self.timeouts.lost_after.as_secs())),
            ("grace", number(self.timeouts.grace.as_secs())),
            ("watch", include_str!("watch.sh").into()),
        ];
        // The braces make the shell read all of this before it runs any, so what follows is left for `read`.
        let mut text = b"{\nbraid_connection=$*\n".to_vec();
        let mut assign = |name: String, value: &OsStr| {
            text.extend([name.as_bytes(), b"=", &quote(value), b"\n"].concat());
        };
        for (name, value) in &self.variables {
            assign(format!("export {name}"), value);
        }
        for (name, value) in variables::of_seat(placement) {
            assign(format!("export {name}"), &number(value as u64));
        }
        for (name, value) in settings {
            assign(format!("braid_{name}"), &value);
        }
        let words: Vec<_> = self.command.iter().map(|word| quote(word)).collect();
        [&text[..], b"set -- ", &words.join(&b' '), b"\n", include_bytes!("rank.sh"), b"}\n"].concat()
    }
}

/// The line that starts a rank: torch's address and port, and braid's.
pub fn start_line(host: &str, port: u16) -> String {
    let bracketed = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    format!("{host} {} {bracketed}:{port}\n", port - 1)
}

/// By bytes, since an argument or a value need not be UTF-8.
fn quote(word: &OsStr) -> Vec<u8> {
    let pieces: Vec<&[u8]> = word.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&b"'\\''"[..])[..], b"'"].concat()
}
