//! Whether the NIC, as it is set up, will take braid's XDP program.

use braid_link::{Moderation, XdpFeatures};

use super::drivers::{self, LRO, Rules};
use super::{Judge, LEAST_MTU};
use crate::facts::{Agent, Cloud, Nic, Program};
use crate::finding::{Check, Finding, Status, command_line};

impl Judge<'_> {
    pub(super) fn driver(&mut self, nic: &Nic) {
        let described = drivers::rules_of(nic);
        let rules = described.as_ref().unwrap_or(&drivers::UNKNOWN);
        let offloads = self.offloads(nic, rules);
        let has_room = !rules.halves_queues || nic.queues.receive <= nic.queues.most / 2;
        // ENA and mlx5 report no abilities while a rule is broken, so their word counts only when none is.
        let is_masked = (nic.driver == "ena" && !has_room) || (nic.driver == "mlx5_core" && !offloads.is_empty());
        let abilities = nic.abilities.filter(|_| !is_masked).unwrap_or(rules.presumed);

        let name = format!("{} {}", nic.driver, nic.driver_version).trim().to_owned();
        if !abilities.native {
            let finding = self.bar(Check::Driver, format!("{name} has no native XDP on {}", nic.device));
            // With no driver to take the program, changing its settings would only do harm.
            return self.add(finding.advising(match nic.driver.as_str() {
                "gve" => "gve has XDP only in some queue formats; try a newer kernel, or another machine series",
                "veth" => "give it as many receive queues as its peer has transmit queues (ethtool -L)",
                _ => "name another NIC with --ifname, or set BRAID_LINK=udp",
            }));
        }
        let finding = if nic.driver == "virtio_net"
            && nic.virtio_features.is_some_and(drivers::virtio_offloads_are_fixed)
        {
            let finding =
                self.bar(Check::Driver, format!("{name} refuses XDP: the hypervisor's offloads cannot be turned off"));
            finding.advising(match self.facts.cloud {
                Some(Cloud::Gcp) => "create the VM with gVNIC: --network-interface nic-type=GVNIC",
                _ => "on the hypervisor, give virtio-net-pci ctrl_guest_offloads=on",
            })
        } else if self.facts.cloud == Some(Cloud::Azure) && nic.driver == "hv_netvsc" && nic.lower_driver.is_none() {
            let finding = Check::Driver.finds(Status::Warning, format!("{name}, without accelerated networking"));
            finding.advising(
                "with the VM deallocated: az network nic update -g GROUP -n NIC --accelerated-networking true",
            )
        } else if nic.is_accelerated() {
            let summary =
                format!("{name} has native XDP, but what comes by its virtual function goes through the kernel");
            Check::Driver.finds(Status::Note, summary)
        } else if described.is_none() && nic.abilities.is_none() {
            Check::Driver.finds(Status::Note, format!("{name}: neither braid nor this kernel knows whether it has XDP"))
        } else {
            let remark = rules.remark.map(|remark| format!("; {remark}")).unwrap_or_default();
            Check::Driver.finds(Status::Ok, format!("{name} ({}) has native XDP{remark}", rules.title))
        };
        self.add(finding);
        self.findings.extend(offloads);
        self.queues(nic, rules);
        self.mtu(nic, rules, abilities);
        let lacks_dma = abilities.zero_copy && nic.virtio_features.is_some_and(drivers::virtio_lacks_dma);
        let dma = lacks_dma.then_some("on the hypervisor, give virtio-net-pci iommu_platform=on,disable-legacy=on");
        let has_zero_copy = abilities.zero_copy && !lacks_dma;
        if self.facts.job.zero_copy && !has_zero_copy {
            self.bars.push(Check::ZeroCopy);
        }
        self.add(self.zero_copy(has_zero_copy, dma.or(rules.way_to_zero_copy)));
    }

    /// On every link, a small message waits for the receive interrupt that the NIC holds back.
    pub(super) fn interrupts(&mut self, nic: &Nic) {
        let Some(Moderation { micros, adaptive }) = nic.moderation else { return };
        let finding = if nic.defers_interrupts && self.facts.job.zero_copy {
            Check::Interrupts.finds(Status::Ok, "they are deferred, and braid polls the driver")
        } else if adaptive || micros > 0 {
            let delay =
                if adaptive { "for a time that grows with the load".into() } else { format!("up to {micros} µs") };
            let finding = Check::Interrupts.finds(Status::Note, format!("moderation holds a packet back {delay}"));
            // A driver without the adaptive kind refuses to hear of it.
            let off: &[&str] = if adaptive { &["adaptive-rx", "off"] } else { &[] };
            let command = command_line(&[&["ethtool", "-C", &nic.device], off, &["rx-usecs", "0"]].concat());
            finding.advising(format!("for the least latency, at some cost in CPU: {command}"))
        } else {
            Check::Interrupts.finds(Status::Ok, "moderation is off")
        };
        self.add(finding);
    }

    fn offloads(&mut self, nic: &Nic, rules: &Rules) -> Vec<Finding> {
        let mut findings = Vec::new();
        for &offload in rules.offloads.iter().filter(|&offload| nic.offloads.iter().any(|on| on == offload)) {
            let name = if offload == LRO { "lro" } else { offload };
            let finding = self.bar(Check::Offloads, format!("{name} is on, and {} refuses XDP with it", nic.driver));
            findings.push(finding.advising_change(&["ethtool", "-K", &nic.device, name, "off"]));
        }
        findings
    }

    fn queues(&mut self, nic: &Nic, rules: &Rules) {
        let (queues, engines) = (nic.queues, self.facts.job.engines);
        let allowed = if rules.halves_queues { queues.most / 2 } else { queues.most };
        let setting = |finding: Finding, count: u32| {
            let count = count.to_string();
            let counts: &[&str] = if queues.combined { &["combined", &count] } else { &["rx", &count, "tx", &count] };
            finding.advising_change(&[&["ethtool", "-L", &nic.device], counts].concat())
        };
        let in_use = format!("{} of {} queues are in use", queues.receive, queues.most);
        let finding = if allowed == 0 {
            let finding = self.bar(Check::Queues, format!("{} needs two queues for XDP, and has one", nic.driver));
            finding.advising("use a larger VM")
        } else if rules.halves_queues && (queues.receive > allowed || queues.receive != queues.transmit) {
            let rule = format!("{} allows XDP with at most half, as many each way", nic.driver);
            setting(self.bar(Check::Queues, format!("{in_use}, and {rule}")), allowed)
        } else if u64::from(queues.receive) < engines {
            let summary = format!("{in_use}, for {engines} engines on this host; those without one use UDP");
            if queues.receive < allowed {
                setting(Check::Queues.finds(Status::Warning, summary), u64::from(allowed).min(engines) as u32)
            } else {
                Check::Queues.finds(Status::Note, summary)
            }
        } else if queues.taken > 0 {
            Check::Queues.finds(Status::Ok, format!("{in_use}; braid holds {} now", queues.taken))
        } else {
            Check::Queues.finds(Status::Ok, in_use)
        };
        self.add(finding);
    }

    fn mtu(&mut self, nic: &Nic, rules: &Rules, abilities: XdpFeatures) {
        let suits_the_mode = !self.facts.job.zero_copy || abilities.zero_copy_pieces > 1;
        let has_multi_buffer = abilities.multi_buffer && nic.kernel_has_multi_buffer && suits_the_mode;
        let (device, mtu, limit) = (&nic.device, nic.device_mtu, rules.mtu);
        let finding = if mtu > limit && has_multi_buffer {
            Check::Mtu.finds(Status::Ok, format!("{mtu}, by multi-buffer XDP"))
        } else if mtu > limit {
            let mode = if self.facts.job.zero_copy { "zero-copy " } else { "" };
            let summary = format!("{device} has MTU {mtu}, but {} allows {mode}XDP only up to {limit}", nic.driver);
            let command = command_line(&["ip", "link", "set", "dev", device, "mtu", &limit.to_string()]);
            self.bar(Check::Mtu, summary).advising(format!(
                "keep it, with BRAID_LINK=udp; or lower it on every host that sends to this one, whose larger frames \
                 would be dropped: {command}"
            ))
        } else if nic.mtu < LEAST_MTU {
            return;
        } else if mtu <= 1500 {
            // Raising it on a network that does not carry more would cut the host off.
            let command = command_line(&["ip", "link", "set", "dev", device, "mtu", &limit.to_string()]);
            let finding = Check::Mtu.finds(Status::Note, format!("{mtu} works, and larger packets cost less a byte"));
            finding.advising(format!("if the network carries them: {command}"))
        } else {
            Check::Mtu.finds(Status::Ok, format!("{mtu} fits one buffer"))
        };
        self.add(finding);
    }

    fn zero_copy(&self, has_it: bool, way: Option<&str>) -> Finding {
        let check = Check::ZeroCopy;
        match (has_it, self.facts.job.zero_copy, way) {
            (true, true, _) => check.finds(Status::Ok, "the driver has it, and it is asked for"),
            (true, false, _) => {
                let finding = check.finds(Status::Note, "the driver has it, and braid will use copy mode");
                finding.advising("on a NIC that carries nothing else: export BRAID_ZERO_COPY=1 BRAID_QUEUES=all")
            }
            (false, true, way) => {
                let finding = check.finds(Status::Failure, "it is asked for, and the driver does not have it");
                finding
                    .advising(format!("drop --zero-copy{}", way.map(|way| format!(", or {way}")).unwrap_or_default()))
            }
            (false, false, way) => Finding {
                advice: way.map(String::from),
                ..check.finds(Status::Note, "the driver does not have it, so braid will use copy mode")
            },
        }
    }

    /// Another's program is never removed by `--fix`: it may be the cluster's network or its firewall.
    pub(super) fn program(&mut self, nic: &Nic) {
        let device = &nic.device;
        let finding = match &nic.program {
            None => self.no_program(nic),
            Some(Program::Braid) => {
                Check::Program.finds(Status::Ok, format!("{device} has braid's, which processes share"))
            }
            Some(Program::OtherRelease) => {
                let finding = self.bar(Check::Program, format!("{device} has the program of another release of braid"));
                finding.advising(format!(
                    "wait for its jobs to end, and stop its agent; if it stays: sudo {}",
                    command_line(&["braid", "xdp", "detach", "--ifname", &nic.name])
                ))
            }
            Some(Program::Foreign { id, name }) => {
                let finding = self
                    .bar(Check::Program, format!("{device} has XDP program {id} ({name}), which braid leaves alone"));
                let remove = command_line(&["ip", "link", "set", "dev", device, "xdp", "off"]);
                finding
                    .advising(format!("find its owner with `bpftool prog show id {id}`; if it is left over: {remove}"))
            }
            Some(Program::Unknown { id }) => {
                let summary = format!("{device} has XDP program {id}, and only root can tell whether it is braid's");
                // Without the agent, a process that cannot read the program cannot share it either.
                let finding = match self.facts.rights.agent {
                    Agent::Serves => Check::Program.finds(Status::Note, summary),
                    _ => self.bar(Check::Program, summary),
                };
                finding.advising("sudo braid doctor --only program")
            }
        };
        self.add(finding);
    }

    fn no_program(&mut self, nic: &Nic) -> Finding {
        let (job, summary) = (&self.facts.job, format!("{} has no XDP program", nic.device));
        // Where a job could not attach one anyway, another finding says why.
        let is_moot = self.bars.contains(&Check::Driver) || self.bars.contains(&Check::Kernel);
        if is_moot {
            return Check::Program.finds(Status::Ok, summary);
        }
        let is_veth = nic.driver == "veth";
        let harm = if is_veth { "slows all large transfers" } else { "may interrupt all of its traffic" };
        let summary = format!("{summary}, and attaching one {harm}");
        let finding = if self.facts.rights.agent == Agent::Serves {
            Check::Program.finds(Status::Note, format!("{summary}; the agent will, for its first job"))
        } else if job.requires_xdp() || job.attach {
            Check::Program.finds(Status::Note, format!("{summary}; each job will, and again as it ends"))
        } else if nic.is_accelerated() {
            self.bars.push(Check::Program);
            return Check::Program.finds(Status::Note, format!("{summary}, for little gain over a virtual function"));
        } else if is_veth {
            self.bars.push(Check::Program);
            let finding = Check::Program.finds(Status::Note, format!("{summary}, so `auto` does not"));
            return finding.advising("for a job of small messages: export BRAID_ATTACH=1");
        } else {
            self.bar(Check::Program, format!("{summary}, so `auto` does not"))
        };
        let command = command_line(&["braid", "xdp", "attach", "--ifname", &nic.name]);
        finding.advising(format!("attach it once, and it stays until `braid xdp detach`: sudo {command}"))
    }
}

impl Nic {
    /// Azure's synthetic NIC over a virtual function, whose packets no socket on the former can take.
    fn is_accelerated(&self) -> bool {
        self.driver == "hv_netvsc" && self.lower_driver.is_some()
    }
}
