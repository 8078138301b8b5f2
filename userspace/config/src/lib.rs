//! An endpoint's settings, and the one parser of their `BRAID_*` variables. It opens no socket.
//!
//! A new setting is a line in [`VARIABLES`], which gives it its flag and its row in the reference, and a field of [`Config`].

mod key_file;
mod keyring;
mod parse;
mod rdma;
mod scheduling;
#[cfg(test)]
mod tests;
mod variables;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use braid_link::LinkChoice;
use braid_proto::Class;
use braid_proto::limits::{PATHS_MAX, RAILS_MAX, SHARDS_MAX};
use braid_proto::policy::{Balancing, Congestion};
use braid_rdma::{Fabric, Port, Rdma, RdmaError, RdmaMode, Wanted};

pub use self::key_file::random_key;
use self::keyring::DefaultKey;
pub use self::keyring::{Keyring, Secret};
pub use self::parse::{ConfigError, Vars, environment, invalid, parse_switch};
use self::parse::{EXPECTED_ENGINES, EXPECTED_PATHS, EXPECTED_PORTS, EXPECTED_SECONDS};
use self::parse::{
    parse_advertised, parse_engines, parse_listener, parse_ports, parse_queues, parse_seconds, parse_speed,
};
pub use self::scheduling::{COMPUTE, GPUS, is_job_name};
pub use self::variables::{VARIABLES, Variable};

/// Outlasts a switch's restart or a VM's move. The odd nanosecond tells it from two minutes that the user chose.
const DEFAULT_PEER_TIMEOUT: Duration = Duration::new(120, 1);
/// Long enough to start the ranks by hand, one terminal after another.
const DEFAULT_JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// Below this range a descheduled process passes for dead. Its top, 30 days, keeps deadlines from overflowing.
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(30 * 24 * 3600);
/// `IFNAMSIZ`, less the terminator.
const MAX_IFNAME: usize = 15;
/// Where torchrun, Open MPI and Slurm say how many ranks a host has.
const LOCAL_WORLD: [&str; 3] = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"];
const LOCAL_RANK: [&str; 3] = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"];

/// How an endpoint runs. Start from [`Config::default`] or [`Config::from_env`], then set fields.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
pub struct Config {
    /// The interface to use, or up to eight with commas between, in the same order on every host (`BRAID_IFNAME`).
    pub ifname: Option<String>,
    /// With no `ifname`, use an interface that this allows, in the syntax of `NCCL_SOCKET_IFNAME`.
    pub ifname_patterns: Option<String>,
    /// With no `ifname`, use the interface that reaches or holds this address. A group defaults it to its master.
    pub route_to: Option<IpAddr>,
    /// The link that carries the packets (`BRAID_LINK`).
    pub link: LinkChoice,
    /// The operator gives the NIC queue to braid, so AF_XDP may run in zero-copy mode (`BRAID_ZERO_COPY`).
    pub zero_copy: bool,
    /// `auto` may attach the XDP program, which interrupts or slows the NIC's other traffic (`BRAID_ATTACH`).
    pub attach: bool,
    /// The receive queues of each NIC that are braid's, and that a host's ranks divide among them. By default an engine
    /// takes any one (`BRAID_QUEUES`).
    pub queues: Option<RangeInclusive<u32>>,
    /// The most source ports to spray over, from 1 to 256 (`BRAID_PATHS`).
    pub paths: usize,
    /// Where the UDP ports and the TCP port come from; by default the kernel picks (`BRAID_PORTS`).
    pub ports: Option<RangeInclusive<u16>>,
    /// Congestion control (`BRAID_CC`).
    pub cc: Congestion,
    /// Path choice (`BRAID_LB`).
    pub lb: Balancing,
    /// The class of this endpoint's traffic, until it is changed (`BRAID_CLASS`).
    pub class: Class,
    /// `HOST:PORT` of `braid sched serve`, which then sets this endpoint's class and paths (`BRAID_SCHEDULER`).
    pub scheduler: Option<String>,
    /// The job's name, which every rank of a group must share, and which the scheduler shows (`BRAID_JOB`).
    pub job: Option<String>,
    /// What the scheduler calls a job without one. Ranks may spell their master differently, so no group checks it.
    default_job: Option<String>,
    /// The GPUs that this process keeps busy, for the scheduler (`BRAID_GPUS`).
    pub gpus: u32,
    /// How long they compute in an iteration; by default, as long as nothing is being sent (`BRAID_COMPUTE`).
    pub compute: Option<Duration>,
    /// How long a peer may stay silent before it counts as dead (`BRAID_PEER_TIMEOUT`). Left as it is, that is two
    /// minutes, and time in which the peer's process is only stopped does not count.
    pub peer_timeout: Duration,
    /// How long a rank waits for the rest of its group (`BRAID_JOIN_TIMEOUT`).
    pub join_timeout: Duration,
    /// A secret that peers must prove they know. Without it, groups and servers use the user's key file, which is made
    /// on first use (`BRAID_KEY`).
    #[debug("{:?}", key.as_ref().map(|_| "(hidden)"))]
    pub key: Option<String>,
    default_key: DefaultKey,
    /// Use no key at all, so that whoever reaches a group's or a server's port gets in (`BRAID_OPEN`).
    pub open: bool,
    /// Encrypt what staging and data sets send, even without `encrypt`. Only `BRAID_ENCRYPT=0` turns it off.
    pub encrypt_files: bool,
    /// Likewise for every connection that has a public address at either end.
    pub encrypt_public: bool,
    /// Encrypt and authenticate every packet (`BRAID_ENCRYPT`).
    pub encrypt: bool,
    /// The address that peers should use, behind NAT. A port other than 0 is where the first of `ports` is published
    /// (`BRAID_ADVERTISE`).
    pub advertise: Option<SocketAddr>,
    /// Shards that move packets, each with a thread and a queue of each NIC, up to 32. With 0 their number follows the
    /// NICs' speed and the cores allowed (`BRAID_ENGINES`).
    pub engines: usize,
    /// The ranks that share this host's NICs and cores, if their launcher says.
    pub ranks_on_host: Option<u16>,
    /// One rank at a time carries the host's traffic, as in NCCL's rings, so its shards are sized for all of it.
    pub carries_host: bool,
    /// The NICs' speed together in Mb/s, in place of what they say (`BRAID_SPEED`).
    pub speed: Option<u32>,
    /// Whether peers on this host are reached through shared memory; by default, unless `link` is UDP, TCP or RDMA
    /// (`BRAID_SHM`).
    pub shm: Option<bool>,
    /// The RDMA device, as `NAME` or `NAME:PORT`. Naming one that is in software lets `auto` use it (`BRAID_RDMA_DEVICE`).
    pub rdma_device: Option<String>,
    /// The index of the GID to send from, in place of the one that braid finds (`BRAID_RDMA_GID`).
    pub rdma_gid: Option<u8>,
    /// The one RDMA mode to use, in place of the best that both ends have (`BRAID_RDMA_MODE`).
    pub rdma_mode: Option<RdmaMode>,
    /// The partition, service level and traffic class of RDMA's packets (`BRAID_RDMA_PKEY`, `BRAID_RDMA_SL`, `BRAID_RDMA_TC`).
    pub rdma_fabric: Fabric,
    /// The PCI address of this process's GPU, such as `0000:53:00.0`, by which it takes the nearest RDMA device. By default
    /// it is the GPU of the rank's number on its host.
    pub gpu_address: Option<String>,
    local_rank: usize,
    /// The socket of `braid agent`, if it is not at its default path (`BRAID_AGENT`).
    pub agent: Option<PathBuf>,
    /// No measurement sways the order of a reduction, so runs agree bit for bit (`BRAID_DETERMINISTIC`).
    pub deterministic: bool,
    /// Whether collectives compress their messages, without loss; by default, where the link is slow (`BRAID_COMPRESS`).
    pub compress: Option<bool>,
    /// Where to serve Prometheus metrics (`BRAID_METRICS`).
    pub metrics: Option<SocketAddr>,
    /// Where flight records go (`BRAID_RECORD_DIR`).
    pub record_dir: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ifname: None,
            ifname_patterns: None,
            route_to: None,
            link: LinkChoice::Auto,
            zero_copy: false,
            attach: false,
            queues: None,
            paths: PATHS_MAX,
            ports: None,
            cc: Congestion::default(),
            lb: Balancing::default(),
            class: Class::default(),
            scheduler: None,
            job: None,
            default_job: None,
            gpus: 1,
            compute: None,
            peer_timeout: DEFAULT_PEER_TIMEOUT,
            join_timeout: DEFAULT_JOIN_TIMEOUT,
            key: None,
            default_key: DefaultKey::File,
            open: false,
            encrypt_files: true,
            encrypt_public: true,
            encrypt: false,
            advertise: None,
            engines: 0,
            ranks_on_host: None,
            carries_host: false,
            speed: None,
            shm: None,
            rdma_device: None,
            rdma_gid: None,
            rdma_mode: None,
            rdma_fabric: Fabric::default(),
            gpu_address: None,
            local_rank: 0,
            agent: None,
            deterministic: false,
            compress: None,
            metrics: None,
            record_dir: None,
        }
    }
}

impl Config {
    /// The defaults, overridden by this process's `BRAID_*` variables.
    pub fn from_env() -> Result<Self, ConfigError> {
        // Lossy decoding would make different keys equal.
        if std::env::var_os("BRAID_KEY").is_some_and(|key| key.to_str().is_none()) {
            return Err(invalid("BRAID_KEY", "(hidden)", "expected UTF-8 text"));
        }
        Self::from_vars(environment)
    }

    /// Like [`Config::from_env`], with `lookup` in place of the environment.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, ConfigError> {
        let vars = Vars(&lookup);
        let default = Self::default();
        let local_rank = LOCAL_RANK.iter().find_map(|name| vars.get(name)?.trim().parse().ok());
        let config = Self {
            ifname: vars.get("BRAID_IFNAME"),
            ifname_patterns: None,
            route_to: None,
            link: vars.parse("BRAID_LINK", LinkChoice::from_str)?.unwrap_or(default.link),
            zero_copy: vars.parse("BRAID_ZERO_COPY", parse_switch)?.unwrap_or(default.zero_copy),
            attach: vars.parse("BRAID_ATTACH", parse_switch)?.unwrap_or(default.attach),
            queues: vars.parse("BRAID_QUEUES", parse_queues)?,
            paths: vars.parse("BRAID_PATHS", |text| text.parse().or(Err(EXPECTED_PATHS)))?.unwrap_or(default.paths),
            ports: vars.parse("BRAID_PORTS", parse_ports)?,
            cc: vars.parse("BRAID_CC", Congestion::from_str)?.unwrap_or(default.cc),
            lb: vars.parse("BRAID_LB", Balancing::from_str)?.unwrap_or(default.lb),
            class: vars.parse("BRAID_CLASS", Class::from_str)?.unwrap_or(default.class),
            scheduler: vars.get("BRAID_SCHEDULER").map(|text| text.trim().to_owned()),
            job: vars.get("BRAID_JOB").map(|text| text.trim().to_owned()),
            default_job: scheduling::default_job(&vars),
            gpus: vars.parse("BRAID_GPUS", scheduling::parse_gpus)?.unwrap_or(default.gpus),
            compute: vars.parse("BRAID_COMPUTE", scheduling::parse_compute)?,
            peer_timeout: vars.parse("BRAID_PEER_TIMEOUT", parse_seconds)?.unwrap_or(default.peer_timeout),
            join_timeout: vars.parse("BRAID_JOIN_TIMEOUT", parse_seconds)?.unwrap_or(default.join_timeout),
            // An empty key is refused, not ignored: it is what a secret that failed to load looks like.
            key: lookup("BRAID_KEY").map(|key| key.trim().to_owned()),
            default_key: vars.get("BRAID_USER_KEY").map(Secret).map_or(default.default_key, DefaultKey::Launchers),
            open: vars.parse("BRAID_OPEN", parse_switch)?.unwrap_or(default.open),
            encrypt_files: vars.parse("BRAID_ENCRYPT", parse_switch)?.unwrap_or(default.encrypt_files),
            encrypt_public: vars.parse("BRAID_ENCRYPT", parse_switch)?.unwrap_or(default.encrypt_public),
            encrypt: vars.parse("BRAID_ENCRYPT", parse_switch)?.unwrap_or(default.encrypt),
            advertise: vars.parse("BRAID_ADVERTISE", parse_advertised)?,
            engines: vars.parse("BRAID_ENGINES", parse_engines)?.unwrap_or(default.engines),
            ranks_on_host: LOCAL_WORLD.iter().find_map(|name| vars.get(name)?.trim().parse().ok()),
            carries_host: false,
            speed: vars.parse("BRAID_SPEED", parse_speed)?,
            shm: vars.parse("BRAID_SHM", parse_switch)?,
            rdma_device: vars.get("BRAID_RDMA_DEVICE"),
            rdma_gid: vars.parse("BRAID_RDMA_GID", |text| text.parse().or(Err("expected an index from 0 to 255")))?,
            rdma_mode: vars.parse("BRAID_RDMA_MODE", RdmaMode::from_str)?,
            rdma_fabric: rdma::fabric(&vars)?,
            gpu_address: local_rank.and_then(|rank| rdma::gpu_of(rank, &vars)),
            local_rank: local_rank.unwrap_or(0),
            agent: vars.get("BRAID_AGENT").map(PathBuf::from),
            deterministic: vars.parse("BRAID_DETERMINISTIC", parse_switch)?.unwrap_or(default.deterministic),
            compress: vars.parse("BRAID_COMPRESS", parse_switch)?,
            metrics: vars.parse("BRAID_METRICS", parse_listener)?,
            record_dir: vars.get("BRAID_RECORD_DIR").map(PathBuf::from),
        };
        config.validate()?;
        Ok(config)
    }

    fn wanted(&self, ip: Option<IpAddr>) -> Wanted<'_> {
        let (device, gpu, is_required) =
            (self.rdma_device.as_deref(), self.gpu_address.as_deref(), self.link == LinkChoice::Rdma);
        Wanted { device, gid: self.rdma_gid, is_required, gpu, local_rank: self.local_rank, ip }
    }

    fn validate_ifnames(&self) -> Result<(), ConfigError> {
        let names = self.ifnames();
        let is_bad =
            |name: &&str| name.is_empty() || name.len() > MAX_IFNAME || name.contains(['/', '\0', ' ', '\t', '\n']);
        let reason = if names.iter().any(is_bad) {
            "expected an interface's name, as in `ip link`"
        } else if names.len() > RAILS_MAX {
            "give at most 8 interfaces"
        } else if (1..names.len()).any(|at| names[..at].contains(&names[at])) {
            "give each interface once"
        } else {
            return Ok(());
        };
        Err(invalid("BRAID_IFNAME", names.join(","), reason))
    }

    fn validate_advertised(&self, advertised: SocketAddr) -> Result<(), ConfigError> {
        let span = self.ports.as_ref().map(|ports| ports.end() - ports.start());
        let reason = if advertised.ip().is_unspecified() || advertised.ip().is_multicast() {
            "expected an address at which peers reach this host"
        } else if self.ifnames().len() > 1 {
            "it stands for one interface, and BRAID_IFNAME names several"
        } else if advertised.port() != 0 && span.is_none() {
            "a port needs BRAID_PORTS, the range that is published from there"
        } else if advertised.port().checked_add(span.unwrap_or(0)).is_none() {
            "BRAID_PORTS would not fit from that port on"
        } else {
            return Ok(());
        };
        let text = if advertised.port() == 0 { advertised.ip().to_string() } else { advertised.to_string() };
        Err(invalid("BRAID_ADVERTISE", text, reason))
    }
}

/// What braid's own crates ask of a [`Config`]. The `braid` crate does not export it.
pub trait ConfigExt {
    /// How long to wait where giving up loses no job, as in a measurement: `peer_timeout` if that was set, or else 8 s.
    fn short_timeout(&self) -> Duration;

    /// `peer_timeout`, unless that is the default.
    fn chosen_peer_timeout(&self) -> Option<Duration>;

    /// The names in `ifname`.
    fn ifnames(&self) -> Vec<&str>;

    /// Opens the RDMA device that these settings choose for the interface with address `ip`.
    fn open_rdma(&self, ip: Option<IpAddr>) -> Result<Rdma, RdmaError>;

    /// Every port that these settings allow.
    fn rdma_ports(&self) -> Vec<Port>;

    fn uses_shm(&self) -> bool;

    fn validate(&self) -> Result<(), ConfigError>;

    /// These settings for an endpoint that carries files, and whose address only holders of the key are told.
    ///
    /// The endpoint itself gets no key, so that one end may have it in `BRAID_KEY` and the other in its key file.
    fn for_files(&self) -> Self;

    /// The defaults, with this one's key.
    fn key_settings(&self) -> Self;

    /// What the scheduler calls the job.
    fn scheduled_name(&self) -> Option<String>;
}

impl ConfigExt for Config {
    fn short_timeout(&self) -> Duration {
        self.chosen_peer_timeout().unwrap_or(Duration::from_secs(8))
    }

    fn chosen_peer_timeout(&self) -> Option<Duration> {
        Some(self.peer_timeout).filter(|&timeout| timeout != DEFAULT_PEER_TIMEOUT)
    }

    fn ifnames(&self) -> Vec<&str> {
        self.ifname.iter().flat_map(|list| list.split(',')).map(str::trim).collect()
    }

    fn open_rdma(&self, ip: Option<IpAddr>) -> Result<Rdma, RdmaError> {
        Rdma::open(
            braid_rdma::find_port(&self.wanted(ip))?,
            self.rdma_fabric,
            self.rdma_mode,
            !self.encrypt,
            self.paths,
        )
    }

    fn rdma_ports(&self) -> Vec<Port> {
        let may_use = matches!(self.link, LinkChoice::Auto | LinkChoice::Rdma);
        braid_rdma::find_ports(&self.wanted(None)).ok().filter(|_| may_use).unwrap_or_default()
    }

    fn uses_shm(&self) -> bool {
        self.shm.unwrap_or(!matches!(self.link, LinkChoice::Udp | LinkChoice::Tcp | LinkChoice::Rdma))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.validate_ifnames()?;
        scheduling::validate(self)?;
        if self.engines > SHARDS_MAX {
            return Err(invalid("BRAID_ENGINES", self.engines, EXPECTED_ENGINES));
        }
        if !(1..=PATHS_MAX).contains(&self.paths) {
            return Err(invalid("BRAID_PATHS", self.paths, EXPECTED_PATHS));
        }
        if let Some(ports) = &self.ports
            && (ports.is_empty() || *ports.start() == 0)
        {
            let value = format!("{}-{}", ports.start(), ports.end());
            return Err(invalid("BRAID_PORTS", value, EXPECTED_PORTS));
        }
        for (name, timeout) in [("BRAID_PEER_TIMEOUT", self.peer_timeout), ("BRAID_JOIN_TIMEOUT", self.join_timeout)] {
            if !TIMEOUTS.contains(&timeout) {
                return Err(invalid(name, timeout.as_secs_f64(), EXPECTED_SECONDS));
            }
        }
        if self.key.as_deref() == Some("") {
            return Err(invalid("BRAID_KEY", "", "set it to the job's secret, or unset it"));
        }
        if self.open && self.key.is_some() {
            return Err(invalid("BRAID_OPEN", 1, "BRAID_KEY is set too; keep one"));
        }
        if let Some(mode) = self.rdma_mode.filter(|mode| self.encrypt && mode.places()) {
            let reason = "the NIC cannot place encrypted bytes; use ud, or set BRAID_ENCRYPT=0";
            return Err(invalid("BRAID_RDMA_MODE", mode, reason));
        }
        self.advertise.map_or(Ok(()), |advertised| self.validate_advertised(advertised))
    }

    fn for_files(&self) -> Self {
        let default_key = self.key.clone().map_or(self.default_key.clone(), |key| DefaultKey::Variable(Secret(key)));
        Self { key: None, default_key, encrypt: self.encrypt || self.encrypt_files, ..self.clone() }
    }

    fn key_settings(&self) -> Self {
        Self { key: self.key.clone(), default_key: self.default_key.clone(), open: self.open, ..Self::default() }
    }

    fn scheduled_name(&self) -> Option<String> {
        self.job.clone().or(self.default_job.clone())
    }
}
