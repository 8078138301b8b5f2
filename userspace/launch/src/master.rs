//! Where the ranks meet.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Error, Result};

use super::hosts::{Placement, split_host};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Master {
    host: Option<String>,
    /// Without one, rank 0's shell reserves one.
    pub port: Option<u16>,
}

/// The two ends of an SSH connection, as the server sees them.
#[derive(Clone, Copy)]
pub struct Ends {
    client: IpAddr,
    server: IpAddr,
}

impl Ends {
    /// From the value of `SSH_CONNECTION`.
    pub fn parse(text: &str) -> Option<Ends> {
        let mut addresses = text.split_whitespace().step_by(2).map(|word| word.parse().ok());
        Some(Ends { client: addresses.next()??, server: addresses.next()?? })
    }
}

impl FromStr for Master {
    type Err = Error;

    fn from_str(text: &str) -> Result<Master> {
        let (host, port) = match text.strip_prefix(':').filter(|port| !port.contains(':')) {
            Some(port) => (None, Some(port)),
            None => split_host(text).map(|(host, port)| (Some(host.to_owned()), port))?,
        };
        let port =
            port.map(|port| port.parse().ok().filter(|&port| port > 1).context("expected a port from 2 to 65535"));
        Ok(Master { host, port: port.transpose()? })
    }
}

impl Master {
    /// Rank 0's address for the others. The name that reached it may be an SSH alias, or a cloud's public address that
    /// the host cannot bind, so what its sshd saw is better.
    pub fn host(&self, placements: &[Placement], ends: &[Option<Ends>]) -> String {
        let leads_out = |ip: &IpAddr| !ip.is_loopback();
        let seen = if placements[0].host.is_local() {
            ends.iter().flatten().map(|ends| ends.client).find(leads_out)
        } else {
            ends[0].map(|ends| ends.server).filter(leads_out)
        };
        self.host.clone().or(seen.map(|ip| ip.to_string())).unwrap_or_else(|| placements[0].host.name.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hosts::{from_list, place};

    fn meeting(master: &str, hosts: &str, connections: [&str; 2]) -> String {
        let master: Master = master.parse().unwrap();
        let placements = place(&from_list(hosts).unwrap(), None, None).unwrap();
        format!("{} {}", master.host(&placements, &connections.map(Ends::parse)), master.port.unwrap_or(0))
    }

    #[test]
    fn the_master_is_an_address_that_the_other_hosts_can_use() {
        let (first, second) = ("192.0.2.9 50000 192.0.2.1 22", "192.0.2.9 50001 192.0.2.2 22");
        assert_eq!(meeting(":7000", "alias,b", [first, second]), "192.0.2.1 7000");
        assert_eq!(meeting(":7000", "localhost,b", ["", second]), "192.0.2.9 7000");
        assert_eq!(meeting(":7000", "a,b", ["127.0.0.1 50000 127.0.1.1 22", second]), "a 7000");
        assert_eq!(meeting("fast0", "a,b", [first, second]), "fast0 0");
        assert_eq!(meeting("[2001:db8::1]:7000", "a,b", [first, second]), "2001:db8::1 7000");
    }

    #[test]
    fn a_master_that_is_no_address_is_refused() {
        for text in ["", "a:0", "a:1", "a:70000", "a b", "$(a):7000"] {
            assert!(text.parse::<Master>().is_err(), "{text}");
        }
    }
}
