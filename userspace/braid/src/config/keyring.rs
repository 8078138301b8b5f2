//! Which key a process proves at a well-known port: the rendezvous's, a data set server's or the scheduler's.
//!
//! Endpoints need none of this, since their addresses are secrets, which those ports hand only to holders of the key.

use std::fmt;
use std::path::{Path, PathBuf};

use super::{Config, ConfigError, key_file};

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(crate) String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// What stands in for [`Config::key`] at those ports.
#[derive(Clone, Debug)]
pub enum DefaultKey {
    File,
    /// The key file of the user who ran `braid launch` (`BRAID_USER_KEY`).
    Launchers(Secret),
    /// `BRAID_KEY`, where it is kept from the endpoint.
    Variable(Secret),
}

enum Source {
    Open,
    Variable,
    File(PathBuf),
    Launchers,
    Launch,
}

/// The keys that a process has, and where they came from.
pub struct Keyring {
    /// None when open. A launched rank has the launcher's and its own host's, since a server may have either.
    keys: Vec<String>,
    source: Source,
}

impl Keyring {
    /// Makes the key file if that is needed, and is not there.
    pub fn of(config: &Config) -> Result<Self, ConfigError> {
        Self::find(config, key_file::read_or_make)
    }

    /// Makes no file.
    pub fn existing(config: &Config) -> Result<Self, ConfigError> {
        Self::find(config, |path| {
            let fix = "copy it from the server's host, or set the same BRAID_KEY on both";
            let reason = || format!("there is no key file {}; {fix}", path.display());
            key_file::read(path)?.ok_or_else(|| ConfigError::NoKey { reason: reason() })
        })
    }

    pub(crate) fn open() -> Self {
        Self { keys: Vec::new(), source: Source::Open }
    }

    pub(crate) fn of_launch(key: &Secret) -> Self {
        Self { keys: vec![key.0.clone()], source: Source::Launch }
    }

    fn find(config: &Config, read: fn(&Path) -> Result<String, ConfigError>) -> Result<Self, ConfigError> {
        Ok(match (&config.key, &config.default_key) {
            (Some(key), _) | (None, DefaultKey::Variable(Secret(key))) => {
                Self { keys: vec![key.clone()], source: Source::Variable }
            }
            _ if config.open => Self::open(),
            (None, DefaultKey::Launchers(Secret(launchers))) => {
                let own = match key_file::path().and_then(|path| key_file::read(&path)) {
                    Err(ConfigError::NoKey { .. }) => None,
                    own => own?.filter(|own| own != launchers),
                };
                Self { keys: [launchers.clone()].into_iter().chain(own).collect(), source: Source::Launchers }
            }
            (None, DefaultKey::File) => {
                let path = key_file::path()?;
                Self { keys: vec![read(&path)?], source: Source::File(path) }
            }
        })
    }

    /// The key to prove first; `None` when open.
    pub fn first(&self) -> Option<&str> {
        self.keys.first().map(String::as_str)
    }

    /// The key to prove if the first is refused.
    pub fn second(&self) -> Option<&str> {
        self.keys.get(1).map(String::as_str)
    }

    /// What to do when `peer`, such as "rank 0", does not share a key with this process.
    pub fn advice(&self, peer: &str) -> String {
        let (theirs, or_variable) =
            (format!("~/.config/braid/key from {peer}'s host"), "set the same BRAID_KEY on both");
        match &self.source {
            Source::Open => format!("this process runs without one, so {or_variable}, and BRAID_OPEN on neither"),
            Source::Variable => format!("give this process the BRAID_KEY of {peer}, or the text of {theirs}"),
            Source::File(path) => format!("copy {theirs} to {} on this one, or {or_variable}", path.display()),
            Source::Launchers => {
                format!("copy {theirs} to that place on the host that runs `braid launch`, or {or_variable}")
            }
            Source::Launch => "it is not of this launch, so give `braid launch` another --master port, or none".into(),
        }
    }
}

impl Config {
    /// The defaults, with only the variables that choose the key read from `lookup`.
    #[doc(hidden)]
    pub fn from_key_vars(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, ConfigError> {
        Self::from_vars(|name| lookup(name).filter(|_| ["BRAID_KEY", "BRAID_OPEN", "BRAID_USER_KEY"].contains(&name)))
    }

    /// These settings for an endpoint that carries files, and whose address only holders of the key are told.
    ///
    /// The endpoint itself gets no key, so that one end may have it in `BRAID_KEY` and the other in its key file.
    #[doc(hidden)]
    pub fn for_files(&self) -> Self {
        let default_key = self.key.clone().map_or(self.default_key.clone(), |key| DefaultKey::Variable(Secret(key)));
        Self { key: None, default_key, encrypt: self.encrypt || self.encrypt_files, ..self.clone() }
    }
}
