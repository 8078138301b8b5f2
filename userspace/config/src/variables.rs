//! Every variable that a job reads. The command's flags and the reference page are made from this list.

pub struct Variable {
    pub name: &'static str,
    /// What stands for its value in help; empty for a switch, which is 1 or 0.
    pub value: &'static str,
    pub help: &'static str,
    pub default: &'static str,
    has_flag: bool,
}

impl Variable {
    /// Without its dashes.
    pub fn flag(&self) -> Option<String> {
        self.has_flag.then(|| self.name.trim_start_matches("BRAID_").to_lowercase().replace('_', "-"))
    }
}

const fn flag(name: &'static str, value: &'static str, help: &'static str, default: &'static str) -> Variable {
    Variable { name, value, help, default, has_flag: true }
}

const fn no_flag(name: &'static str, value: &'static str, help: &'static str, default: &'static str) -> Variable {
    Variable { has_flag: false, ..flag(name, value, help, default) }
}

/// Under their headings.
#[rustfmt::skip]
pub const VARIABLES: &[(&str, &[Variable])] = &[
    ("Job", &[
        flag("BRAID_RANK", "R", "This process's rank", "from torchrun, Open MPI or Slurm"),
        flag("BRAID_WORLD", "N", "The number of ranks, from 1 to 4,096", "from torchrun, Open MPI or Slurm"),
        flag("BRAID_MASTER", "HOST:PORT",
            "The TCP address on rank 0's host at which the ranks meet", "from torchrun or Slurm"),
        flag("BRAID_JOIN_TIMEOUT", "SECONDS",
            "How long to wait for the other ranks to start, from 0.1 s to 30 days", "60"),
        flag("BRAID_PEER_TIMEOUT", "SECONDS",
            "How long a rank may stay silent before it counts as dead, from 0.1 s to 30 days", "120, and no limit while it is only stopped"),
        flag("BRAID_JOB", "NAME", "The job's name, the same on every rank; a rank with another is turned away", ""),
        no_flag("BRAID_KEY", "SECRET",
            "The secret that ranks and clients must know; it has no flag, since ps would show it", "the file ~/.config/braid/key"),
        flag("BRAID_OPEN", "", "Use no key, so that whoever reaches the port gets in", ""),
        flag("BRAID_DETERMINISTIC", "",
            "Let no measurement change the order of a reduction, so that runs agree bit for bit", ""),
        flag("BRAID_METRICS", "IP:PORT", "Serve Prometheus metrics here, or on the next free port", ""),
        flag("BRAID_RECORD_DIR", "DIR",
            "Write flight records here, at exit as well as on failure", "/tmp/braid-records-UID, on failure only"),
        no_flag("BRAID_LOG", "LEVEL", "off, error, warn, info or debug", "info"),
    ]),
    ("Transport", &[
        flag("BRAID_IFNAME", "IF",
            "The interface to use, or up to eight with commas between", "the one that reaches the master"),
        flag("BRAID_LINK", "NAME", "auto, xdp, udp, tcp or rdma; one that cannot be had is an error", "auto"),
        no_flag("BRAID_ATTACH", "",
            "Let auto attach the XDP program, which interrupts or slows the NIC's other traffic", ""),
        flag("BRAID_ZERO_COPY", "", "Give the NIC queue to braid, so that AF_XDP may run in zero-copy mode", ""),
        flag("BRAID_QUEUES", "all|N|FIRST-LAST",
            "The NIC's receive queues that are braid's, which a host's ranks divide; it lets auto attach the program", "any one for each engine"),
        flag("BRAID_CC", "NAME", "Congestion control: swift, cubic, dctcp or eqds", "swift"),
        flag("BRAID_LB", "NAME", "Path choice: recycle, p2c, random or single", "recycle"),
        flag("BRAID_CLASS", "NAME", "Who gives way on a shared link: high, normal, low or background", "normal"),
        flag("BRAID_PATHS", "N", "The most source ports to spray over, from 1 to 256", "256"),
        flag("BRAID_ENGINES", "N",
            "Threads that move packets, from 1 to 32", "auto, by the NIC's speed and the cores"),
        flag("BRAID_SHM", "0|1",
            "Whether ranks on one host use shared memory", "1, unless the link is udp, tcp or rdma"),
        flag("BRAID_RDMA_DEVICE", "NAME[:PORT]",
            "The RDMA device", "the nearest to the rank's GPU, or else the one with the interface's address"),
        flag("BRAID_RDMA_GID", "INDEX", "The GID to send from", "the RoCE v2 one that can be routed"),
        flag("BRAID_RDMA_MODE", "MODE", "rc, ud or uc", "the first that both ends have"),
        no_flag("BRAID_RDMA_PKEY", "INDEX", "The partition key's place in the port's table", "NCCL_IB_PKEY, or 0"),
        no_flag("BRAID_RDMA_SL", "N", "The service level, from 0 to 15", "NCCL_IB_SL, or 0"),
        no_flag("BRAID_RDMA_TC", "N", "RoCE's traffic class, from 0 to 255", "NCCL_IB_TC, or the class's mark"),
        flag("BRAID_AGENT", "PATH", "The socket of `braid agent`", "/run/braid/agent.sock"),
        flag("BRAID_ENCRYPT", "",
            "Encrypt every packet; BRAID_ENCRYPT=0 turns it off altogether", "on for files, weights and public addresses"),
        flag("BRAID_ADVERTISE", "IP[:PORT]",
            "The address that peers should use, behind NAT; with a port, where the first of --ports is published", "the interface's"),
        flag("BRAID_PORTS", "FIRST-LAST", "Where the UDP and TCP ports come from", "any"),
    ]),
    ("Scheduling", &[
        flag("BRAID_SCHEDULER", "HOST:PORT",
            "Let the `braid sched serve` at this address set the job's class and paths", ""),
        flag("BRAID_GPUS", "N", "The GPUs that this process keeps busy", "1"),
        flag("BRAID_COMPUTE", "SECONDS", "How long they compute in an iteration", "as long as nothing is being sent"),
    ]),
    ("Collectives, GPUs and NCCL", &[
        no_flag("BRAID_ALGO", "NAME",
            "The algorithm of collectives: auto, ring, recursive-doubling, halving-doubling, tree, hierarchical or direct", "auto"),
                no_flag("BRAID_COMPRESS", "0|1",
            "Whether collectives compress their messages, which changes no bit", "where the link is slower than the codec"),
        no_flag("BRAID_GPU_POOL_MIB", "N", "The pinned host memory for each GPU's messages, from 8 to 16,384 MiB", "64"),
        no_flag("BRAID_NCCL_CUDA", "",
            "Whether the plugin takes device pointers where GPUDirect works", "1"),
        no_flag("BRAID_BLOCKING_WAIT", "",
            "Have wait() on CUDA tensors block the thread, and so raise the operation's own failure", ""),
        no_flag("BRAID_SPEED", "MB/S", "The NIC's speed in Mb/s, from which engines and NCCL's channels are counted", "the interface's"),
    ]),
    ("Set by braid launch", &[
        no_flag("BRAID_LAUNCH_KEY", "SECRET", "The key with which only this launch's ranks can meet", ""),
        no_flag("BRAID_LAUNCH_ID", "ID", "What tells this launch from another", ""),
        no_flag("BRAID_USER_KEY", "SECRET",
            "The key of the user who launched, with which the ranks reach servers", ""),
    ]),
];
