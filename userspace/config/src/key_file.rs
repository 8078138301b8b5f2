//! The user's key file, which stands in for `BRAID_KEY`.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::ConfigError;

const WITHOUT_A_FILE: &str = "set BRAID_KEY to the same long secret on every host";

/// 256 random bits, in hexadecimal.
pub fn random_key() -> io::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub(super) fn path() -> Result<PathBuf, ConfigError> {
    let reason = || format!("there is no home directory for a key file; {WITHOUT_A_FILE}");
    xdg::BaseDirectories::with_prefix("braid")
        .get_config_file("key")
        .ok_or_else(|| ConfigError::NoKey { reason: reason() })
}

/// `None` if there is no such file.
pub(super) fn read(path: &Path) -> Result<Option<String>, ConfigError> {
    let bad = |reason: &str| ConfigError::KeyFile { path: path.into(), reason: reason.into() };
    let contents = |mut file: File| {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok((bytes, file.metadata()?.mode()))
    };
    let (bytes, mode) = match File::open(path).and_then(contents) {
        Ok(contents) => contents,
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        Err(cause) => return Err(unusable("read", path, &cause)),
    };
    if mode & 0o077 != 0 {
        return Err(bad("is open to other users; run `chmod 600` on it, and replace the key if they may have read it"));
    }
    let text = str::from_utf8(&bytes).map_err(|_| bad("is not UTF-8 text; save it as that"))?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => Err(bad("is empty; copy it again, or remove it and braid makes a new one")),
        key => Ok(Some(key.into())),
    }
}

pub(super) fn read_or_make(path: &Path) -> Result<String, ConfigError> {
    if let Some(key) = read(path)? {
        return Ok(key);
    }
    make(path).map_err(|cause| unusable("make", path, &cause))?;
    read(path)?.ok_or_else(|| unusable("read", path, &ErrorKind::NotFound.into()))
}

/// The file takes its name only when it is whole, and only if none has it, so that ranks that start at once on a shared
/// home all read the first one's key.
fn make(path: &Path) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    // Its mode is 0600 from the start.
    let mut file = NamedTempFile::new_in(directory)?;
    writeln!(file, "{}", random_key()?)?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Ok(_) => tracing::info!("made the key file {}", path.display()),
        Err(lost) if lost.error.kind() == ErrorKind::AlreadyExists => {}
        Err(failed) => return Err(failed.error),
    }
    Ok(())
}

fn unusable(action: &str, path: &Path, cause: &io::Error) -> ConfigError {
    ConfigError::NoKey {
        reason: format!("braid cannot {action} the key file {}: {cause}; {WITHOUT_A_FILE}", path.display()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn ranks_that_start_at_once_make_one_private_key() {
        let keys_of_one_home = |_| {
            let (home, start) = (tempfile::tempdir().unwrap(), Barrier::new(8));
            let path = home.path().join(".config/braid/key");
            let rank = || {
                start.wait();
                read_or_make(&path).unwrap()
            };
            let keys = thread::scope(|scope| [(); 8].map(|()| scope.spawn(rank)).map(|rank| rank.join().unwrap()));
            let directory = path.parent().unwrap();
            assert_eq!([&path, directory].map(|path| path.metadata().unwrap().mode() & 0o777), [0o600, 0o700]);
            assert_eq!(fs::read_dir(directory).unwrap().count(), 1);
            assert!(keys.iter().all(|key| *key == keys[0] && key.len() == 64));
            keys[0].clone()
        };
        assert_eq!((0..4).map(keys_of_one_home).collect::<HashSet<_>>().len(), 4);
    }

    fn read_of(bytes: &[u8], mode: u32) -> Result<String, String> {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, bytes).and_then(|()| fs::set_permissions(&file, Permissions::from_mode(mode))).unwrap();
        let key = read_or_make(file.path()).map_err(|error| error.to_string());
        assert_eq!(fs::read(&file).unwrap(), bytes);
        key
    }

    #[test]
    fn whitespace_round_a_key_is_ignored() {
        for text in ["a key", "a key\n", "\u{feff}a key\r\n", "\r\t a key \r\r"] {
            assert_eq!(read_of(text.as_bytes(), 0o400).unwrap(), "a key");
        }
    }

    #[test]
    fn a_file_that_is_no_secret_is_refused() {
        for (bytes, mode, cause) in [
            (&b""[..], 0o600, "is empty"),
            (b" \r\n", 0o600, "is empty"),
            (b"\xff\xfek\0", 0o600, "not UTF-8"),
            (b"hunter2", 0o640, "chmod 600"),
            (b"hunter2", 0o602, "chmod 600"),
        ] {
            let error = read_of(bytes, mode).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_home_that_takes_no_file_asks_for_the_variable() {
        let error = read_or_make("/dev/null/.config/braid/key".as_ref()).unwrap_err().to_string();
        assert!(error.contains("cannot make the key file /dev/null/") && error.contains("set BRAID_KEY"), "{error}");
    }
}
