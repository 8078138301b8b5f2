//! Telling whether two ranks, perhaps on two hosts, are looking at one file or directory.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;

use nix::libc::{O_NONBLOCK, O_PATH};
use nix::sys::statfs::{self, FsType, fstatfs};
use serde::{Deserialize, Serialize};

use crate::digest::short_digest;
use crate::error::{OnFile, Result};

/// File systems that one host has to itself. The last two are ZFS and SquashFS.
const LOCAL: [FsType; 8] = [
    statfs::EXT4_SUPER_MAGIC,
    statfs::XFS_SUPER_MAGIC,
    statfs::BTRFS_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
    FsType(0x2fc1_2fc1),
    FsType(0x7371_7368),
];

/// The same in all containers of a host.
static BOOT: LazyLock<Option<u64>> =
    LazyLock::new(|| fs::read("/proc/sys/kernel/random/boot_id").ok().map(|id| short_digest(&id) as u64));

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Identity {
    pub inode: u64,
    boot: Option<u64>,
    device: u64,
    is_local: bool,
    changed: (i64, i64),
}

impl Identity {
    /// Of a regular file or a directory, with links followed.
    pub fn at(path: &Path) -> Result<Self> {
        // Opening it for reading makes NFS fetch its times anew. One that may not be read can still be examined.
        let open = |flags| File::options().read(true).custom_flags(flags).open(path);
        Self::of(&open(O_NONBLOCK).or_else(|_| open(O_PATH)).on("examine", path)?, path)
    }

    pub fn of(file: &File, path: &Path) -> Result<Self> {
        let (it, kind) = (file.metadata().on("examine", path)?, fstatfs(file).on("examine", path)?.filesystem_type());
        let (is_local, changed) = (LOCAL.contains(&kind), (it.ctime(), it.ctime_nsec()));
        Ok(Self { inode: it.ino(), boot: *BOOT, device: it.dev(), is_local, changed })
    }

    /// Each mount of a network file system has its own device number, but they show the server's inode numbers and
    /// times. So do two disks that were made from one image, which is why one side must be on the network.
    pub fn is(&self, other: &Self) -> bool {
        let is_one_mount = self.boot.is_some() && (self.boot, self.device) == (other.boot, other.device);
        let may_be_shared = !(self.is_local && other.is_local) || self.boot.is_none() || other.boot.is_none();
        self.inode == other.inode && (is_one_mount || (may_be_shared && self.changed == other.changed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_share_a_directory_only_through_a_network_file_system() {
        let disk = Identity { inode: 2, boot: Some(1), device: 8, is_local: true, changed: (5, 6) };
        let cloned_disk = Identity { boot: Some(2), ..disk };
        let mounted = Identity { device: 40, is_local: false, ..cloned_disk };
        assert!(disk.is(&Identity { changed: (7, 0), ..disk }) && !disk.is(&Identity { device: 9, ..disk }));
        assert!(!disk.is(&cloned_disk));
        assert!(disk.is(&mounted) && mounted.is(&Identity { boot: Some(3), device: 41, ..mounted }));
        assert!(!disk.is(&Identity { changed: (5, 7), ..mounted }) && !disk.is(&Identity { inode: 3, ..mounted }));
    }
}
