//! The contest on one network: a short first pass among each peer's variants, then rounds in which all take turns.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::flags::{Condition, Contender, Flags, Op, name};
use anyhow::{Context, Result, ensure};
use braid_results::{Absence, Run, Series, merge};
use clap::ValueEnum;

use crate::contender::{self, RAW_WINDOW, Setting};
use crate::finalists::{self, Entry, LARGEST_TRIAL, PATIENCE, Trial, trial_effort};
use crate::job::{self, Job, Overdue};
use crate::kit::Kit;
use crate::plan::{self, Case, Kind, Network, Workload};
use crate::site::{Hosts, Site};
use crate::{machine, report};

/// For the jitter of starting a job. A trial that is far behind the quickest has lost anyway.
const TRIAL_SLACK: Duration = Duration::from_secs(1);
/// A peer's collective takes over a second under a slow spine, so it gets this share of the iterations.
const CRAWLING_EFFORT: f64 = 0.6;

pub struct Contest<'a> {
    flags: &'a Flags,
    pub kit: &'a Kit,
    run: &'a mut Run,
    /// An operation's later rounds are dropped so as to keep within this.
    pub(crate) time_allowed: Option<Duration>,
    /// Those that the results do not even mention.
    pub(crate) left_out: &'a [Contender],
    /// Those that cannot run on these machines, and why.
    lacking: Vec<(Contender, String)>,
    clock: Instant,
}

impl<'a> Contest<'a> {
    pub(crate) fn new(flags: &'a Flags, kit: &'a Kit, run: &'a mut Run) -> Self {
        Contest { flags, kit, run, time_allowed: None, left_out: &[], lacking: Vec::new(), clock: Instant::now() }
    }

    pub fn hold_on_hosts(&mut self) -> Result<()> {
        let hosts = Hosts::connect(self.flags, self.kit)?;
        self.lacking = machine::probe_links(&hosts, self.flags, self.kit);
        self.hold(&hosts, &plan::for_hosts(self.flags, hosts.count(), hosts.had_program))
    }

    pub fn hold(&mut self, site: &dyn Site, network: &Network) -> Result<()> {
        if self.run.machines.is_empty() {
            let described =
                site.run(&Job::script(machine::DESCRIBE, &[site.ifname()], site.probed_ranks()), self.limit());
            self.run.machines = machine::parse(&described?).context("cannot describe the machines")?;
            self.lacking.extend(machine::probe(site, self.flags, self.kit, &self.run.machines, &mut self.run.versions));
        }
        self.run.networks.push(network.facts.clone());
        for (workload, left) in network.workloads.iter().zip((1..=network.workloads.len() as u32).rev()) {
            let share = |allowed: Duration| Instant::now() + allowed.saturating_sub(self.clock.elapsed()) / left;
            let due = self.time_allowed.map(share);
            let mut entries = Vec::new();
            for &contender in Contender::value_variants() {
                if self.admits(contender, network, workload.op) {
                    entries.extend(self.first_pass(site, network, contender, workload)?);
                }
            }
            for round in 1..=self.flags.rounds {
                let began = Instant::now();
                self.announce(&format!(
                    "{} {}, round {round} of {}",
                    network.facts.name,
                    name(workload.op),
                    self.flags.rounds
                ));
                while let Some(index) = entries.iter().position(|entry| entry.is_due_in(round)) {
                    let limit = entries[index].limit(&entries, self.limit());
                    let entry = &mut entries[index];
                    entry.last_round = round;
                    match self.play(site, network, entry, 1.0, limit) {
                        Ok(all) => all.into_iter().for_each(|series| merge(&mut self.run.series, series)),
                        Err(error) => {
                            self.fail(network, entry, &error)?;
                            let contender = entry.contender;
                            finalists::promote(&mut entries, contender, &workload.sizes);
                        }
                    }
                }
                // Nobody always follows the same rival.
                entries.reverse();
                if round < self.flags.rounds && due.is_some_and(|due| Instant::now() + began.elapsed() > due) {
                    let reason = "left out to save time; fewer --ops or --sizes leave more".into();
                    self.note(format!("rounds after number {round}"), name(workload.op), reason, false);
                    break;
                }
            }
        }
        Ok(())
    }

    /// The protocol with no I/O, on this machine.
    pub fn time_protocol(&mut self) -> Result<()> {
        let limit = self.limit();
        let alone = |words: &[&str]| {
            let mut command = Command::new(words[0]);
            command.args(&words[1..]);
            job::run_all(vec![command], limit, || {})
        };
        if self.run.machines.is_empty() {
            self.run.machines = machine::parse(&alone(&["sh", "-c", machine::DESCRIBE])?)?;
        }
        for round in 1..=self.flags.rounds {
            self.announce(&format!("the protocol alone, round {round} of {}", self.flags.rounds));
            let parse = |output: String| Ok(output.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>()?);
            match alone(&[&self.kit.path("braid-peers"), "protocol", "--json"]).and_then(parse) {
                Ok(samples) => self.run.protocol.extend(samples),
                Err(error) => {
                    job::check_interruption()?;
                    self.note("braid's protocol alone".into(), String::new(), format!("{error:#}"), true);
                    break;
                }
            }
        }
        Ok(())
    }

    fn limit(&self) -> Duration {
        Duration::from_secs(self.flags.limit)
    }

    fn announce(&self, what: &str) {
        eprintln!("[{:4} s] {}", self.clock.elapsed().as_secs(), braid_text::printable(what));
    }

    fn note(&mut self, contender: String, place: String, reason: String, failed: bool) {
        let absence = Absence { contender, place, reason, failed };
        if failed || !self.run.absences.contains(&absence) {
            self.announce(&report::describe_absence(&absence));
            self.run.absences.push(absence);
        }
    }

    fn fail(&mut self, network: &Network, entry: &mut Entry, error: &anyhow::Error) -> Result<()> {
        job::check_interruption()?;
        entry.failures += 1;
        self.note(name(entry.contender), place_of(network, entry), format!("{error:#}"), true);
        Ok(())
    }

    /// Whether a contender runs here. If it was due to and does not, the results say why.
    fn admits(&mut self, contender: Contender, network: &Network, op: Op) -> bool {
        let lack = self.lacking.iter().find(|(lacking, _)| *lacking == contender);
        let (place, reason) = match lack {
            _ if self.left_out.contains(&contender) || !contender::takes_part(contender, op, network.kind) => {
                return false;
            }
            _ if !self.flags.wants(contender) => ("", "left out by --only or --skip"),
            Some((_, reason)) => ("", reason.as_str()),
            None if contender::is_too_slow(contender, op, network.kind, self.flags) => {
                (network.facts.name.as_str(), "left out to save time; name it in --only, or add --thorough")
            }
            None => return true,
        };
        self.note(name(contender), place.into(), reason.into(), false);
        false
    }

    /// Every variant of the contender, each with the sizes at which it did best.
    fn first_pass(
        &mut self,
        site: &dyn Site,
        network: &Network,
        contender: Contender,
        workload: &Workload,
    ) -> Result<Vec<Entry>> {
        let variants = contender::variants(contender, workload.op, network.kind, network.facts.pinned, self.flags);
        let mut entries: Vec<Entry> =
            variants.into_iter().map(|variant| Entry::new(contender, variant, workload.clone())).collect();
        if entries.len() == 1 {
            return Ok(entries);
        }
        self.announce(&format!(
            "{} {}, {} variants of {}",
            network.facts.name,
            name(workload.op),
            entries.len(),
            name(contender)
        ));
        let (mut limit, effort) = (self.limit(), trial_effort(network.kind));
        for entry in &mut entries {
            entry.workload.sizes.iter_mut().for_each(|size| *size = LARGEST_TRIAL.min(*size));
            entry.workload.sizes.dedup();
            let start = Instant::now();
            match self.play(site, network, entry, effort, limit) {
                Ok(series) => {
                    let took = start.elapsed();
                    limit = limit.min(took * PATIENCE + TRIAL_SLACK);
                    self.run.trials.extend_from_slice(&series);
                    entry.trial = Some(Trial { took, effort, series });
                }
                Err(error) if error.is::<Overdue>() && limit < self.limit() => {
                    let reason = format!("stopped in the first pass after {limit:.1?}, far behind another variant");
                    self.note(name(contender), place_of(network, entry), reason, false);
                }
                Err(error) => self.fail(network, entry, &error)?,
            }
            entry.workload.sizes.clear();
        }
        while let Some((index, size)) = finalists::unproven_leader(&entries, contender, &workload.sizes) {
            self.try_again(site, network, &mut entries[index], size)?;
        }
        if contender == Contender::Tcp {
            // Many sockets can win the largest trial and then fall behind one, which has less in flight.
            entries[0].workload.sizes.extend(workload.sizes.iter().filter(|&&size| size > LARGEST_TRIAL));
        }
        finalists::promote(&mut entries, contender, &workload.sizes);
        Ok(entries)
    }

    fn try_again(&mut self, site: &dyn Site, network: &Network, entry: &mut Entry, size: u64) -> Result<()> {
        // Held to its own first trial, since the quickest of all may have been luck.
        let took = entry.trial.as_ref().map_or(self.limit(), |trial| trial.took);
        let limit = self.limit().min(took * PATIENCE + TRIAL_SLACK);
        entry.workload.sizes.push(size);
        let outcome = self.play(site, network, entry, trial_effort(network.kind), limit);
        entry.workload.sizes.clear();
        let time_us = match outcome {
            Ok(all) => {
                let time_us = all.first().map(|series| series.time_us().median);
                all.into_iter().for_each(|series| merge(&mut self.run.trials, series));
                time_us
            }
            Err(error) if error.is::<Overdue>() && limit < self.limit() => None,
            Err(error) => return self.fail(network, entry, &error),
        };
        if let Some(trial) = &mut entry.trial {
            trial.add(size, time_us);
        }
        Ok(())
    }

    /// Runs one job, and returns a series of one sample for each of its sizes.
    fn play(
        &self,
        site: &dyn Site,
        network: &Network,
        entry: &Entry,
        effort: f64,
        limit: Duration,
    ) -> Result<Vec<Series>> {
        let (contender, &Workload { op, world, ref sizes }) = (entry.contender, &entry.workload);
        let is_flood = op == Op::Stream && matches!(contender, Contender::RawXdp | Contender::RawUdp);
        let is_crawling =
            network.kind == Kind::Fabric(Condition::Slow) && op != Op::Stream && contender::is_peer(contender);
        let effort = if is_crawling { effort * CRAWLING_EFFORT } else { effort };
        let case = |&bytes: &u64| {
            let moved = if is_flood { bytes.max(RAW_WINDOW) } else { bytes };
            let percent = effort * f64::from(self.flags.effort);
            Case { bytes, ..plan::case(network.kind, op, moved, contender::overhead_us(contender, op), percent) }
        };
        let cases: Vec<Case> = sizes.iter().map(case).collect();
        let setting = Setting { flags: self.flags, kit: self.kit, ifname: site.ifname(), op, world };
        if contender::is_peer(contender) {
            site.ensure_no_xdp()?;
        }
        let before = site.crossed()?;
        let output = site.run(&contender::job(contender, &entry.variant, &cases, &setting), limit)?;
        let crossed: Vec<u64> =
            site.crossed()?.iter().zip(before).map(|(after, before)| after.saturating_sub(before)).collect();
        if contender != Contender::Memcpy {
            ensure_crossed(&crossed, plan::least_crossing(op, world, &cases))?;
        }

        let lines: Vec<&str> = output.lines().filter(|line| line.starts_with('{')).collect();
        let mut all = braid_results::parse(&lines.join("\n")).context("its output cannot be read")?.series;
        ensure!(
            all.iter().map(|series| series.bytes).eq(sizes.iter().copied()),
            "it did not report the sizes {sizes:?}"
        );
        for series in &mut all {
            (series.network, series.contender) = (network.facts.name.clone(), name(contender));
            series.variant.clone_from(&entry.variant.name);
            for sample in &mut series.samples {
                if matches!(network.kind, Kind::Fabric(_)) {
                    sample.spine_bytes.clone_from(&crossed);
                }
                // Each peer is given no transport but TCP.
                if contender::is_peer(contender) {
                    sample.carried_by = [("tcp".into(), 1.0)].into();
                }
            }
        }
        Ok(all)
    }
}

fn place_of(network: &Network, entry: &Entry) -> String {
    format!("{} {} {}", network.facts.name, name(entry.workload.op), entry.variant.name).trim_end().into()
}

/// A job whose bytes went round the network, as by shared memory, has no result.
fn ensure_crossed(counters: &[u64], least: u64) -> Result<()> {
    let crossed: u64 = counters.iter().sum();
    ensure!(
        counters.is_empty() || crossed >= least,
        "only {crossed} bytes crossed the network, where it needs {least}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_whose_bytes_did_not_cross_has_no_result() {
        let least = plan::least_crossing(Op::Alltoall, 4, &[Case { bytes: 1000, iters: 4, warmup: 1 }]);
        assert!(ensure_crossed(&[2500; 4], least).is_ok());
        assert!(ensure_crossed(&[2500, 2500, 2500, 2499], least).is_err());
    }
}
