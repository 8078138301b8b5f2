//! The directory that a rank writes to. Every name is looked up from its descriptor, a part at a time, and no link is
//! followed, so nothing outside it is touched.
//!
//! A file grows in a directory of its own beside the others, under the digest of its name, with each byte at its
//! offset. Nothing there is trusted: a later run hashes it before it uses any.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::offer::PERMISSIONS;
use crate::digest::label;
use crate::error::{Error, OnFile, Result, shown};
use crate::name::{Name, RESERVED};

/// The file that holds the version of the partial files' layout, and the lock.
const FORMAT_FILE: &str = "format";
const FORMAT: &str = "braid-stage 1\n";
/// A directory that braid makes lets its owner in, or it could not be written to.
const OWNER: u32 = 0o700;
/// A lock cannot be waited for with a deadline, so it is tried this often.
const LOCK_RETRY: Duration = Duration::from_millis(50);

pub(super) struct Destination {
    path: PathBuf,
    root: File,
    /// What the one file that is sent is called here.
    only_file: Option<Name>,
    partials_path: PathBuf,
    partials: File,
    lock: Option<File>,
}

fn open(directory: &File, name: impl AsRef<OsStr>, flags: OFlag) -> nix::Result<File> {
    let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    openat(directory, name.as_ref(), flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
}

/// Leaves out each `name/..` whose `name` is not there yet. What exists of the rest then shows where it leads.
fn without_detours(path: &Path) -> PathBuf {
    let mut direct = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir && direct.file_name().is_some() && !direct.exists() {
            direct.pop();
        } else {
            direct.push(part);
        }
    }
    if direct.as_os_str().is_empty() && !path.as_os_str().is_empty() { ".".into() } else { direct }
}

/// The directory that `destination` stands for, and the name that a lone `file` gets in it, as with `cp`.
pub(super) fn resolve(destination: &Path, file: Option<&Name>) -> Result<(PathBuf, Option<Name>)> {
    let ends_in_slash = destination.as_os_str().as_bytes().ends_with(b"/");
    let destination = &without_detours(destination);
    if fs::metadata(destination).is_ok_and(|there| !there.is_dir() && (file.is_none() || !there.is_file())) {
        let due = if file.is_some() { "a regular file or a directory" } else { "a directory" };
        return Err(Error::Refused(format!("{} is not {due}; give another destination", shown(destination))));
    }
    let names_a_directory = ends_in_slash || destination.is_dir();
    match (destination.parent(), destination.file_name()) {
        (Some(parent), Some(last)) if file.is_some() && !names_a_directory => {
            let parent = if parent.as_os_str().is_empty() { Path::new(".") } else { parent };
            Ok((parent.into(), Some(Name::new(last.as_bytes())?)))
        }
        _ => Ok((destination.into(), file.cloned())),
    }
}

impl Destination {
    /// Makes the directory with `mode` if it is not there. Returns `None` if another rank of `run` has claimed it, and
    /// waits at most `patience` for another run to let go of it.
    pub fn claim(
        path: PathBuf,
        only_file: Option<Name>,
        mode: u32,
        run: u64,
        patience: Duration,
    ) -> Result<Option<Self>> {
        path.parent().map_or(Ok(()), fs::create_dir_all).on("make the directory", &path)?;
        DirBuilder::new().recursive(true).mode(mode | OWNER).create(&path).on("make the directory", &path)?;
        let root = File::open(&path).on("open", &path)?;
        // Files that are sent alone may share their directory with other runs.
        let own = only_file.as_ref().map_or(RESERVED.into(), |name| format!("{RESERVED}-{}", label(name.bytes())));
        let partials_path = path.join(&own);
        let partials = make_directory(&root, own.as_ref(), OWNER, &partials_path)?;
        // Exclusive creation is atomic on network file systems too, so hosts that share one also write once.
        let claim = format!("run-{run:016x}");
        let claim = match open(&partials, &claim, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL) {
            Err(Errno::EEXIST) => return Ok(None),
            made => made.on("write to", &partials_path)?,
        };
        // The claim shows who this process is to the file system, which may map users.
        let owner = |file: &File| file.metadata().map(|it| it.uid()).on("examine", &partials_path);
        if owner(&partials)? != owner(&claim)? {
            let text = "belongs to another user, who could read what arrives; remove it, or run as that user";
            return Err(Error::Refused(format!("{} {text}", shown(&partials_path))));
        }
        let mut destination = Self { path, root, only_file, partials_path, partials, lock: None };
        destination.lock = Some(destination.lock(patience)?);
        Ok(Some(destination))
    }

    fn lock(&self, patience: Duration) -> Result<File> {
        let (path, deadline) = (self.partials_path.join(FORMAT_FILE), Instant::now() + patience);
        let mut file = open(&self.partials, FORMAT_FILE, OFlag::O_RDWR | OFlag::O_CREAT).on("open", &path)?;
        let refuse = |text: &str| Err(Error::Refused(format!("{} {text}", shown(&self.partials_path))));
        while let Err(cause) = file.try_lock() {
            match cause {
                TryLockError::Error(cause) => return Err(cause).on("lock", &path),
                TryLockError::WouldBlock if Instant::now() < deadline => std::thread::sleep(LOCK_RETRY),
                TryLockError::WouldBlock => return refuse("is in use by another `braid stage`; wait until it ends"),
            }
        }
        let names = file.metadata().on("examine", &path)?.nlink();
        if names == 0 {
            return refuse("was in use by another `braid stage`, which has now ended; try again");
        }
        let mut format = Vec::new();
        (&file).take(64).read_to_end(&mut format).on("read", &path)?;
        if format.is_empty() && names == 1 {
            file.write_all(FORMAT.as_bytes()).on("write", &path)?;
        } else if format != FORMAT.as_bytes() {
            return refuse("has partial files from another release of braid; finish with that one, or remove it");
        }
        Ok(file)
    }

    /// What a file that rank 0 calls `name` is called here.
    pub fn local_name(&self, name: Name) -> Name {
        self.only_file.clone().unwrap_or(name)
    }

    pub fn path_of(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    fn directory(&self, relative: &Path) -> Result<File> {
        descend(&self.root, relative, &self.path_of(relative))
    }

    pub fn make_directory(&self, name: &Name, mode: u32) -> Result<()> {
        let path = self.path_of(name);
        if self.only_file.is_some() {
            return Err(Error::Malformed("a directory came in place of a file"));
        }
        make_directory(&self.directory(name.parent())?, name.last(), mode | OWNER, &path).map(drop)
    }

    /// The regular file that has this name now, if there is one and it can be read.
    pub fn existing(&self, name: &Name) -> Result<Option<File>> {
        let directory = self.directory(name.parent())?;
        // Only a look, since opening a device can have effects.
        let Ok(handle) = open(&directory, name.last(), OFlag::O_PATH) else { return Ok(None) };
        let path = self.path_of(name);
        let kind = handle.metadata().on("examine", &path)?.file_type();
        if !kind.is_file() && !kind.is_symlink() {
            let what = if kind.is_dir() { "a directory" } else { "a special file" };
            return Err(Error::Refused(format!("{} is {what}, and a file is due there; remove it", shown(&path))));
        }
        Ok(kind.is_file().then(|| open(&directory, name.last(), OFlag::O_RDONLY).ok()).flatten())
    }

    /// What an earlier run left of this file. Anything there that is not braid's alone to write to is removed.
    pub fn left_over(&self, name: &Name) -> Result<Option<File>> {
        let label = label(name.bytes());
        match open(&self.partials, &label, OFlag::O_RDWR) {
            Err(Errno::ENOENT) => Ok(None),
            Ok(file) if file.metadata().is_ok_and(|it| it.is_file() && it.nlink() == 1) => Ok(Some(file)),
            _ => {
                let removed = unlinkat(&self.partials, label.as_str(), UnlinkatFlags::NoRemoveDir);
                removed.map(|()| None).on("remove", self.partials_path.join(label))
            }
        }
    }

    pub fn partial(&self, name: &Name) -> Result<File> {
        open(&self.partials, label(name.bytes()), OFlag::O_RDWR | OFlag::O_CREAT).on("write", self.path_of(name))
    }

    /// Gives the partial file its name, in place of whatever file or link had it.
    pub fn publish(&self, name: &Name) -> Result<()> {
        let directory = self.directory(name.parent())?;
        renameat(&self.partials, label(name.bytes()).as_str(), directory, name.last())
            .on("put in place", self.path_of(name))
    }

    pub fn sync_directory(&self, relative: &Path) -> Result<()> {
        self.directory(relative)?.sync_all().on("flush", self.path_of(relative))
    }

    /// Removes the directory of partial files, with whatever earlier runs left in it.
    pub fn tidy(mut self) -> Result<()> {
        // NFS keeps an open file in its directory under another name.
        self.lock = None;
        match fs::remove_dir_all(&self.partials_path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.on("remove", &self.partials_path),
        }
    }
}

/// A new directory gets `mode`, whatever the umask. One that is there loses the permissions that `mode` lacks, so that
/// it shows no more than the source does, and gains none, since it may hold other files.
fn make_directory(parent: &File, name: &OsStr, mode: u32, path: &Path) -> Result<File> {
    let is_new = match mkdirat(parent, name, Mode::from_bits_truncate(mode)) {
        Err(Errno::EEXIST) => false,
        made => made.map(|()| true).on("make the directory", path)?,
    };
    let directory = open_directory(parent, name, path)?;
    let present = directory.metadata().on("examine", path)?.mode();
    // A set-group-id or sticky bit stays.
    let wanted = present & !PERMISSIONS | if is_new { mode } else { mode & present };
    if present != wanted {
        directory.set_permissions(Permissions::from_mode(wanted)).on("set the mode of", path)?;
    }
    Ok(directory)
}

/// The directory at `relative` below `root`. Errors call it `path`.
pub(super) fn descend(root: &File, relative: &Path, path: &Path) -> Result<File> {
    relative.iter().try_fold(root.try_clone().on("open", path)?, |above, part| open_directory(&above, part, path))
}

fn open_directory(parent: &File, name: &OsStr, path: &Path) -> Result<File> {
    match open(parent, name, OFlag::O_RDONLY | OFlag::O_DIRECTORY) {
        Err(Errno::ENOTDIR | Errno::ELOOP) => Err(Error::Refused(format!(
            "{} is a link or a file, and a directory is due there; remove it, since no link in the destination is followed",
            shown(path)
        ))),
        opened => opened.on("open", path),
    }
}
