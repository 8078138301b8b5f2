//! A network of namespaces: hosts, two leaves, and spines between them chosen by a hash of the 5-tuple.
//!
//! Everything is made inside the lab's own namespaces, so the machine's interfaces, routes and firewall are untouched.
//! Even hosts are on leaf 0 and odd hosts on leaf 1; a host's interface is `eth0`. `docs/contributing/lab.md` is the manual.

mod fault;
mod middlebox;
mod settings;
mod topology;
mod wire;

use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use fault::Fault;
pub use middlebox::{Firewall, Nat};
pub use settings::{Cloud, Fabric, HostSettings, MTU_RANGE, Nic, Ports, Settings, TcpCongestion};
use topology::Node;

use crate::process::{admin_command, find_program, output_of};

/// Where iproute2 keeps named namespaces.
const NAMESPACES: &str = "/run/netns";
/// A temporary lab's name is this, its owner's process id, `n` and a serial number.
const TEMPORARY_PREFIX: &str = "braidtmp";
const MAX_NAME: usize = 32;

pub struct Lab {
    name: String,
    settings: Settings,
}

impl Lab {
    /// Builds a lab that stays until `remove`. If a step fails, nothing is left.
    pub fn create(name: &str, settings: Settings) -> Result<Lab> {
        ensure!(namespaces_of(name)?.is_empty(), "a lab called {name} is already up; take it down, or use --name");
        let lab = Lab { name: name.to_owned(), settings };
        // Claiming the first namespace on its own means that of two racing calls, the loser removes nothing.
        ip_batch(&format!("netns add {}\n", lab.namespace(Node::Host(0))))?;
        match lab.build() {
            Ok(()) => Ok(lab),
            Err(error) => Lab::remove(name).and(Err(error)),
        }
    }

    /// Builds a lab with a name of its own, which goes when the guard is dropped.
    pub fn temporary(settings: Settings) -> Result<TemporaryLab> {
        Lab::remove_abandoned();
        let lab = TemporaryLab(Lab::create(&temporary_name(), settings)?);
        if settings.cloud.is_some() {
            let route = Lab { name: lab.name.clone(), settings };
            std::thread::spawn(move || route.carry().unwrap_or_else(|error| eprintln!("error: {error:#}")));
            lab.await_route()?;
        }
        Ok(lab)
    }

    /// Carries a cloud's packets on this thread, which it moves into the lab, until the lab is removed.
    pub fn carry(&self) -> Result<()> {
        wire::run(
            &Path::new(NAMESPACES).join(self.namespace(Node::Wire)),
            self.settings.cloud.context("this lab is no cloud")?,
        )
    }

    /// Returns once [`Lab::carry`] has its sockets.
    pub fn await_route(&self) -> Result<()> {
        let script = "for _ in $(seq 500); do [ $(wc -l </proc/net/packet) -lt 3 ] || exit 0; sleep 0.02; done; exit 1";
        self.shell(Node::Wire, script).map(drop).context("the cloud's route did not start")
    }

    /// Finds a lab that is up.
    pub fn open(name: &str) -> Result<Lab> {
        ensure!(!namespaces_of(name)?.is_empty(), "no lab called {name} is up; run: cargo xtask lab up");
        let mut lab = Lab { name: name.to_owned(), settings: Settings::pair() };
        let saved = lab.link(Node::Host(0), "lo")?;
        lab.settings = serde_json::from_str(saved["ifalias"].as_str().unwrap_or_default())
            .with_context(|| format!("the lab called {name} is incomplete; take it down and build it again"))?;
        Ok(lab)
    }

    /// Removes a lab, if it is up.
    pub fn remove(name: &str) -> Result<()> {
        ip_batch(
            &namespaces_of(name)?.iter().map(|namespace| format!("netns delete {namespace}\n")).collect::<String>(),
        )
    }

    /// Removes the temporary labs of processes that were killed before they could.
    pub fn remove_abandoned() {
        for namespace in all_namespaces().unwrap_or_default() {
            let owner = namespace.strip_prefix(TEMPORARY_PREFIX).and_then(|rest| rest.split_once('n'));
            let owner = owner.and_then(|(process, _)| process.parse::<u32>().ok());
            if owner.is_some_and(|process| !Path::new(&format!("/proc/{process}")).exists()) {
                // Another process may be sweeping too.
                let _ = ip_batch(&format!("netns delete {namespace}\n"));
            }
        }
    }

    /// Says why this process cannot build a lab, if it cannot. Root in a container often cannot.
    pub fn check_available() -> Result<()> {
        ensure!(nix::unistd::geteuid().is_root(), "the lab needs root");
        for tool in ["ip", "tc", "ethtool", "nft"] {
            ensure!(find_program(tool).is_some(), "{tool} is missing; run: apt-get install iproute2 ethtool nftables");
        }
        let probe = temporary_name();
        ip_batch(&format!("netns add {probe}\nnetns delete {probe}\n")).context("cannot make a network namespace")
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn address(&self, host: usize) -> Result<Ipv4Addr> {
        self.host(host).map(|_| topology::host_address(&self.settings, host))
    }

    /// The address of a host's `eth1`.
    pub fn second_address(&self, host: usize) -> Result<Ipv4Addr> {
        self.host(host).and(self.rail()).map(|_| topology::second_address(host))
    }

    /// The IPv6 address of a host's `eth0`.
    pub fn ipv6_address(&self, host: usize) -> Result<Ipv6Addr> {
        ensure!(self.settings.hosts.ipv6, "this lab has no IPv6; build it with --ipv6");
        self.address(host).map(topology::twin)
    }

    /// The address that a host has once it is behind a [`Nat`].
    pub fn public_address(&self, host: usize) -> Result<Ipv4Addr> {
        self.host(host).map(|_| topology::public_address(host))
    }

    /// The router through which a host reaches the others; a pair has none.
    pub fn gateway(&self, host: usize) -> Option<Ipv4Addr> {
        self.settings.fabric.map(|_| topology::gateway_address(host))
    }

    /// A command that runs `program` on a host. The process that it starts becomes `program`.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Result<Command> {
        Ok(self.command_on(self.host(host)?, program))
    }

    /// The file that `setns` takes to enter a host.
    pub fn namespace_file(&self, host: usize) -> Result<PathBuf> {
        Ok(Path::new(NAMESPACES).join(self.namespace(self.host(host)?)))
    }

    /// The file that `setns` takes to enter a host's leaf, where all of its packets can be captured.
    pub fn leaf_namespace_file(&self, host: usize) -> Result<PathBuf> {
        self.host(host).map(|_| Path::new(NAMESPACES).join(self.namespace(Node::Leaf(host % 2))))
    }

    pub fn has_xdp_program(&self, host: usize) -> Result<bool> {
        Ok(self.link(self.host(host)?, "eth0")?.get("xdp").is_some())
    }

    /// The bytes that each spine has forwarded, in both directions.
    pub fn spine_bytes(&self) -> Result<Vec<u64>> {
        self.spines().map(|spine| self.sum_of(Node::Spine(spine), "down[01]/statistics/tx_bytes")).collect()
    }

    /// Those that it has forwarded towards one host's leaf.
    pub fn spine_bytes_towards(&self, host: usize) -> Result<Vec<u64>> {
        let counter = format!("down{}/statistics/tx_bytes", host % 2);
        self.spines().map(|spine| self.sum_of(Node::Spine(spine), &counter)).collect()
    }

    /// The bytes that the second NICs' switch has forwarded.
    pub fn rail_bytes(&self) -> Result<u64> {
        self.sum_of(self.rail()?, "host*/statistics/tx_bytes")
    }

    /// The bytes that a host has sent by its first NIC.
    pub fn host_bytes(&self, host: usize) -> Result<u64> {
        self.sum_of(Node::Host(host), "eth0/statistics/tx_bytes")
    }

    fn sum_of(&self, node: Node, files: &str) -> Result<u64> {
        let counters = self.shell(node, &format!("cat /sys/class/net/{files}"))?;
        counters.lines().map(|bytes| bytes.parse::<u64>().context("a port's counter")).sum()
    }

    fn rail(&self) -> Result<Node> {
        ensure!(self.settings.hosts.second_nic, "this lab's hosts have no eth1; build it with --second-nic");
        Ok(Node::Rail)
    }

    fn build(&self) -> Result<()> {
        let nodes = topology::nodes(&self.settings);
        let others: String = nodes[1..].iter().map(|&node| format!("netns add {}\n", self.namespace(node))).collect();
        ip_batch(&(others + &topology::cabling(&self.settings, |node| self.namespace(node))))?;
        for node in nodes {
            self.shell(node, &topology::configuration(&self.settings, node))?;
        }
        // Kept inside the lab, the settings can never outlive it.
        let settings = serde_json::to_string(&self.settings)?;
        self.shell(Node::Host(0), &format!("ip link set lo alias '{settings}'")).map(drop)
    }

    fn spines(&self) -> Range<usize> {
        0..self.settings.spine_count()
    }

    fn host(&self, host: usize) -> Result<Node> {
        let count = self.settings.host_count();
        ensure!(host < count, "there is no host {host}; this lab has hosts 0 to {}", count - 1);
        Ok(Node::Host(host))
    }

    fn namespace(&self, node: Node) -> String {
        format!("{}-{node}", self.name)
    }

    fn command_on(&self, node: Node, program: impl AsRef<OsStr>) -> Command {
        let mut command = admin_command("ip");
        command.args(["netns", "exec", &self.namespace(node)]).arg(program);
        command
    }

    pub fn shell_on_host(&self, host: usize, script: &str) -> Result<String> {
        self.shell(self.host(host)?, script)
    }

    fn shell(&self, node: Node, script: &str) -> Result<String> {
        output_of(self.command_on(node, "sh").arg("-e"), script)
    }

    fn link(&self, node: Node, name: &str) -> Result<Value> {
        let mut links: Vec<Value> = serde_json::from_str(&self.shell(node, &format!("ip -json link show {name}"))?)?;
        links.pop().with_context(|| format!("{node} has no {name}"))
    }
}

/// Removes its lab when dropped.
pub struct TemporaryLab(Lab);

impl Deref for TemporaryLab {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

impl Drop for TemporaryLab {
    fn drop(&mut self) {
        if let Err(error) = Lab::remove(&self.name) {
            eprintln!("warning: {error:#}; run: cargo xtask lab --name {} down", self.name);
        }
    }
}

fn temporary_name() -> String {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    format!("{TEMPORARY_PREFIX}{}n{}", process::id(), SERIAL.fetch_add(1, Ordering::Relaxed))
}

fn ip_batch(commands: &str) -> Result<()> {
    output_of(admin_command("ip").args(["-force", "-batch", "-"]), commands).map(drop)
}

fn all_namespaces() -> Result<Vec<String>> {
    match fs::read_dir(NAMESPACES) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
    }
}

fn namespaces_of(name: &str) -> Result<Vec<String>> {
    // Without hyphens, one lab's name is never the start of another's namespaces.
    let is_plain = (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    ensure!(is_plain, "a lab's name is 1 to {MAX_NAME} letters and digits, which {name:?} is not");
    Ok(all_namespaces()?.into_iter().filter(|namespace| belongs_to(namespace, name)).collect())
}

fn belongs_to(namespace: &str, lab: &str) -> bool {
    namespace.split_once('-').is_some_and(|(prefix, node)| {
        let kind = node.trim_end_matches(|c: char| c.is_ascii_digit());
        prefix == lab && kind != node && ["host", "leaf", "spine", "rail", "wire"].contains(&kind)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lab_claims_only_its_own_namespaces() {
        assert!(["lab-host0", "lab-leaf1", "lab-spine12"].iter().all(|namespace| belongs_to(namespace, "lab")));
        for namespace in ["lab2-host0", "lab-vpn0", "lab-host", "lab-x-host0", "lab"] {
            assert!(!belongs_to(namespace, "lab"), "{namespace}");
        }
    }

    #[test]
    fn a_name_that_is_not_plain_is_refused() {
        for name in ["", "a-b", "a b", "../a"] {
            assert!(namespaces_of(name).is_err(), "{name}");
        }
    }
}
