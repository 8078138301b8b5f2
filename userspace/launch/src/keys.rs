//! The keys that a launch gives its ranks.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use braid_config::{ConfigError, Keyring, random_key};

use super::variables::Variables;

/// Adds the launch's own key, with which only its ranks can meet, and the user's, with which they reach servers.
pub fn add(variables: &mut Variables, command: &[OsString]) -> Result<()> {
    let key = random_key().context("cannot make a key for the launch")?;
    variables.insert("BRAID_LAUNCH_KEY".into(), key.into());
    // Not a secret: it names the launch where there is no key to check.
    variables.insert("BRAID_LAUNCH_ID".into(), format!("{:016x}", fastrand::u64(..)).into());
    if variables.contains_key("BRAID_KEY") {
        return Ok(());
    }
    let config = Keyring::settings(|name| Some(variables.get(name)?.to_string_lossy().into()))?;
    let keyring = if carries_no_data(command) {
        Keyring::existing(&config).ok()
    } else {
        match Keyring::of(&config) {
            // Most jobs need none, and a rank that does has its own host's file, or says what is wrong.
            Err(ConfigError::NoKey { .. }) => None,
            keyring => Some(keyring?),
        }
    };
    variables.extend(
        keyring.and_then(|keyring| keyring.keys().first().cloned()).map(|key| ("BRAID_USER_KEY".into(), key.into())),
    );
    Ok(())
}

fn carries_no_data(command: &[OsString]) -> bool {
    matches!(command, [program, job, ..] if Path::new(program).ends_with("braid") && (job == "bench" || job == "doctor"))
}
