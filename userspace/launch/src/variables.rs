//! The ranks' environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use clap::Args as _;

use super::Options;
use super::hosts::Placement;

pub type Variables = BTreeMap<String, OsString>;

/// What says which rank a process is: braid's names, then torchrun's. `rank.sh` adds the master's.
pub fn of_seat(placement: &Placement) -> [(&'static str, usize); 7] {
    [
        ("BRAID_RANK", placement.rank),
        ("BRAID_WORLD", placement.world),
        ("RANK", placement.rank),
        ("WORLD_SIZE", placement.world),
        ("LOCAL_RANK", placement.local_rank),
        ("LOCAL_WORLD_SIZE", placement.local_world),
        ("GROUP_RANK", placement.node),
    ]
}

/// The launcher's own settings, and the one that can be right for only one host.
pub fn kept_back() -> Vec<OsString> {
    let parser = Options::augment_args(clap::Command::default());
    let own = parser.get_arguments().filter_map(|flag| flag.get_env());
    own.chain([OsStr::new("BRAID_ADVERTISE")]).map(OsStr::to_owned).collect()
}

/// What every rank gets of `environment`: braid's settings, and what `requests` (the `-x` flags) ask for.
pub fn forwarded(requests: &[OsString], environment: BTreeMap<OsString, OsString>) -> Result<Variables> {
    let kept_back = kept_back();
    let starting_with = |prefix: &str| -> Variables {
        let offered = environment.iter().filter(|(name, _)| !kept_back.contains(name));
        let named = offered.filter_map(|(name, value)| Some((name.to_str()?.to_owned(), value.clone())));
        named.filter(|(name, _)| name.starts_with(prefix) && is_name(name)).collect()
    };
    let mut variables = starting_with("BRAID_");
    // Python holds back what it writes to a pipe, and loses it when the rank is stopped.
    variables.insert("PYTHONUNBUFFERED".into(), "1".into());
    for request in requests {
        let mut parts = request.as_bytes().splitn(2, |&byte| byte == b'=');
        let (name, value) = (String::from_utf8_lossy(parts.next().unwrap_or_default()), parts.next());
        if let Some(prefix) = name.strip_suffix('*').filter(|prefix| is_name(prefix) && value.is_none()) {
            variables.extend(starting_with(prefix));
            continue;
        }
        ensure!(is_name(&name), "bad --env {name:?}: expected NAME, NAME=VALUE or PREFIX*");
        let shows_key = ["BRAID_KEY", "BRAID_USER_KEY"].contains(&&*name) && value.is_some();
        ensure!(!shows_key, "`ps` shows a key on the command line; export BRAID_KEY, and it is passed on unseen");
        let value = value.map(OsStr::from_bytes).or_else(|| environment.get(OsStr::new(&*name)).map(AsRef::as_ref));
        let value = value.with_context(|| format!("--env {name} is not set here; export it, or give {name}=VALUE"))?;
        variables.insert(name.into_owned(), value.to_owned());
    }
    Ok(variables)
}

/// Whether a shell can export it.
fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(requests: &[&str]) -> Result<String> {
        let names = ["BRAID_KEY", "BRAID_HOSTS", "BRAID_ADVERTISE", "BRAID_A;B", "NCCL_A", "NCCL_B", "HOME", "TOKEN"];
        let environment = names.map(|name| (name.into(), "v".into())).into();
        let variables = forwarded(&requests.iter().map(OsString::from).collect::<Vec<_>>(), environment)?;
        Ok(variables.iter().map(|(name, value)| format!("{name}={} ", value.display())).collect())
    }

    #[test]
    fn only_braids_settings_and_what_is_asked_for_are_passed_on() {
        assert_eq!(given(&[]).unwrap(), "BRAID_KEY=v PYTHONUNBUFFERED=1 ");
        assert_eq!(
            given(&["NCCL_*", "TOKEN", "X=a=b", "PYTHONUNBUFFERED="]).unwrap(),
            "BRAID_KEY=v NCCL_A=v NCCL_B=v PYTHONUNBUFFERED= TOKEN=v X=a=b "
        );
    }

    #[test]
    fn a_bad_request_is_refused_without_showing_its_value() {
        for request in ["UNSET", "1A=secret", "A B=secret", "=secret", "*", "A*=secret", "BRAID_KEY=secret"] {
            assert!(!given(&[request]).unwrap_err().to_string().contains("secret"), "{request}");
        }
    }
}
