//! What the plugin takes from the environment.

use std::net::{IpAddr, ToSocketAddrs};

use braid::{Config, LinkChoice};
use braid_config::{ConfigExt, Vars, environment, parse_switch};

use crate::error::Result;

pub struct Settings {
    pub config: Config,
    /// Whether to take device pointers (`BRAID_NCCL_CUDA`). Even so, they are taken only where GPUDirect works.
    pub cuda: Option<bool>,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env().map_err(braid::Error::from)?, &Vars(&environment))
    }

    fn new(mut config: Config, vars: &Vars) -> Result<Self> {
        config.ifname_patterns = vars.get("NCCL_SOCKET_IFNAME");
        // NCCL names no peer before the endpoint must exist. Where its ranks meet shows which network the job is on.
        let root =
            vars.get("NCCL_COMM_ID").and_then(|text| Some(text.rsplit_once(':')?.0.trim_matches(['[', ']']).into()));
        config.route_to = root.or(vars.get("MASTER_ADDR")).and_then(|host| resolve(host.trim()));
        config.carries_host = true;
        Ok(Self { config, cuda: vars.parse("BRAID_NCCL_CUDA", parse_switch).map_err(braid::Error::from)? })
    }

    /// The settings of each device: one for each RDMA port, or else for each interface that NCCL's own sockets would use.
    /// NCCL spreads its channels over devices, and gives each GPU the nearest.
    pub fn devices(&self) -> Result<Vec<Config>> {
        let with = |change: &dyn Fn(&mut Config)| {
            let mut config = self.config.clone();
            change(&mut config);
            config
        };
        let mut ports = self.config.rdma_ports();
        let fastest = ports.iter().map(|port| port.speed).max();
        ports.retain(|port| Some(port.speed) == fastest);
        if !ports.is_empty() {
            return Ok(ports.iter().map(|port| with(&|it| it.rdma_device = Some(port.name()))).collect());
        }
        let is_chosen =
            self.config.ifname.is_some() || self.config.advertise.is_some() || self.config.link == LinkChoice::Rdma;
        let patterns = self.config.ifname_patterns.as_deref().filter(|_| !is_chosen).unwrap_or("");
        let names = braid_link::interfaces_matching(patterns).map_err(braid::Error::from)?;
        let each = names.iter().map(|name| with(&|it| it.ifname = Some(name.clone())));
        Ok(if names.len() > 1 { each.collect() } else { vec![self.config.clone()] })
    }
}

/// On the master's own host its name often means loopback, which says nothing.
fn resolve(host: &str) -> Option<IpAddr> {
    let addresses = (host, 0).to_socket_addrs().ok()?.map(|address| address.ip());
    addresses.filter(|ip| !ip.is_loopback() && !ip.is_unspecified()).min_by_key(IpAddr::is_ipv6)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::new(Config::default(), &Vars(&|asked| (asked == name).then(|| value.into())))
    }

    #[test]
    fn a_switch_may_have_blanks_around_it_or_be_empty() {
        let cuda = |text| with("BRAID_NCCL_CUDA", text).map(|settings| settings.cuda);
        assert_eq!(["True", "0 ", ""].map(|text| cuda(text).unwrap()), [Some(true), Some(false), None]);
        assert!(cuda("maybe").unwrap_err().to_string().contains("BRAID_NCCL_CUDA"));
    }

    #[test]
    fn only_a_meeting_place_on_a_network_chooses_the_interface() {
        let route_to = |name, text| with(name, text).unwrap().config.route_to;
        assert_eq!(route_to("MASTER_ADDR", "10.0.0.1"), "10.0.0.1".parse().ok());
        assert_eq!(route_to("NCCL_COMM_ID", "[fd00::1]:2000"), "fd00::1".parse().ok());
        assert_eq!(["127.0.1.1", "0.0.0.0", "localhost", "::1"].map(|text| route_to("MASTER_ADDR", text)), [None; 4]);
    }
}
