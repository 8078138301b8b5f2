//! Reading variables, and saying what is wrong with one.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::variables::{VARIABLES, Variable};

/// A setting that is absent or cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum ConfigError {
    /// `variable` is the setting's name in the environment, even when the value came from a flag or a field.
    #[error("bad {} {value:?}: {reason}", spellings(variable))]
    Invalid { variable: &'static str, value: String, reason: String },
    /// Neither `variable` nor a launcher gave the setting.
    #[error("{} is not set: {hint}", spellings(variable))]
    Missing { variable: &'static str, hint: &'static str },
    /// There is no key file to be had.
    #[error("BRAID_KEY is not set, and {reason}")]
    NoKey { reason: String },
    /// The key file is there, and holds no secret.
    #[error("the key file {} {reason}", path.display())]
    KeyFile { path: PathBuf, reason: String },
}

pub fn invalid(variable: &'static str, value: impl Display, reason: impl Display) -> ConfigError {
    ConfigError::Invalid { variable, value: value.to_string(), reason: reason.to_string() }
}

/// The flag, if there is one, and the variable.
fn spellings(variable: &str) -> String {
    let mut known = VARIABLES.iter().flat_map(|(_, variables)| *variables);
    let flag = known.find(|known| known.name == variable).and_then(Variable::flag);
    flag.map_or(variable.into(), |flag| format!("--{flag} ({variable})"))
}

pub fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Variables by name, where an empty one counts as unset.
pub struct Vars<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Vars<'_> {
    pub fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.is_empty())
    }

    pub fn parse<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, ConfigError> {
        self.get(name).map(|text| parse(text.trim()).map_err(|why| invalid(name, &text, why))).transpose()
    }
}

pub(super) const EXPECTED_PATHS: &str = "expected a number from 1 to 256";
pub(super) const EXPECTED_ENGINES: &str = "expected auto, or a number from 1 to 32";
pub(super) const EXPECTED_PORTS: &str = "expected FIRST-LAST within 1-65535, such as 7000-7099";
pub(super) const EXPECTED_SECONDS: &str = "expected seconds, from 0.1 to 2592000";

pub fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 1 or 0"),
    }
}

pub(super) fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').ok_or(EXPECTED_PORTS)?;
    Ok(first.parse().or(Err(EXPECTED_PORTS))?..=last.parse().or(Err(EXPECTED_PORTS))?)
}

pub(super) fn parse_queues(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) =
        if text.eq_ignore_ascii_case("all") { ("0", "255") } else { text.split_once('-').unwrap_or((text, text)) };
    let [first, last] = [first, last].map(|number| number.trim().parse::<u8>().ok());
    let queues = first
        .zip(last)
        .map(|(first, last)| first.into()..=last.into())
        .filter(|it: &RangeInclusive<u32>| !it.is_empty());
    queues.ok_or("expected all, a queue's number, or FIRST-LAST within 0-255")
}

pub(super) fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    braid_text::parse::seconds(text, 0.0..=1e9).or(Err(EXPECTED_SECONDS))
}

/// An address with no port gets port 0.
pub(super) fn parse_advertised(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = |_| text.trim_start_matches('[').trim_end_matches(']').parse().map(|ip: IpAddr| (ip, 0).into());
    text.parse()
        .or_else(bare)
        .or(Err("expected IP, or IP:PORT with the port at which the first of BRAID_PORTS is published"))
}

pub(super) fn parse_listener(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().or(Err("expected IP:PORT, such as 127.0.0.1:9464"))
}

pub(super) fn parse_engines(text: &str) -> Result<usize, &'static str> {
    if text.eq_ignore_ascii_case("auto") { Ok(0) } else { text.parse().ok().filter(|&n| n > 0).ok_or(EXPECTED_ENGINES) }
}

/// In Mb/s. The top is far beyond any host's NICs together, and well within NCCL's `int`.
pub(crate) fn parse_speed(text: &str) -> Result<u32, &'static str> {
    let speed = text.parse().ok().filter(|speed| (1..=100_000_000).contains(speed));
    speed.ok_or("expected Mb/s, such as 100000 for 100 Gb/s")
}
