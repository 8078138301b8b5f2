//! `braid agent`: flags, names of users and groups, and signals. The service itself is `braid_link::Agent`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use braid_link::{AGENT_SOCKET, Agent, AgentConfig};
use nix::unistd::{Group, User};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

#[derive(clap::Args)]
pub struct Args {
    /// The users to serve besides root, by name or number
    #[arg(long, env = "BRAID_AGENT_USERS", value_name = "USER,...", alias = "user")]
    users: Vec<String>,
    /// Serve the members of these groups too, by name or number
    #[arg(long, env = "BRAID_AGENT_GROUPS", value_name = "GROUP,...", alias = "group")]
    groups: Vec<String>,
    /// Serve only these interfaces, and attach to them now, which interrupts most NICs [default: any, each when it is first asked for]
    #[arg(long, env = "BRAID_AGENT_INTERFACES", value_name = "IF,...", alias = "ifname")]
    interfaces: Vec<String>,
    /// Lend queues in zero-copy mode too, in which a process sees all of its queue's traffic
    #[arg(long, env = "BRAID_AGENT_ALLOW_ZERO_COPY", value_parser = clap::builder::BoolishValueParser::new())]
    allow_zero_copy: bool,
    /// Where to listen
    #[arg(long, env = "BRAID_AGENT", value_name = "PATH", default_value = AGENT_SOCKET)]
    socket: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let mut config = AgentConfig::default();
    config.socket = args.socket.clone();
    config.users = ids(&args.users, "user", |name| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())))?;
    config.groups = ids(&args.groups, "group", |name| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw())))?;
    config.interfaces = items(&args.interfaces).map(String::from).collect();
    config.zero_copy = args.allow_zero_copy;
    if config.users.is_empty() && config.groups.is_empty() {
        tracing::warn!("only root will be served; permit others with --users or --groups");
    }
    // A queue takes about six descriptors, and a NIC may have hundreds of queues.
    crate::process::raise_limit_on_open_files()?;

    // As a container's first process, it would otherwise ignore them.
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot handle signals")?;
    let agent = Agent::listen(config)?;
    tracing::info!("listening at {}", args.socket.display());
    std::thread::Builder::new().spawn(move || agent.serve()).context("cannot start a thread")?;
    signals.forever().next();
    tracing::info!("stopping; running jobs keep their queues");
    std::fs::remove_file(&args.socket).with_context(|| format!("cannot remove {}", args.socket.display()))
}

/// The items of lists as people write them, in flags or in a unit's file of variables.
fn items(lists: &[String]) -> impl Iterator<Item = &str> {
    let items = lists.iter().flat_map(|list| list.split(|c: char| c == ',' || c == ';' || c.is_whitespace()));
    items.filter(|item| !item.is_empty())
}

fn ids(lists: &[String], kind: &str, look_up: impl Fn(&str) -> nix::Result<Option<u32>>) -> Result<Vec<u32>> {
    let id = |name: &str| match name.parse() {
        Ok(id) => Ok(id),
        Err(_) => look_up(name)
            .with_context(|| format!("cannot look up the {kind} {name:?}"))?
            .with_context(|| format!("there is no {kind} {name:?}; run `{kind}add {name}`, or give a number")),
    };
    items(lists).map(id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_take_names_and_numbers_with_any_separator_and_name_an_unknown_one() {
        let read = |text: &str| ids(&[text.into(), "9".into()], "group", |name| Ok((name == "ml").then_some(50)));
        assert_eq!(read(" 7, ml;8 ,,\r\n").unwrap(), [7, 50, 8, 9]);
        assert_eq!(read("").unwrap(), [9]);
        assert!(read("ml,lm").unwrap_err().to_string().contains("groupadd lm"));
    }
}
