//! The agent's listening socket.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::sys::socket::{Backlog, UnixAddr, bind, listen};

use super::wire::new_socket;
use braid_fork::Descriptor;

pub(super) struct AgentSocket {
    pub(super) listener: Descriptor,
    /// Locked for as long as this agent has the path, and by the kernel's doing no longer.
    _lock: File,
}

impl AgentSocket {
    /// Anyone may connect: the agent checks who it is, and tells the others why not.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let address = UnixAddr::new(path)?;
        if let Some(directory) = path.parent().filter(|directory| *directory != Path::new("") && !directory.exists()) {
            fs::create_dir_all(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o755))?;
        }
        let left_behind = fs::symlink_metadata(path).ok();
        if left_behind.is_some_and(|file| !file.file_type().is_socket()) {
            return Err(io::Error::other("something other than a socket is there"));
        }
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(path.with_added_extension("lock"))?;
        lock.try_lock().map_err(|_| io::Error::other("another agent listens there"))?;
        match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let listener = new_socket()?;
        bind(listener.as_raw_fd(), &address)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        listen(&listener, Backlog::MAXCONN)?;
        Ok(Self { listener, _lock: lock })
    }
}
