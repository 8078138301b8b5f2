//! Which key a process proves at a well-known port: the rendezvous's, a data set server's or the scheduler's.
//!
//! Endpoints need none of this, since their addresses are secrets, which those ports hand only to holders of the key.

use std::path::{Path, PathBuf};

use crate::parse::ConfigError;
use crate::{Config, key_file};

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("(hidden)")]
pub struct Secret(pub String);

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
    /// The settings that choose the key, read from `lookup`, with defaults for all the rest.
    pub fn settings(lookup: impl Fn(&str) -> Option<String>) -> Result<Config, ConfigError> {
        Config::from_vars(|name| lookup(name).filter(|_| ["BRAID_KEY", "BRAID_OPEN", "BRAID_USER_KEY"].contains(&name)))
    }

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

    pub fn open() -> Self {
        Self { keys: Vec::new(), source: Source::Open }
    }

    pub fn of_launch(key: &Secret) -> Self {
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

    /// None when open.
    pub fn keys(&self) -> &[String] {
        &self.keys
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
