//! A file of hosts, in any of the forms that people keep.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Context;
use anyhow::Result;
use anyhow::bail;
use anyhow::ensure;

use crate::hosts::Host;
use crate::hosts::is_plain;
use crate::inventory;

pub fn from_file(path: &Path) -> Result<Vec<Host>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the hostfile {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE, "{} is over {MAX_FILE} bytes, so it is not a hostfile", path.display());
    from_text(&braid_text::decode(&bytes)).with_context(|| format!("bad hostfile {}", path.display()))
}

pub fn from_text(text: &str) -> Result<Vec<Host>> {
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()).zip(1..);
    let entries = lines.filter(|(entry, _)| !entry.is_empty());
    let is_key = |entry: &str| entry.strip_suffix(':').is_some_and(is_plain);
    if let Some((_, number)) = entries.clone().find(|(entry, _)| *entry != "---").filter(|(entry, _)| is_key(entry)) {
        bail!("line {number}: this is YAML, or its slots are missing; give an inventory in INI form, or a host a line");
    }
    if entries.clone().any(|(entry, _)| inventory::is_marked_by(entry)) {
        return inventory::parse(text);
    }
    entries.map(|(entry, number)| Host::parse(entry).with_context(|| format!("line {number}"))).collect()
}

/// Far more than `MAX_RANKS` lines need.
const MAX_FILE: u64 = 4 << 20;
