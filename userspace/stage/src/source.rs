//! Reading a file that someone may be writing.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::libc::{O_NONBLOCK, SYNC_FILE_RANGE_WAIT_BEFORE, SYNC_FILE_RANGE_WRITE, sync_file_range};

use crate::digest::short_digest;
use crate::error::{Error, OnFile, Result, shown};

/// File times move in ticks of up to 10 ms, and a write in the tick of the one before it leaves no trace. Two ticks.
const TICK: Duration = Duration::from_millis(20);
/// Lustre and ext3 keep whole seconds.
const COARSE_TICK: Duration = Duration::from_millis(1020);

/// Stands for a file's contents: any write gives another. Nobody can set the change time back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Version(pub u128);

impl Version {
    pub fn of(file: &Metadata) -> Self {
        Self::with(file, [file.ctime(), file.ctime_nsec()])
    }

    /// Without the change time, which also moves when another name of the same file is replaced.
    pub fn of_contents(file: &Metadata) -> Self {
        Self::with(file, [0, 0])
    }

    fn with(file: &Metadata, changed: [i64; 2]) -> Self {
        let fields = [file.ino() as i64, file.size() as i64, file.mtime(), file.mtime_nsec(), changed[0], changed[1]];
        Self(short_digest(fields.map(i64::to_le_bytes).as_flattened()))
    }
}

/// An open regular file, whose reads all come from one version of it or fail.
pub(crate) struct Source {
    file: File,
    path: PathBuf,
    pub metadata: Metadata,
    pub version: Version,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_as(path, path)
    }

    /// Errors call it `name`.
    pub fn open_as(path: &Path, name: &Path) -> Result<Self> {
        // Opening a FIFO would otherwise wait for its writer.
        let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path).on("open", name)?;
        let metadata = file.metadata().on("examine", name)?;
        if !metadata.is_file() {
            return Err(Error::Refused(format!("{} is not a regular file", shown(name))));
        }
        std::thread::sleep(rest_of_tick(&metadata));
        Ok(Self { file, path: name.into(), version: Version::of(&metadata), metadata })
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let read = self.file.read_exact_at(buffer, offset);
        self.ensure_unchanged()?;
        match read {
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => Err(Error::Changed(self.path.clone())),
            read => read.on("read", &self.path),
        }
    }

    /// A write through a mapping moves the file's times only if its page is clean, so this starts the write-back of the
    /// dirty ones. Unlike `fdatasync`, it does not wait for the disk, which would be slow for many small files.
    #[allow(unsafe_code)]
    pub fn notice_mapped_writes(&self) {
        // SAFETY: the descriptor is open, and the call touches no memory. If it fails, only the notice is lost.
        unsafe { sync_file_range(self.file.as_raw_fd(), 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) };
    }

    /// Opens the file again, which makes NFS ask its server about other hosts' writes.
    pub fn revalidate(&self) -> Result<()> {
        File::options().read(true).custom_flags(O_NONBLOCK).open(&self.path).on("open", &self.path)?;
        self.ensure_unchanged()
    }

    pub fn ensure_unchanged(&self) -> Result<()> {
        let now = Version::of(&self.file.metadata().on("examine", &self.path)?);
        if now == self.version { Ok(()) } else { Err(Error::Changed(self.path.clone())) }
    }
}

/// How long it is until a write would be sure to change the file's times.
fn rest_of_tick(file: &Metadata) -> Duration {
    let tick = if file.ctime_nsec() == 0 { COARSE_TICK } else { TICK };
    let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    // A time in the future is from another clock, and waiting for it would slow every file.
    now.checked_sub(changed).map_or(Duration::ZERO, |age| tick.saturating_sub(age))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[allow(unsafe_code)]
    #[ignore = "needs TMPDIR on ext4 or XFS"]
    fn a_write_to_a_mapped_page_that_was_dirty_is_noticed() {
        use nix::sys::mman::{MapFlags, ProtFlags, mmap};
        use nix::sys::statfs::{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs};

        let file = tempfile::NamedTempFile::new().unwrap();
        assert!([EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC].contains(&fstatfs(&file).unwrap().filesystem_type()));
        file.as_file().set_len(1).unwrap();
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let page = unsafe { mmap(None, 1.try_into().unwrap(), ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED, &file, 0) };
        // SAFETY: the byte is in the file, and stays mapped.
        let write = |byte: u8| unsafe { page.unwrap().cast().write_volatile(byte) };
        write(1);
        let source = Source::open(file.path()).unwrap();
        source.notice_mapped_writes();
        write(2);
        assert!(matches!(source.read(&mut [0], 0), Err(Error::Changed(_))));
    }

    #[test]
    fn a_write_that_keeps_the_size_and_the_modification_time_is_noticed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().write_all_at(b"first", 0).unwrap();
        let source = Source::open(file.path()).unwrap();
        source.read(&mut [0; 2], 0).unwrap();
        file.as_file().write_all_at(b"other", 0).unwrap();
        file.as_file().set_modified(source.metadata.modified().unwrap()).unwrap();
        assert!(matches!(source.read(&mut [0; 3], 2), Err(Error::Changed(_))));
    }
}
