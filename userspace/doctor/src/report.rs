//! What the doctor found, as text and as JSON.

use std::fmt::{self, Display, Formatter};

use braid_text::printable;
use braid_text::show;
use serde::{Deserialize, Serialize};

use super::facts::{Cloud, Facts};
use super::finding::{Finding, Status, command_line};

/// Raised when a field of the JSON goes or changes its meaning.
const VERSION: u32 = 1;
/// A wider matrix would not fit a terminal.
const MATRIX_MAX: usize = 16;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    /// The worst of any finding.
    pub status: Status,
    /// By rank; `None` for one that never reported.
    hosts: Vec<Option<HostReport>>,
    pairs: Vec<Pair>,
    /// What the pairs show.
    findings: Vec<Finding>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostReport {
    pub name: String,
    pub cloud: Option<Cloud>,
    pub interface: Option<String>,
    pub address: Option<String>,
    pub mtu: Option<usize>,
    pub driver: Option<String>,
    /// The link that opened, in a job.
    pub link: Option<String>,
    pub findings: Vec<Finding>,
}

/// One direction between two ranks.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Pair {
    pub from: usize,
    pub to: usize,
    /// `None` if either rank was lost before it could tell.
    pub reachable: Option<bool>,
    /// The largest IP packet that braid's probes got through.
    pub packet_bytes: Option<usize>,
    pub rtt_us: Option<f64>,
    pub gbit: Option<f64>,
    /// Why a measurement of a reachable pair is missing, or what the sender found wrong with the way to one that is not.
    pub error: Option<String>,
}

impl HostReport {
    pub fn new(facts: &Facts, findings: Vec<Finding>) -> HostReport {
        let nic = facts.nic.as_ref().ok();
        HostReport {
            name: facts.hostname.clone(),
            cloud: facts.cloud,
            interface: nic.map(|nic| nic.name.clone()),
            address: nic.map(|nic| nic.address.clone()),
            mtu: nic.map(|nic| nic.mtu),
            driver: nic.map(|nic| nic.driver.clone()).filter(|driver| !driver.is_empty()),
            link: None,
            findings,
        }
    }
}

impl Display for HostReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.name))?;
        self.address.iter().try_for_each(|address| write!(f, ", {}", printable(address)))
    }
}

impl Report {
    pub fn new(hosts: Vec<Option<HostReport>>, pairs: Vec<Pair>, findings: Vec<Finding>) -> Report {
        let mut report = Report { version: VERSION, status: Status::Ok, hosts, pairs, findings };
        let worst = report.all_findings().map(|finding| finding.status).filter(|&status| status > Status::Note).max();
        report.status = worst.unwrap_or(Status::Ok);
        report
    }

    pub fn of_one(host: HostReport) -> Report {
        Report::new(vec![Some(host)], Vec::new(), Vec::new())
    }

    fn all_findings(&self) -> impl Iterator<Item = &Finding> {
        self.hosts.iter().flatten().flat_map(|host| &host.findings).chain(&self.findings)
    }

    /// Only what is wrong, and once for all the ranks that share it.
    fn write_ranks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut problems: Vec<(&Finding, Vec<usize>)> = Vec::new();
        for (rank, host) in self.hosts.iter().enumerate() {
            let Some(host) = host else {
                writeln!(f, "rank {rank}: no report")?;
                continue;
            };
            let [interface, link] = [&host.interface, &host.link].map(|text| printable(text.as_deref().unwrap_or("?")));
            writeln!(f, "rank {rank}: {host}, {interface}, MTU {}, link {link}", host.mtu.unwrap_or(0))?;
            for finding in host.findings.iter().filter(|finding| finding.status > Status::Note) {
                match problems.iter_mut().find(|(known, _)| *known == finding) {
                    Some((_, ranks)) => ranks.push(rank),
                    None => problems.push((finding, vec![rank])),
                }
            }
        }
        if !problems.is_empty() {
            writeln!(f)?;
        }
        problems.iter().try_for_each(|(finding, ranks)| {
            write_finding(f, finding, &format!("{}: ", show::ranks(ranks.iter().copied())))
        })
    }

    fn write_matrix(&self, f: &mut Formatter<'_>, title: &str, cell: fn(&Pair) -> Option<String>) -> fmt::Result {
        let world = self.hosts.len();
        let entry = |from, to| {
            let pair = self.pairs.iter().find(|pair| (pair.from, pair.to) == (from, to));
            pair.map_or(Some(".".into()), cell).unwrap_or("-".into())
        };
        let row = |from: usize| [from.to_string()].into_iter().chain((0..world).map(|to| entry(from, to))).collect();
        let heading: Vec<_> = [String::new()].into_iter().chain((0..world).map(|to| to.to_string())).collect();
        let lines = braid_text::table([heading].into_iter().chain((0..world).map(row)), 0..world + 1);
        writeln!(f, "\n{title}, from each row to each column\n  {}", lines.join("\n  "))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let [Some(host)] = &self.hosts[..] {
            writeln!(f, "{host}")?;
            host.findings.iter().try_for_each(|finding| write_finding(f, finding, ""))?;
        } else {
            self.write_ranks(f)?;
            if self.hosts.len() <= MATRIX_MAX {
                self.write_matrix(f, "Reachable", |pair| {
                    pair.reachable.map(|yes| if yes { "yes" } else { "NO" }.into())
                })?;
                self.write_matrix(f, "Largest packet (bytes)", |pair| {
                    pair.packet_bytes.map(|bytes| bytes.to_string())
                })?;
                self.write_matrix(f, "Round trip (us)", |pair| pair.rtt_us.map(|micros| format!("{micros:.0}")))?;
                self.write_matrix(f, "Bandwidth (Gb/s)", |pair| pair.gbit.map(|gbit| format!("{gbit:.3}")))?;
            } else {
                writeln!(f, "\nThe matrices of over {MATRIX_MAX} ranks are only in --json.")?;
            }
            writeln!(f)?;
            self.findings.iter().try_for_each(|finding| write_finding(f, finding, ""))?;
        }
        let count = |status| self.all_findings().filter(|finding| finding.status == status).count();
        write!(f, "\nFailures: {}. Warnings: {}.", count(Status::Failure), count(Status::Warning))?;
        if self.all_findings().any(|finding| finding.fix.is_some()) {
            write!(f, " On each host, `braid doctor --fix` runs the lines marked fix.")?;
        }
        writeln!(f)
    }
}

fn write_finding(f: &mut Formatter<'_>, finding: &Finding, prefix: &str) -> fmt::Result {
    writeln!(f, "{:<5} {:<13}{prefix}{}", finding.status, finding.check, printable(&finding.summary))?;
    let remedies = [("fix:", finding.fix.as_deref().map(command_line)), ("try:", finding.advice.clone())];
    remedies
        .iter()
        .try_for_each(|(label, text)| text.iter().try_for_each(|text| writeln!(f, "{label:>23} {}", printable(text))))
}
