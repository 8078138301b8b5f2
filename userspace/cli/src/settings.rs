//! Flags for the library's settings. They stay text: the library has the one parser for flags and variables alike.

use std::collections::HashMap;

use braid::{Config, ConfigError, Membership};
use braid_config::{Keyring, VARIABLES, Variable, environment, invalid};
use braid_rendezvous::MembershipExt;
use clap::{Arg, ArgAction, ArgMatches, Command};

/// The values that were given, by their variables' names.
pub struct Settings(HashMap<&'static str, String>);

fn flags() -> impl Iterator<Item = (&'static str, &'static Variable, String)> {
    let all = VARIABLES.iter().flat_map(|&(heading, variables)| variables.iter().map(move |it| (heading, it)));
    all.filter_map(|(heading, variable)| Some((heading, variable, variable.flag()?)))
}

impl clap::Args for Settings {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(|(heading, &Variable { name, value, help, default, .. }, flag)| {
            let help = if default.is_empty() { help.into() } else { format!("{help} [default: {default}]") };
            let arg = Arg::new(name).long(flag).help_heading(heading);
            match value {
                "" => arg.action(ArgAction::SetTrue).help(format!("{help} [env: {name}]")),
                _ => arg.value_name(value).env(name).help(help),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = flags().filter_map(|(_, &Variable { name, value, .. }, _)| match value {
            "" => matches.get_flag(name).then(|| (name, "1".into())),
            _ => Some((name, matches.get_one::<String>(name)?.clone())),
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

/// Decoding `BRAID_KEY` lossily, as the other variables are, would make different keys equal.
fn check_key() -> Result<(), ConfigError> {
    match std::env::var("BRAID_KEY") {
        Err(std::env::VarError::NotUnicode(_)) => {
            Err(invalid("BRAID_KEY", "(hidden)", "expected UTF-8 text, such as base64 writes"))
        }
        _ => Ok(()),
    }
}

/// The key of a command that opens no endpoint, and so has none of these flags but `--open`.
pub fn keyring(open: bool) -> Result<Keyring, ConfigError> {
    check_key()?;
    Keyring::of(&Keyring::settings(
        |name| if open && name == "BRAID_OPEN" { Some("1".into()) } else { environment(name) },
    )?)
}

impl Settings {
    pub fn config(&self) -> Result<Config, ConfigError> {
        check_key()?;
        Config::from_vars(|name| self.lookup(name))
    }

    pub fn membership(&self) -> Result<Membership, ConfigError> {
        Membership::from_vars(|name| self.lookup(name))
    }

    pub fn keyless_membership(&self) -> Result<Membership, ConfigError> {
        self.membership().map(Membership::without_key_file)
    }

    /// Whether any of rank, world and master was given.
    pub fn names_a_job(&self) -> bool {
        ["BRAID_RANK", "BRAID_WORLD", "BRAID_MASTER"].iter().any(|name| self.0.contains_key(name))
    }

    fn lookup(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned().or_else(|| environment(name))
    }
}
