//! Host lists and hostfiles, and the place of each rank on them.

use std::fmt;

use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};

/// The largest world that the rendezvous takes.
pub const MAX_RANKS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// Only characters that mean nothing to a shell, and never an option to ssh.
    pub name: String,
    pub user: Option<String>,
    pub ssh_port: Option<u16>,
    slots: usize,
}

/// Where one rank runs.
pub struct Placement {
    pub rank: usize,
    pub world: usize,
    pub host: Host,
    /// The host's number in the job.
    pub node: usize,
    pub local_rank: usize,
    pub local_world: usize,
}

impl Host {
    /// Whether its ranks start without SSH.
    pub fn is_local(&self) -> bool {
        let is_this_host = ["localhost", "127.0.0.1", "::1"].contains(&self.name.to_lowercase().as_str());
        is_this_host && self.user.is_none() && self.ssh_port.is_none()
    }

    /// `[USER@]HOST[:SLOTS] [KEY=VALUE]...`
    pub fn parse(entry: &str) -> Result<Host> {
        let entry = entry.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut words = entry.split_whitespace();
        let first = words.next().unwrap_or_default();
        let (user, place) = first.rsplit_once('@').map_or((None, first), |(user, place)| (Some(user), place));
        let (name, slots) = split_host(place)?;
        let stated = [("user", user), ("slots", slots)].into_iter().filter_map(|(key, value)| Some((key, value?)));
        Host::new(name, stated.chain(words.map(|word| word.split_once('=').unwrap_or((word, "")))))
    }

    /// From its name, and the keys and values that may follow that in a hostfile.
    pub fn new<'a>(name: &str, settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Host> {
        ensure_host(name, name)?;
        let mut host = Host { name: name.into(), user: None, ssh_port: None, slots: 0 };
        let (mut slots, mut most) = (None, None);
        for (key, value) in settings {
            match key.to_lowercase().as_str() {
                "slots" | "count" | "cpu" => {
                    ensure!(slots.replace(parse_slots(value)?).is_none(), "{name} is given its slots twice")
                }
                "max_slots" | "max-slots" => most = Some(parse_slots(value)?),
                "user" | "username" => host.user = Some(parse_user(value)?),
                "port" => {
                    let port = value.parse().ok().filter(|&port| port != 0);
                    host.ssh_port = Some(port.with_context(|| format!("{value:?} is not a port"))?);
                }
                _ => bail!("{key:?} means nothing after a host; expected slots=N, max_slots=N, user=NAME or port=N"),
            }
        }
        host.slots = slots.or(most).unwrap_or(1);
        ensure!(most.is_none_or(|most| host.slots <= most), "{name} has more slots than its max_slots");
        Ok(host)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.user.iter().try_for_each(|user| write!(f, "{user}@"))?;
        f.write_str(&self.name)
    }
}

/// A host's name or address, and what follows its colon. An IPv6 address needs brackets to have the latter.
pub fn split_host(text: &str) -> Result<(&str, Option<&str>)> {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let (name, rest) = match bracketed.filter(|(address, _)| address.parse::<IpAddr>().is_ok()) {
        Some((address, "")) => (address, None),
        Some((address, rest)) if rest.starts_with(':') => (address, Some(&rest[1..])),
        _ if text.parse::<Ipv6Addr>().is_ok() => (text, None),
        _ => text.split_once(':').map_or((text, None), |(name, rest)| (name, Some(rest))),
    };
    ensure_host(name, text).map(|()| (name, rest))
}

/// `text` is what it was taken from.
fn ensure_host(name: &str, text: &str) -> Result<()> {
    let is_host = is_plain(name) || name.parse::<IpAddr>().is_ok();
    ensure!(is_host, "{text:?} is not a host; expected one address, or one name of letters, digits, '.', '-' and '_'");
    Ok(())
}

pub fn is_plain(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    !name.is_empty() && !name.starts_with('-') && name.bytes().all(allowed)
}

fn parse_user(text: &str) -> Result<String> {
    // A directory's accounts are often `name@domain`.
    ensure!(text.split('@').all(is_plain), "{text:?} is not a user's name");
    Ok(text.into())
}

fn parse_slots(text: &str) -> Result<usize> {
    let slots = text.parse().ok().filter(|slots| (1..=MAX_RANKS).contains(slots));
    slots.with_context(|| format!("{text:?} is not a number of slots from 1 to {MAX_RANKS}"))
}

pub fn from_list(list: &str) -> Result<Vec<Host>> {
    let entries = list.split([',', '\n']).filter(|entry| !entry.trim().is_empty());
    entries.map(Host::parse).collect::<Result<_>>().context("bad --hosts")
}

/// Fills the hosts in order. One that is named again gains slots, as in PBS's node files.
pub fn place(entries: &[Host], per_host: Option<usize>, ranks: Option<usize>) -> Result<Vec<Placement>> {
    ensure!(!entries.is_empty(), "no host is named; give at least one");
    let mut hosts: Vec<Host> = Vec::new();
    for entry in entries {
        let same = |host: &&mut Host| host.name.eq_ignore_ascii_case(&entry.name) && host.ssh_port == entry.ssh_port;
        match hosts.iter_mut().find(same) {
            Some(host) if host.user != entry.user => bail!("{} is named with two users; keep one", host.name),
            Some(host) => host.slots += entry.slots,
            None => hosts.push(entry.clone()),
        }
        ensure!(hosts.len() <= MAX_RANKS, "a job has at most {MAX_RANKS} hosts; name fewer");
    }
    let slots_of = |host: &Host| per_host.unwrap_or(host.slots);
    let slots = hosts.iter().map(slots_of).sum();
    let world = ranks.unwrap_or(slots);
    ensure!(world <= slots, "{world} ranks do not fit in {slots} slots; add hosts, or give --per-host");
    ensure!(world <= MAX_RANKS, "{world} ranks are more than a job's {MAX_RANKS}; give --ranks or --per-host");
    let mut placements = Vec::new();
    for (node, host) in hosts.iter().enumerate() {
        let local_world = slots_of(host).min(world - placements.len());
        for local_rank in 0..local_world {
            placements.push(Placement {
                rank: placements.len(),
                world,
                host: host.clone(),
                node,
                local_rank,
                local_world,
            });
        }
    }
    Ok(placements)
}

#[cfg(test)]
mod tests {
    use braid_text::decode;

    use crate::hostfile::from_text;

    use super::*;

    const SAMPLE: &str = "# training\nnode1 slots=2\n\nme@node2:1 # spare\n[2001:db8::1]:2\nnode1\n";

    fn places(bytes: &[u8]) -> Vec<String> {
        let placements = place(&from_text(&decode(bytes)).unwrap(), None, None).unwrap();
        placements
            .iter()
            .map(|placement| format!("{} {}/{}", placement.host, placement.local_rank, placement.local_world))
            .collect()
    }

    #[test]
    fn a_hostfile_reads_the_same_however_it_was_saved() {
        let expected = ["node1 0/3", "node1 1/3", "node1 2/3", "me@node2 0/1", "2001:db8::1 0/2", "2001:db8::1 1/2"];
        let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
        for bytes in [
            SAMPLE.into(),
            SAMPLE.replace('\n', "\r").into(),
            SAMPLE.replace(" slots=", "\tSLOTS = ").into(),
            SAMPLE.replace(" slots=2", "\u{a0}max_slots=2").into(),
            SAMPLE.replace("me@node2:1", "node2 username=me").into(),
            [b"# caf\xe9\n", SAMPLE.trim_end().as_bytes()].concat(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            windows.into(),
        ] {
            assert_eq!(places(&bytes), expected, "{}", String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_line() {
        for (entry, cause) in [
            ("a slots=0", "\"0\" is not a number of slots"),
            ("a:many", "\"many\" is not a number of slots"),
            ("a:2 slots=2", "twice"),
            ("a slots=4 max_slots=2", "max_slots"),
            ("a b", "\"b\" means nothing"),
            ("a port=0", "not a port"),
            ("-oProxyCommand=x", "not a host"),
            ("a;b", "not a host"),
            ("node[1-4]", "not a host"),
            ("-l@a", "not a user"),
        ] {
            let error = format!("{:#}", from_text(&format!("good\r\n\r\n{entry}")).unwrap_err());
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{entry}: {error}");
        }
    }

    #[test]
    fn counts_on_the_command_line_replace_or_limit_the_slots() {
        let nodes = |per_host, ranks| {
            let placements = place(&from_list("a:3, b:2,").unwrap(), per_host, ranks).ok()?;
            Some(placements.iter().map(|placement| (placement.node, placement.local_world)).collect::<Vec<_>>())
        };
        assert_eq!(nodes(Some(1), None).unwrap(), [(0, 1), (1, 1)]);
        assert_eq!(nodes(None, Some(4)).unwrap(), [(0, 3), (0, 3), (0, 3), (1, 1)]);
        assert_eq!((nodes(None, Some(6)), nodes(Some(MAX_RANKS), None)), (None, None));
    }

    #[test]
    fn no_mutation_of_a_hostfile_gives_a_name_that_a_shell_or_ssh_would_interpret() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let mut bytes = SAMPLE.as_bytes().to_vec();
            for _ in 0..random.usize(1..4) {
                let byte = if random.bool() { random.u8(..) } else { *random.choice(b"-@:[]= \n").unwrap() };
                bytes[random.usize(..SAMPLE.len())] = byte;
            }
            for placement in from_text(&decode(&bytes)).and_then(|hosts| place(&hosts, None, None)).unwrap_or_default()
            {
                let name = placement.host.to_string();
                let is_text = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@".contains(c));
                assert!(is_text && !name.starts_with('-') && !placement.host.name.starts_with('-'), "{name:?}");
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }
}
