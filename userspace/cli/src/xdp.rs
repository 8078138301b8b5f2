//! `braid xdp`: leaves braid's XDP program on a NIC, or removes it.

use anyhow::{Context, Result};
use braid_link::LinkConfig;

#[derive(clap::Args)]
pub struct Args {
    /// attach or detach
    action: Action,
    /// The interface, or several with commas between [default: the default route's]
    #[arg(long, env = "BRAID_IFNAME", value_name = "IF", value_delimiter = ',')]
    ifname: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Attach the program until it is detached or the host restarts. Most NICs drop traffic for a moment
    Attach,
    /// Remove it, which interrupts them again
    Detach,
}

pub fn run(args: &Args) -> Result<()> {
    let names = args.ifname.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
    let mut names: Vec<_> = names.map(|name| Some(name.to_owned())).collect();
    if names.is_empty() {
        names.push(None);
    }
    for ifname in names {
        let config = LinkConfig { ifname, ..LinkConfig::default() };
        let outcome = match args.action {
            Action::Attach => format!("{} has braid's XDP program\n", braid_link::attach_program(&config)?),
            Action::Detach => format!("{} has no XDP program\n", braid_link::detach_program(&config)?),
        };
        crate::process::print(outcome).context("cannot write the outcome")?;
    }
    Ok(())
}
