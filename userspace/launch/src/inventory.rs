//! Ansible's inventories in INI form. Each host counts once, however many groups it is in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

use super::hosts::{Host, MAX_RANKS, split_host};

/// Settings by the names that a hostfile gives them, each with its value and line.
type Variables = BTreeMap<&'static str, (String, usize)>;

#[derive(Default)]
struct Member {
    variables: Variables,
    /// The groups that list it.
    parents: BTreeSet<String>,
}

#[derive(Default)]
struct Inventory {
    /// In the order of their first lines, which are kept for errors.
    order: Vec<(String, usize)>,
    hosts: BTreeMap<String, Member>,
    groups: BTreeMap<String, Member>,
}

/// Whether `line` has what only an inventory can: a section, a variable of Ansible's or a range.
pub fn is_marked_by(line: &str) -> bool {
    let first = line.split_whitespace().next().unwrap_or_default();
    let brackets = first.split_once('[').map(|(_, rest)| rest.split(']').next().unwrap_or_default());
    let is_range_or_section =
        |inside: &str| inside.parse::<IpAddr>().is_err() && (inside.contains(':') || first.starts_with('['));
    brackets.is_some_and(is_range_or_section) || line.split_whitespace().skip(1).any(|it| it.starts_with("ansible_"))
}

pub fn parse(text: &str) -> Result<Vec<Host>> {
    let (mut inventory, mut section) = (Inventory::default(), ("ungrouped", "hosts"));
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        let bare = line.split('#').next().unwrap_or_default().trim();
        match bare.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).map(str::trim) {
            _ if bare.is_empty() || bare.starts_with(';') => {}
            Some(title) if title.parse::<IpAddr>().is_err() => {
                section = title.split_once(':').unwrap_or((title, "hosts"));
                let is_known = ["hosts", "vars", "children"].contains(&section.1.to_lowercase().as_str());
                ensure!(is_known, "line {number}: {bare:?} is not [GROUP], [GROUP:vars] or [GROUP:children]");
            }
            _ => inventory.add(section, line, number).with_context(|| format!("line {number}"))?,
        }
    }
    inventory.order.iter().map(|(name, line)| inventory.host(name, *line)).collect()
}

impl Inventory {
    fn add(&mut self, (group, kind): (&str, &str), line: &str, number: usize) -> Result<()> {
        if kind.eq_ignore_ascii_case("vars") {
            return set(&mut self.groups.entry(group.into()).or_default().variables, line, number);
        }
        let words = shell_words::split(line).context("a quote is never closed")?;
        let Some((first, assignments)) = words.split_first() else { return Ok(()) };
        if kind.eq_ignore_ascii_case("children") {
            self.groups.entry(first.clone()).or_default().parents.insert(group.into());
            return Ok(());
        }
        let is_for_ssh_or_playbook = |word: &&String| word.starts_with("user=") || word.starts_with("port=");
        if let Some(word) = assignments.iter().find(is_for_ssh_or_playbook) {
            bail!("{word:?} may or may not be meant for SSH; put ansible_ before it, or move it to [GROUP:vars]");
        }
        let (user, pattern) = first.rsplit_once('@').map_or((None, &**first), |(user, rest)| (Some(user), rest));
        for entry in expand(pattern)? {
            // Here, unlike in a hostfile, the number after a colon is a port.
            let (name, port) = split_host(&entry)?;
            if let Some(few) = port.filter(|port| matches!(port.parse(), Ok(..=21u8 | 23..=128))) {
                bail!("{entry:?} could give slots or a port; write slots={few} or ansible_port={few}");
            }
            if !self.hosts.contains_key(name) {
                ensure!(self.order.len() < MAX_RANKS, "a job has at most {MAX_RANKS} hosts; name fewer");
                self.order.push((name.into(), number));
            }
            let host = self.hosts.entry(name.into()).or_default();
            host.parents.insert(group.into());
            host.variables.extend(port.map(|port| ("port", (port.into(), number))));
            host.variables.extend(user.map(|user| ("user", (user.into(), number))));
            assignments.iter().try_for_each(|assignment| set(&mut host.variables, assignment, number))?;
        }
        Ok(())
    }

    /// The groups that hold `member`, directly or through others.
    fn above<'a>(&'a self, member: &'a Member) -> BTreeSet<&'a str> {
        let (mut found, mut next) = (BTreeSet::new(), Vec::from_iter(&member.parents));
        while let Some(name) = next.pop() {
            if found.insert(name.as_str()) {
                next.extend(self.groups.get(name).into_iter().flat_map(|group| &group.parents));
            }
        }
        found
    }

    /// A host's own value comes first, a group's comes before its parents', and that of `all` comes last.
    fn value<'a>(&'a self, host: &'a Member, key: &str) -> Result<Option<&'a (String, usize)>> {
        if let Some(own) = host.variables.get(key) {
            return Ok(Some(own));
        }
        let setter = |name| self.groups.get(name).and_then(|group| Some((name, group, group.variables.get(key)?)));
        let setters: Vec<_> = self.above(host).into_iter().filter(|&name| name != "all").filter_map(setter).collect();
        let overruled: BTreeSet<_> = setters.iter().flat_map(|(_, group, _)| self.above(group)).collect();
        let mut values = setters.iter().filter(|(name, ..)| !overruled.contains(name)).map(|&(.., value)| value);
        let Some(first) = values.next() else {
            ensure!(setters.is_empty(), "its groups are each other's children; remove one from a [GROUP:children]");
            return Ok(setter("all").map(|(.., value)| value));
        };
        match values.find(|other| other.0 != first.0) {
            Some(other) => {
                bail!("lines {} and {} give it two values of {key}; set one on its own line", first.1, other.1)
            }
            None => Ok(Some(first)),
        }
    }

    fn host(&self, name: &str, line: usize) -> Result<Host> {
        let place = || format!("line {line}: {name}");
        let value = |key| self.value(&self.hosts[name], key).with_context(place).map(|it| it.map(|it| it.0.as_str()));
        let address = match value("connection")? {
            Some("local") => {
                return Host::new("localhost", value("slots")?.map(|it| ("slots", it))).with_context(place);
            }
            None | Some("ssh" | "smart" | "paramiko" | "paramiko_ssh") => value("host")?.unwrap_or(name),
            Some(other) => bail!("{} is reached by {other:?}, and braid only uses SSH; leave it out", place()),
        };
        let mut settings = Vec::new();
        for key in ["user", "port", "slots", "max_slots"] {
            settings.extend(value(key)?.map(|value| (key, value)));
        }
        Host::new(address, settings).with_context(place)
    }
}

/// Keeps a `NAME=VALUE` that says where a host is. The rest are for playbooks.
fn set(variables: &mut Variables, assignment: &str, line: usize) -> Result<()> {
    let (name, value) = assignment.split_once('=').with_context(|| format!("{assignment:?} is not NAME=VALUE"))?;
    let key = match name.trim().to_lowercase().as_str() {
        "ansible_host" | "ansible_ssh_host" => "host",
        "ansible_user" | "ansible_ssh_user" => "user",
        "ansible_port" | "ansible_ssh_port" => "port",
        "ansible_connection" => "connection",
        "slots" => "slots",
        "max_slots" => "max_slots",
        _ => return Ok(()),
    };
    let words = shell_words::split(value).context("a quote is never closed")?;
    variables.insert(key, (words.join(" "), line));
    Ok(())
}

/// The names that a pattern such as `node[01:16]`, `rack-[a:d]` or `n[0:8:2]` stands for.
fn expand(pattern: &str) -> Result<Vec<String>> {
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((before, (inside, after))) = rest.split_once('[').and_then(|(a, b)| Some((a, b.split_once(']')?))) {
        if inside.parse::<IpAddr>().is_ok() {
            break;
        }
        let parts = range(inside).with_context(|| format!("[{inside}] is not a range such as [01:16] or [a:d]"))?;
        ensure!(names.len() * parts.len() <= MAX_RANKS, "a job has at most {MAX_RANKS} hosts; name fewer");
        names = names.iter().flat_map(|name| parts.iter().map(move |part| format!("{name}{before}{part}"))).collect();
        rest = after;
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// At most one part more than a job has hosts.
fn range(text: &str) -> Option<Vec<String>> {
    let (first, rest) = text.split_once(':')?;
    let (last, step) = rest.split_once(':').unwrap_or((rest, "1"));
    let step = step.parse().ok().filter(|&step| step > 0)?;
    let parts: Vec<_> = match (first.as_bytes(), last.as_bytes()) {
        (&[first], &[last]) if first.is_ascii_alphabetic() && last.is_ascii_alphabetic() => {
            (first..=last).step_by(step).map(|letter| char::from(letter).into()).collect()
        }
        _ => {
            let (numbers, width) = (first.parse::<u32>().ok()?..=last.parse().ok()?, first.len().min(10));
            numbers.step_by(step).take(MAX_RANKS + 1).map(|number| format!("{number:0width$}")).collect()
        }
    };
    (!parts.is_empty()).then_some(parts)
}

#[cfg(test)]
mod tests {
    use crate::hostfile::from_text;

    const SAMPLE: &str = "\
; the cluster
head ansible_connection=local
[workers] # the fast ones
gpu[08:10:2].lan slots=2
spare ansible_host=10.0.0.7 ansible_user=me note='a # b'
old:2222
[storage]
spare
rack-[a:b]
[2001:db8::1]:22
[cluster:children]
workers
[cluster:vars]
ansible_user=nobody
ansible_port = 2200 # of all workers
motto=it's ignored
[workers:vars]
ansible_user=\"ubuntu\"
[all:vars]
ansible_user=root
";

    #[test]
    fn an_inventory_gives_the_hosts_of_the_same_hostfile() {
        let clean = "localhost\nubuntu@gpu08.lan:2 port=2200\nubuntu@gpu10.lan:2 port=2200\nme@10.0.0.7 port=2200\n\
                     ubuntu@old port=2222\nroot@rack-a\nroot@rack-b\nroot@2001:db8::1 port=22";
        let unmarked = [("a ansible_host=b", "b"), ("n[9:10]", "n9\nn10"), ("[workers]\na\nme@b", "a\nme@b")];
        for (inventory, clean) in [(SAMPLE, clean)].into_iter().chain(unmarked) {
            assert_eq!(from_text(inventory).unwrap(), from_text(clean).unwrap());
        }
    }

    #[test]
    fn what_cannot_be_followed_is_refused_with_its_line() {
        for (text, cause) in [
            ("[a]\nn[4:1]", "line 2: [4:1] is not a range"),
            ("[a]\nn[0:99][0:4000000000]", "line 2: a job has at most 4096 hosts"),
            ("[a]\nn ansible_host=-oProxyCommand=x", "line 2: n: \"-oProxyCommand=x\" is not a host"),
            ("[a]\nn ansible_user='{{ who }}'", "line 2: n: \"{{ who }}\" is not a user"),
            ("[a]\nn ansible_connection=winrm", "line 2: n is reached by \"winrm\""),
            ("[a]\nn:8", "line 2: \"n:8\" could give slots or a port"),
            ("[a]\nn port=80", "line 2: \"port=80\" may or may not be meant for SSH"),
            ("[a:var]\nx=1", "line 1: \"[a:var]\" is not [GROUP]"),
            ("[a]\nn\n[b]\nn\n[a:vars]\nslots=1\n[b:vars]\nslots=2", "line 2: n: lines 6 and 8 give it two values"),
            ("[a]\nn\n[a:children]\na\n[a:vars]\nslots=1", "line 2: n: its groups are each other's children"),
            ("---\nall:\n  hosts:\n    n:\n      ansible_host: a", "line 2: this is YAML"),
        ] {
            let error = format!("{:#}", from_text(text).unwrap_err());
            assert!(error.starts_with(cause), "{error}");
        }
    }
}
