//! The kernel, this process's rights and limits, and the host's other devices.

use braid::{LinkChoice, RdmaError};

use super::{Judge, raising};
use crate::facts::{Agent, Program, version};
use crate::finding::{Check, Finding, Status};

/// The first with `bpf_link` for XDP.
const OLDEST_KERNEL: (u32, u32) = (5, 9);
/// What the links ask of a UDP socket.
const RECEIVE_BUFFER: u64 = 8 << 20;
/// Descriptors that a process has open besides its paths.
const OTHER_FILES: u64 = 32;
/// About as many as the protocol keeps in use toward one peer.
const ENOUGH_PATHS: u64 = 32;

const START_THE_AGENT: &str = "sudo braid agent --users \"$USER\" (docs/reference/agent.md has its service)";

impl Judge<'_> {
    pub(super) fn kernel(&mut self) {
        let (kernel, (major, minor)) = (&self.facts.kernel, OLDEST_KERNEL);
        let finding = if version(kernel) < OLDEST_KERNEL {
            let finding = self.bar(Check::Kernel, format!("Linux {kernel} is too old for braid's XDP program"));
            finding.advising(format!("run Linux {major}.{minor} or later"))
        } else {
            Check::Kernel.finds(Status::Ok, format!("Linux {kernel}"))
        };
        self.add(finding);
    }

    pub(super) fn privileges(&mut self) {
        let (rights, engines) = (&self.facts.rights, self.facts.job.engines);
        let is_held = self.facts.nic.as_ref().is_ok_and(|nic| matches!(nic.program, Some(Program::Braid)));
        let alone = "this process may attach XDP, but not share it with another";
        let finding = match &rights.agent {
            Agent::Serves => return self.add(Check::Privileges.finds(Status::Ok, "the agent serves this user")),
            _ if rights.may_attach && !rights.may_share && is_held => {
                self.bar(Check::Privileges, alone).advising(START_THE_AGENT)
            }
            _ if rights.may_attach && !rights.may_share && engines > 1 => {
                Check::Privileges.finds(Status::Warning, alone).advising(START_THE_AGENT)
            }
            _ if rights.may_attach => Check::Privileges.finds(Status::Ok, "this process may attach XDP"),
            Agent::Refuses(why) => {
                self.bar(Check::Privileges, format!("the agent refuses: {why}")).advising(START_THE_AGENT)
            }
            Agent::Absent if rights.in_user_namespace => {
                let finding =
                    self.bar(Check::Privileges, "a user namespace cannot load XDP programs, and no agent answers");
                finding.advising(format!("on the host, {START_THE_AGENT}; then mount /run/braid here"))
            }
            Agent::Absent => self
                .bar(Check::Privileges, "this process may not attach XDP, and no agent answers")
                .advising(START_THE_AGENT),
        };
        self.add(finding);
        self.memlock();
    }

    /// The kernel charges frames to the user, so the ranks of a host share the limit.
    fn memlock(&mut self) {
        let rights = &self.facts.rights;
        let needed = rights.locked_bytes_per_queue * self.facts.job.engines;
        let finding = match rights.lockable_bytes {
            None => Check::Memlock.finds(Status::Ok, "locked memory has no limit"),
            Some(limit) if limit >= needed => {
                Check::Memlock.finds(Status::Ok, format!("{} KiB may be locked", limit >> 10))
            }
            Some(limit) => {
                let summary =
                    format!("{} KiB may be locked, and this host's queues need {}", limit >> 10, needed >> 10);
                let finding = if limit < rights.locked_bytes_per_queue {
                    self.bar(Check::Memlock, summary)
                } else {
                    Check::Memlock.finds(Status::Warning, summary)
                };
                finding.advising("in the shell that starts the job: sudo prlimit --pid $$ --memlock=unlimited")
            }
        };
        self.add(finding);
    }

    pub(super) fn limits(&mut self) {
        let (job, files) = (&self.facts.job, self.facts.rights.open_files);
        // Paths take at most half of the free descriptors.
        let needed = 2 * job.paths + OTHER_FILES;
        self.add(if files < needed {
            let finding =
                Check::Files.finds(Status::Warning, format!("{files} open files are too few for {} paths", job.paths));
            finding.advising(format!("in the shell that starts the job: ulimit -n {}", needed.next_power_of_two()))
        } else {
            Check::Files.finds(Status::Ok, format!("{files} may be open"))
        });

        let name = "net.core.rmem_max";
        self.add(match self.facts.receive_buffer {
            Some(most) if most.value < RECEIVE_BUFFER => {
                let summary =
                    format!("{name} is {}, which limits what the kernel's UDP can have in flight", most.value);
                raising(Check::Buffers.finds(Status::Warning, summary), name, most, RECEIVE_BUFFER)
            }
            Some(most) => Check::Buffers.finds(Status::Ok, format!("{name} is {}", most.value)),
            None => Check::Buffers
                .finds(Status::Note, format!("{name} is hidden here; the host's should be {RECEIVE_BUFFER}")),
        });

        if let Some(ports) = job.ports {
            let listening = job.engines * if job.wants_xdp() { 2 } else { 1 };
            // With one port each, `auto` can still use UDP.
            let least = if job.requires_xdp() { listening } else { job.engines };
            let status = match ports {
                _ if ports < least => Status::Failure,
                _ if ports < listening + job.paths.min(ENOUGH_PATHS) => Status::Warning,
                _ => Status::Ok,
            };
            let summary =
                format!("--ports has {ports}; this host's engines listen on {listening}, and paths need the rest");
            let advice = (status != Status::Ok).then(|| "widen BRAID_PORTS, and the firewall's rule with it".into());
            self.add(Finding { advice, ..Check::Ports.finds(status, summary) });
        }
    }

    pub(super) fn gpus(&mut self) {
        self.add(match (&self.facts.gpus.usable, self.facts.gpus.installed) {
            (Ok(names), _) if !names.is_empty() => {
                let kinds = names.chunk_by(PartialEq::eq).map(|alike| format!("{} x {}", alike.len(), alike[0]));
                Check::Gpu.finds(Status::Ok, kinds.collect::<Vec<_>>().join(", "))
            }
            (_, 0) => Check::Gpu.finds(Status::Note, "none; tensors in host memory need none"),
            (usable, installed) => {
                let why = usable.as_ref().err().map_or("it lists no device", String::as_str);
                let finding =
                    Check::Gpu.finds(Status::Warning, format!("{installed} installed, and CUDA has none: {why}"));
                finding.advising("check nvidia-smi and CUDA_VISIBLE_DEVICES; a container needs --gpus all")
            }
        });
    }

    pub(super) fn rdma(&mut self) {
        let link = self.facts.job.link;
        self.add(match (&self.facts.rdma, link) {
            (Ok(port), LinkChoice::Auto | LinkChoice::Rdma) => {
                Check::Rdma.finds(Status::Ok, format!("{port}; used for each peer that a probe reaches"))
            }
            (Ok(port), _) => Check::Rdma.finds(Status::Note, format!("{port}; not used with --link {link}")),
            (Err(why), LinkChoice::Rdma) => Check::Rdma.finds(Status::Failure, why.to_string()),
            (Err(RdmaError::NoDevice), _) => Check::Rdma.finds(Status::Note, "none, and braid needs none"),
            (Err(why), LinkChoice::Auto) if !matches!(why, RdmaError::Software { .. }) => {
                Check::Rdma.finds(Status::Warning, why.to_string())
            }
            (Err(why), _) => Check::Rdma.finds(Status::Note, why.to_string()),
        });
    }
}
