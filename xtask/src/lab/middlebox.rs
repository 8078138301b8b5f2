//! Firewalls and NAT, as nftables rules for a leaf. They are not on the host, whose own rules AF_XDP would bypass.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use super::settings::Ports;
use super::topology::public_address;

/// Like a cloud's security group: anything may leave a host, and replies may come back.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Firewall {
    /// The ports that are open to UDP and TCP
    #[arg(value_name = "FIRST-LAST")]
    pub ports: Ports,
    /// One more open TCP port
    pub tcp: u16,
    /// Open the range to UDP alone
    #[arg(long)]
    pub udp_only: bool,
}

impl Firewall {
    pub(super) fn rules(&self) -> String {
        let Firewall { ports, tcp, udp_only } = self;
        let protocols = if *udp_only { "udp" } else { "{ tcp, udp }" };
        format!(
            "table inet firewall {{
                chain forward {{
                    type filter hook forward priority filter
                    oifname != \"host*\" accept
                    ct state established,related accept
                    ct state new meta l4proto {protocols} th dport {ports} accept
                    ct state new tcp dport {tcp} accept
                    counter drop
                }}
            }}"
        )
    }
}

/// Like a container with published ports. The host's own address cannot be reached, the source ports of what it sends
/// are changed at random, and it cannot reach itself by its public address.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Nat {
    pub host: usize,
    /// The host's ports to publish, for UDP and TCP
    #[arg(value_name = "FIRST-LAST")]
    pub ports: Ports,
    /// The public number of the first of them [default: its own]
    #[arg(long, value_name = "PORT")]
    pub at: Option<u16>,
    /// One more TCP port to publish, under its own number
    #[arg(long, value_name = "PORT")]
    pub tcp: Option<u16>,
}

impl Nat {
    pub(super) fn rules(&self, private: Ipv4Addr) -> Result<String> {
        let (Nat { host, ports, .. }, public) = (self, public_address(self.host));
        let first = self.at.unwrap_or(ports.first);
        let last = first.checked_add(ports.last - ports.first).context("the published ports run past 65535")?;
        let map: Vec<_> =
            (first..=last).zip(ports.first..=ports.last).map(|(from, to)| format!("{from} : {to}")).collect();
        let tcp = self.tcp.map(|port| format!("ip daddr {public} tcp dport {port} dnat to {private}"));
        Ok(format!(
            "table ip nat{host} {{
                chain inward {{
                    type nat hook prerouting priority dstnat
                    iifname \"host{host}\" accept
                    ip daddr {public} meta l4proto udp dnat to {private} : udp dport map {{ {map} }}
                    ip daddr {public} meta l4proto tcp dnat to {private} : tcp dport map {{ {map} }}
                    {tcp}
                }}
                chain outward {{
                    type nat hook postrouting priority srcnat
                    ip saddr {private} snat to {public} fully-random
                }}
                chain forward {{
                    type filter hook forward priority filter
                    oifname != \"host{host}\" accept
                    ct state established,related accept
                    ct status dnat accept
                    counter drop
                }}
            }}",
            map = map.join(", "),
            tcp = tcp.unwrap_or_default()
        ))
    }
}
