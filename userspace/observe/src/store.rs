//! Flight records on disk.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;

use crate::record::Record;
use crate::tuning::store::KEPT;

/// Where records go without `BRAID_RECORD_DIR`.
pub fn default_record_dir() -> PathBuf {
    std::env::temp_dir().join(format!("braid-records-{}", geteuid()))
}

/// Anyone can make a name in `/tmp`, so the directory is used only if it is this user's alone.
pub fn check_private(directory: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(directory)?;
    if found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0 {
        return Ok(());
    }
    Err(io::Error::other("it is not a directory that belongs to this user alone"))
}

pub(crate) fn make_private(directory: &Path) -> io::Result<()> {
    make_directory(directory)?;
    check_private(directory)
}

/// One that exists keeps its mode, since others may use it too.
fn make_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// A part of a file's name, with no dot or slash in it.
fn word(text: &str) -> String {
    text.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}

/// Writes `record` whole or not at all, in place of its endpoint's earlier one, and removes its host's oldest records.
/// Only this user can read it.
pub fn save(record: &Record, directory: &Path) -> io::Result<PathBuf> {
    let endpoint = &record.status.endpoint;
    let prefix = format!("braid.{}.", word(&endpoint.host));
    let name = format!("{prefix}{}.{}", word(&endpoint.name().replace(' ', "")), word(&endpoint.id));
    let path = directory.join(format!("{name}.json"));
    let partial = directory.join(format!("{name}-{}.partial", std::process::id()));
    make_directory(directory)?;
    let mut file = BufWriter::new(OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial)?);
    let written = crate::trace::write_record(record, &mut file)
        .and_then(|()| file.flush())
        .and_then(|()| fs::rename(&partial, &path));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written?;
    prune(directory, &prefix, &path);
    Ok(path)
}

/// Other ranks prune at the same time, so a file that is gone is no error. Other users' records are left alone.
fn prune(directory: &Path, prefix: &str, spared: &Path) {
    // Not the process's id, which NFS may map to another.
    let Ok(owner) = fs::metadata(spared).map(|found| found.uid()) else { return };
    let is_record = |name: &str| {
        let parts: Vec<_> = name.strip_prefix(prefix).unwrap_or_default().split('.').collect();
        matches!(parts[..], [who, _, "json" | "partial"] if who.starts_with("rank") || who.starts_with("process"))
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let records = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_record) && entry.path() != spared);
    let own = |entry: &fs::DirEntry| entry.metadata().ok().filter(|found| found.uid() == owner);
    let mut dated: Vec<_> = records.filter_map(|entry| Some((own(&entry)?.modified().ok()?, entry.path()))).collect();
    dated.sort();
    for (_, path) in dated.iter().rev().skip(KEPT - 1) {
        let _ = fs::remove_file(path);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn record(host: &str, id: usize) -> Record {
        let mut record = Record::default();
        (record.status.endpoint.host, record.status.endpoint.id) = (host.into(), id.to_string());
        record
    }

    #[test]
    fn only_this_hosts_oldest_records_are_removed() {
        let directory = tempfile::tempdir().unwrap();
        let notes = directory.path().join("braid.node.notes.json");
        fs::write(&notes, "").unwrap();
        let other = save(&record("node.b", 0), directory.path()).unwrap();
        let last = (0..KEPT + 9)
            .map(|id| save(&record("node", id), directory.path()).unwrap())
            .fold(None, |_, path| Some(path));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), KEPT + 2);
        assert!(notes.exists() && other.exists() && last.unwrap().exists());
    }

    #[test]
    fn a_record_is_private_in_a_shared_directory_and_in_a_new_one() {
        let shared = tempfile::tempdir().unwrap();
        fs::set_permissions(&shared, fs::Permissions::from_mode(0o1777)).unwrap();
        let new = shared.path().join("runs/7");
        let [first, second] = [shared.path(), &new].map(|directory| save(&record("node", 0), directory).unwrap());
        let modes = [&*first, &second, &new, shared.path()].map(|path| fs::metadata(path).unwrap().mode() & 0o7777);
        assert_eq!(modes, [0o600, 0o600, 0o700, 0o1777]);
    }

    #[test]
    fn a_hosts_name_cannot_lead_out_of_the_directory() {
        let directory = tempfile::tempdir().unwrap();
        assert_eq!(save(&record("/../../x", 0), directory.path()).unwrap().parent(), Some(directory.path()));
    }

    #[test]
    fn a_link_or_an_open_directory_is_not_private() {
        let directory = tempfile::tempdir().unwrap();
        let (own, link) = (directory.path().join("own"), directory.path().join("link"));
        make_private(&own).unwrap();
        symlink(&own, &link).unwrap();
        assert!(make_private(&link).is_err());
        fs::set_permissions(&own, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(make_private(&own).is_err());
    }
}
