//! Flags for the library's settings. They stay text: the library has the one parser for flags and variables alike.

use braid::sealed::Keyring;
use braid::{Config, ConfigError, Membership};

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub struct Settings {
    /// This process's rank [default: from torchrun, Open MPI or Slurm]
    #[arg(long, env = "BRAID_RANK", value_name = "R")]
    rank: Option<String>,
    /// The number of ranks [default: from torchrun, Open MPI or Slurm]
    #[arg(long, env = "BRAID_WORLD", value_name = "N")]
    world: Option<String>,
    /// The TCP address on rank 0's host at which the ranks meet [default: from torchrun or Slurm]
    #[arg(long, env = "BRAID_MASTER", value_name = "HOST:PORT")]
    master: Option<String>,
    /// How long to wait for the other ranks to start [default: 60]
    #[arg(long, env = "BRAID_JOIN_TIMEOUT", value_name = "SECONDS")]
    join_timeout: Option<String>,
    /// How long a rank may stay silent before it counts as dead [default: 120, and no limit while it is only stopped]
    #[arg(long, env = "BRAID_PEER_TIMEOUT", value_name = "SECONDS")]
    peer_timeout: Option<String>,
    /// The job's name, the same on every rank; a rank with another is turned away
    #[arg(long, env = "BRAID_JOB", value_name = "NAME")]
    job: Option<String>,
    /// Use no key, so that whoever reaches the port gets in [env: BRAID_OPEN]
    #[arg(long)]
    open: bool,
    /// Let no measurement sway the order of a reduction [env: BRAID_DETERMINISTIC]
    #[arg(long)]
    deterministic: bool,
    /// Serve Prometheus metrics here
    #[arg(long, env = "BRAID_METRICS", value_name = "IP:PORT")]
    metrics: Option<String>,
    /// Write flight records here, at exit as well as on failure
    #[arg(long, env = "BRAID_RECORD_DIR", value_name = "DIR")]
    record_dir: Option<String>,

    /// The interface to use, or several with commas between [default: the one that reaches the master]
    #[arg(long, env = "BRAID_IFNAME", value_name = "IF", help_heading = "Transport")]
    ifname: Option<String>,
    /// auto, xdp, udp, tcp or rdma [default: auto]
    #[arg(long, env = "BRAID_LINK", help_heading = "Transport")]
    link: Option<String>,
    /// Give the NIC queue to braid, so that AF_XDP may run in zero-copy mode [env: BRAID_ZERO_COPY]
    #[arg(long, help_heading = "Transport")]
    zero_copy: bool,
    /// The NIC's receive queues that are braid's, which a host's ranks divide [default: any one for each engine]
    #[arg(long, env = "BRAID_QUEUES", value_name = "all|FIRST-LAST", help_heading = "Transport")]
    queues: Option<String>,
    /// Congestion control: swift, cubic, dctcp or eqds [default: swift]
    #[arg(long, env = "BRAID_CC", value_name = "NAME", help_heading = "Transport")]
    cc: Option<String>,
    /// Path choice: recycle, p2c, random or single [default: recycle]
    #[arg(long, env = "BRAID_LB", value_name = "NAME", help_heading = "Transport")]
    lb: Option<String>,
    /// Who gives way on a shared link: high, normal, low or background [default: normal]
    #[arg(long, env = "BRAID_CLASS", value_name = "NAME", help_heading = "Transport")]
    class: Option<String>,
    /// The most source ports to spray over, 1 to 256 [default: 256]
    #[arg(long, env = "BRAID_PATHS", value_name = "N", help_heading = "Transport")]
    paths: Option<String>,
    /// Threads that move packets, each with a queue of each NIC [default: auto, by the NIC's speed and the cores]
    #[arg(long, env = "BRAID_ENGINES", value_name = "N", help_heading = "Transport")]
    engines: Option<String>,
    /// Whether ranks on one host use shared memory [default: 1, unless the link is udp, tcp or rdma]
    #[arg(long, env = "BRAID_SHM", value_name = "0|1", help_heading = "Transport")]
    shm: Option<String>,
    /// The RDMA device [default: the real one that has the interface's address, or the first]
    #[arg(long, env = "BRAID_RDMA_DEVICE", value_name = "NAME[:PORT]", help_heading = "Transport")]
    rdma_device: Option<String>,
    /// The GID to send from [default: the RoCE v2 one that can be routed]
    #[arg(long, env = "BRAID_RDMA_GID", value_name = "INDEX", help_heading = "Transport")]
    rdma_gid: Option<String>,
    /// rc, ud or uc [default: the first that both ends have]
    #[arg(long, env = "BRAID_RDMA_MODE", value_name = "MODE", help_heading = "Transport")]
    rdma_mode: Option<String>,
    /// The socket of `braid agent`, if it is not at its default path
    #[arg(long, env = "BRAID_AGENT", value_name = "PATH", help_heading = "Transport")]
    agent: Option<String>,
    /// Encrypt every packet, which for files is the default [env: BRAID_ENCRYPT]
    #[arg(long, help_heading = "Transport")]
    encrypt: bool,
    /// The address that peers should use, behind NAT; with a port, where the first of --ports is published
    #[arg(long, env = "BRAID_ADVERTISE", value_name = "IP[:PORT]", help_heading = "Transport")]
    advertise: Option<String>,
    /// Where every UDP port comes from [default: any]
    #[arg(long, env = "BRAID_PORTS", value_name = "FIRST-LAST", help_heading = "Transport")]
    ports: Option<String>,

    /// Let the `braid sched serve` at this address set the job's class and paths
    #[arg(long, env = "BRAID_SCHEDULER", value_name = "HOST:PORT", help_heading = "Scheduling")]
    scheduler: Option<String>,
    /// The GPUs that this process keeps busy [default: 1]
    #[arg(long, env = "BRAID_GPUS", value_name = "N", help_heading = "Scheduling")]
    gpus: Option<String>,
    /// How long they compute in an iteration [default: as long as nothing is being sent]
    #[arg(long, env = "BRAID_COMPUTE", value_name = "SECONDS", help_heading = "Scheduling")]
    compute: Option<String>,
}

/// `BRAID_KEY`, which has no flag. Decoding it lossily, as the other variables are, would make different keys equal.
fn key() -> Result<Option<String>, ConfigError> {
    let not_text = |_| ConfigError::Invalid {
        variable: "BRAID_KEY",
        value: "(hidden)".into(),
        reason: "expected UTF-8 text, such as base64 writes".into(),
    };
    std::env::var_os("BRAID_KEY").map(|key| key.into_string().map_err(not_text)).transpose()
}

/// The key of a command that opens no endpoint, and so has none of these flags but `--open`.
pub fn keyring(open: bool) -> Result<Keyring, ConfigError> {
    key()?;
    let lookup = |name: &str| if open && name == "BRAID_OPEN" { Some("1".into()) } else { std::env::var(name).ok() };
    Keyring::of(&Config::from_key_vars(lookup)?)
}

impl Settings {
    pub fn config(&self) -> Result<Config, ConfigError> {
        key()?;
        Config::from_vars(|name| self.lookup(name))
    }

    pub fn membership(&self) -> Result<Membership, ConfigError> {
        Membership::from_vars(|name| self.lookup(name))
    }

    /// For a command that carries no user data, whose ranks meet without the key file.
    pub fn keyless_membership(&self) -> Result<Membership, ConfigError> {
        let mut membership = self.membership()?;
        membership.needs_key = false;
        Ok(membership)
    }

    /// Whether any of rank, world and master was given.
    pub fn names_a_job(&self) -> bool {
        self.rank.is_some() || self.world.is_some() || self.master.is_some()
    }

    fn lookup(&self, name: &str) -> Option<String> {
        match name {
            "BRAID_RANK" => self.rank.clone(),
            "BRAID_WORLD" => self.world.clone(),
            "BRAID_MASTER" => self.master.clone(),
            "BRAID_JOIN_TIMEOUT" => self.join_timeout.clone(),
            "BRAID_PEER_TIMEOUT" => self.peer_timeout.clone(),
            "BRAID_IFNAME" => self.ifname.clone(),
            "BRAID_LINK" => self.link.clone(),
            "BRAID_ZERO_COPY" if self.zero_copy => Some("1".to_owned()),
            "BRAID_QUEUES" => self.queues.clone(),
            "BRAID_CC" => self.cc.clone(),
            "BRAID_LB" => self.lb.clone(),
            "BRAID_CLASS" => self.class.clone(),
            "BRAID_SCHEDULER" => self.scheduler.clone(),
            "BRAID_JOB" => self.job.clone(),
            "BRAID_GPUS" => self.gpus.clone(),
            "BRAID_COMPUTE" => self.compute.clone(),
            "BRAID_PATHS" => self.paths.clone(),
            "BRAID_PORTS" => self.ports.clone(),
            "BRAID_ENGINES" => self.engines.clone(),
            "BRAID_SHM" => self.shm.clone(),
            "BRAID_RDMA_DEVICE" => self.rdma_device.clone(),
            "BRAID_RDMA_GID" => self.rdma_gid.clone(),
            "BRAID_RDMA_MODE" => self.rdma_mode.clone(),
            "BRAID_AGENT" => self.agent.clone(),
            "BRAID_OPEN" if self.open => Some("1".to_owned()),
            "BRAID_ENCRYPT" if self.encrypt => Some("1".to_owned()),
            "BRAID_ADVERTISE" => self.advertise.clone(),
            "BRAID_DETERMINISTIC" if self.deterministic => Some("1".to_owned()),
            "BRAID_METRICS" => self.metrics.clone(),
            "BRAID_RECORD_DIR" => self.record_dir.clone(),
            _ => std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()),
        }
    }
}
