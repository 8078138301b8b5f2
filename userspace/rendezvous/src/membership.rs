//! A process's place in its job, from braid's variables or a launcher's.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use braid_config::{Config, ConfigError, Keyring, Secret, Vars, environment, invalid};
use braid_proto::Rank;
use sha2::{Digest, Sha256};

use crate::message::{MAX_JOB, MAX_WORLD};

/// For launchers that name no port. Below Linux's ephemeral range, and clear of torchrun's 29400 and 29500.
const DEFAULT_PORT: u16 = 29600;
/// Slurm job steps spread over this many ports from the default, so that two on one host rarely collide.
const SLURM_PORTS: u64 = 2000;
/// The rank and world variables of torchrun, Open MPI and Slurm. Innermost first: each can run inside the next.
const LAUNCHERS: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

/// Which rank this process is, of how many, and where they meet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Membership {
    /// This process's rank.
    pub rank: Rank,
    /// The number of ranks, at most 4,096.
    pub world: usize,
    /// Where rank 0 listens. On rank 0's host, `0.0.0.0` stands for whichever address the other hosts use.
    pub master: SocketAddr,
    /// What tells this job from another of the same name, or of none, such as "Slurm step 71.0".
    run: Option<String>,
    needs_key: bool,
    /// What `braid launch` made for this launch alone.
    launch_key: Option<Secret>,
}

impl Membership {
    /// The values are checked when the group is joined.
    pub fn new(rank: Rank, world: usize, master: SocketAddr) -> Self {
        Self { rank, world, master, run: None, needs_key: true, launch_key: None }
    }

    /// Reads `BRAID_RANK`, `BRAID_WORLD` and `BRAID_MASTER`; what they leave open comes from torchrun, Open MPI or Slurm.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::from_vars(environment)
    }

    /// Like [`Membership::from_env`], with `lookup` in place of the environment.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, ConfigError> {
        let vars = Vars(&lookup);
        let launcher = LAUNCHERS.into_iter().find(|(rank, world)| vars.get(rank).and(vars.get(world)).is_some());
        let number = |own: &'static str, launchers: Option<&'static str>| {
            let name = launchers.filter(|_| vars.get(own).is_none()).unwrap_or(own);
            let hint = "set it, or start under torchrun, mpirun or srun";
            vars.parse(name, |text| text.parse().or(Err("expected a whole number")))?
                .ok_or(ConfigError::Missing { variable: own, hint })
        };
        let rank = Rank(number("BRAID_RANK", launcher.map(|names| names.0))?);
        let world = number("BRAID_WORLD", launcher.map(|names| names.1))?;
        let run = run(&vars, launcher.filter(|_| vars.get("BRAID_RANK").or(vars.get("BRAID_WORLD")).is_none()));
        let launch_key = vars.get("BRAID_LAUNCH_KEY").map(Secret);
        let membership = Self { run, launch_key, ..Self::new(rank, world, master(&vars)?) };
        membership.validate()?;
        Ok(membership)
    }

    /// The key with which the ranks meet.
    pub(crate) fn keyring(&self, config: &Config) -> Result<Keyring, ConfigError> {
        match &self.launch_key {
            Some(key) => Ok(Keyring::of_launch(key)),
            None if self.world == 1 || (!self.needs_key && config.key.is_none()) => Ok(Keyring::open()),
            None => Keyring::of(config),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if !(1..=MAX_WORLD).contains(&self.world) {
            return Err(invalid("BRAID_WORLD", self.world, format!("expected 1 to {MAX_WORLD} ranks")));
        }
        if self.rank.0 >= self.world {
            let reason = format!("a world of {} has ranks 0 to {}", self.world, self.world - 1);
            return Err(invalid("BRAID_RANK", self.rank, reason));
        }
        if self.master.port() == 0 {
            return Err(invalid("BRAID_MASTER", self.master, "the ranks cannot meet on port 0"));
        }
        Ok(())
    }
}

/// What braid's own crates ask of a [`Membership`]. The `braid` crate does not export it.
pub trait MembershipExt {
    /// Words for the job, which are the same on all its ranks, and differ from any other job's that can be told apart.
    fn describe_job(&self, config: &Config) -> String;

    /// For a program that carries no user data.
    fn without_key_file(self) -> Self;

    /// Tells the job from others by `run`, unless its launcher or its name does that.
    fn or_run(self, config: &Config, run: String) -> Self;
}

impl MembershipExt for Membership {
    fn describe_job(&self, config: &Config) -> String {
        let name = config.job.as_ref().map_or("a job with no name".into(), |name| format!("job \"{name}\""));
        let words = self.run.iter().fold(name, |name, run| format!("{name} ({run})"));
        if words.len() <= MAX_JOB {
            return words;
        }
        let digest: String = Sha256::digest(&words).iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{}~{digest}", &words[..words.floor_char_boundary(MAX_JOB - 1 - digest.len())])
    }

    fn without_key_file(self) -> Self {
        Self { needs_key: false, ..self }
    }

    fn or_run(self, config: &Config, run: String) -> Self {
        Self { run: self.run.or(config.job.is_none().then_some(run)), ..self }
    }
}

/// The id that the launcher which numbered the ranks gave them all. Two of its runs may have one master and one key.
fn run(vars: &Vars, launcher: Option<(&str, &str)>) -> Option<String> {
    match launcher.map(|names| names.0) {
        Some("SLURM_PROCID") => {
            Some(format!("Slurm step {}.{}", vars.get("SLURM_JOB_ID")?, vars.get("SLURM_STEP_ID")?))
        }
        Some("OMPI_COMM_WORLD_RANK") => Some(format!("mpirun {}", vars.get("PMIX_NAMESPACE")?)),
        _ => Some(format!("launch {}", vars.get("BRAID_LAUNCH_ID")?)),
    }
}

fn master(vars: &Vars) -> Result<SocketAddr, ConfigError> {
    if let Some(master) = vars.parse("BRAID_MASTER", parse_master)? {
        return Ok(master);
    }
    if let Some(ip) = vars.parse("MASTER_ADDR", resolve)? {
        // PyTorch's own store holds MASTER_PORT.
        let next = |text: &str| text.parse::<u16>().ok()?.checked_add(1);
        let port = vars.parse("MASTER_PORT", |text| next(text).ok_or("expected a port below 65535"))?;
        return Ok((ip, port.unwrap_or(DEFAULT_PORT)).into());
    }
    for name in ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"] {
        if let Some(ip) = vars.parse(name, |nodes| resolve(&first_host(nodes)))? {
            let id = |name| vars.get(name).and_then(|text| text.parse::<u32>().ok()).map_or(0, u64::from);
            let offset = (id("SLURM_JOB_ID") * 16 + id("SLURM_STEP_ID")) % SLURM_PORTS;
            return Ok((ip, DEFAULT_PORT + offset as u16).into());
        }
    }
    let on_this_host = vars.get("OMPI_COMM_WORLD_LOCAL_SIZE");
    if on_this_host.is_some() && on_this_host == vars.get("OMPI_COMM_WORLD_SIZE") {
        return Ok((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
    }
    let hint = "set it on every rank to HOST:PORT, a free TCP port on rank 0's host";
    Err(ConfigError::Missing { variable: "BRAID_MASTER", hint })
}

fn parse_master(text: &str) -> Result<SocketAddr, String> {
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    let parts = text.split_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = parts.ok_or("expected HOST:PORT, such as 10.0.0.1:29600 or [2001:db8::1]:29600")?;
    Ok(SocketAddr::new(resolve(host)?, port))
}

fn resolve(host: &str) -> Result<IpAddr, String> {
    // torchrun passes an IPv6 address on as it was given, with or without brackets.
    if let Ok(ip) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host).parse() {
        return Ok(ip);
    }
    let found = (host, 0).to_socket_addrs().map_err(|cause| format!("cannot resolve {host:?}: {cause}"))?;
    choose(host, found.map(|address| address.ip())).ok_or_else(|| format!("{host:?} has no address"))
}

/// Debian maps a host's own name to 127.0.1.1. That says "this host", not "keep to loopback", which `localhost` does.
fn choose(host: &str, found: impl Iterator<Item = IpAddr>) -> Option<IpAddr> {
    let ip = found.min_by_key(IpAddr::is_ipv6)?;
    let means_loopback = host.split('.').next().is_some_and(|label| label.eq_ignore_ascii_case("localhost"));
    Some(if ip.is_loopback() && !means_loopback { Ipv4Addr::UNSPECIFIED.into() } else { ip })
}

/// The first name in a Slurm host list: `gpu[03-05,09],cpu1` gives `gpu03`.
fn first_host(list: &str) -> String {
    let (mut host, mut in_brackets, mut past_first) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' => in_brackets = true,
            ']' => (in_brackets, past_first) = (false, false),
            ',' | '-' if in_brackets => past_first = true,
            ',' => break,
            _ if past_first => {}
            _ => host.push(character),
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup<'a>(vars: &'a [(&str, &str)]) -> impl Fn(&str) -> Option<String> + 'a {
        |name| vars.iter().find(|var| var.0 == name).map(|var| var.1.into())
    }

    fn read(vars: &[(&str, &str)]) -> String {
        match Membership::from_vars(lookup(vars)) {
            Ok(Membership { rank, world, master, .. }) => format!("{rank}/{world} {master}"),
            Err(error) => error.to_string(),
        }
    }

    const TORCHRUN: [(&str, &str); 4] =
        [("RANK", "5"), ("WORLD_SIZE", "8"), ("MASTER_ADDR", "127.0.0.9"), ("MASTER_PORT", "29500")];
    const SLURM: [(&str, &str); 4] =
        [("SLURM_PROCID", "1"), ("SLURM_NTASKS", "2"), ("SLURM_STEP_NODELIST", "127.0.0.[3-4]"), ("SLURM_JOB_ID", "7")];

    #[test]
    fn torchrun_ranks_meet_one_port_above_its_store() {
        assert_eq!(read(&TORCHRUN), "5/8 127.0.0.9:29501");
    }

    #[test]
    fn a_master_may_be_ipv6() {
        for given in
            [("MASTER_ADDR", "2001:db8::1"), ("MASTER_ADDR", "[2001:db8::1]"), ("BRAID_MASTER", "[2001:db8::1]:29501")]
        {
            assert_eq!(read(&[&[given][..], &TORCHRUN].concat()), "5/8 [2001:db8::1]:29501");
        }
        assert!(
            read(&[&[("BRAID_MASTER", "2001:db8::1:29501")][..], &TORCHRUN].concat()).contains("or [2001:db8::1]:")
        );
    }

    #[test]
    fn slurm_ranks_meet_on_the_first_node() {
        assert_eq!(read(&SLURM), "1/2 127.0.0.3:29712");
        assert_eq!(first_host("gpu-a[03-05,09],cpu1"), "gpu-a03");
        assert_eq!(first_host("r[1,2]n[07-08]"), "r1n07");
        assert_eq!(first_host("solo,other"), "solo");
    }

    #[test]
    fn open_mpi_needs_a_master_only_across_hosts() {
        let on_this_host = |count| {
            read(&[("OMPI_COMM_WORLD_RANK", "2"), ("OMPI_COMM_WORLD_SIZE", "4"), ("OMPI_COMM_WORLD_LOCAL_SIZE", count)])
        };
        assert_eq!(on_this_host("4"), "2/4 127.0.0.1:29600");
        assert!(on_this_host("2").starts_with("--master (BRAID_MASTER) is not set"));
    }

    #[test]
    fn braids_variables_beat_torchruns_which_beat_slurms() {
        assert_eq!(read(&[SLURM, TORCHRUN].concat()), "5/8 127.0.0.9:29501");
        let own = [("BRAID_RANK", "0"), ("BRAID_MASTER", "localhost:4000")];
        assert_eq!(read(&[&TORCHRUN[..], &own].concat()), "0/8 127.0.0.1:4000");
    }

    #[test]
    fn a_launchers_runs_are_told_apart_unless_the_ranks_were_numbered_by_hand() {
        let job = |vars: &[&[(&str, &str)]]| {
            let vars = vars.concat();
            Membership::from_vars(lookup(&vars)).unwrap().describe_job(&Config::from_vars(lookup(&vars)).unwrap())
        };
        let step = [("SLURM_STEP_ID", "3")];
        assert_eq!(job(&[&SLURM, &step, &[("BRAID_JOB", "gpt")]]), "job \"gpt\" (Slurm step 7.3)");
        assert_eq!(job(&[&SLURM, &step, &[("BRAID_RANK", "0")]]), "a job with no name");
        let mpirun = [("OMPI_COMM_WORLD_RANK", "0"), ("OMPI_COMM_WORLD_SIZE", "2"), ("PMIX_NAMESPACE", "91")];
        assert_eq!(job(&[&SLURM, &step, &mpirun]), "a job with no name (mpirun 91)");
        let long = |end: &str| job(&[&TORCHRUN, &[("BRAID_LAUNCH_ID", &("é".repeat(MAX_JOB) + end))]]);
        assert!(long("a") != long("b") && long("a").len() <= MAX_JOB);
    }

    #[test]
    fn impossible_memberships_are_refused() {
        let given =
            |rank, world, master| read(&[("BRAID_RANK", rank), ("BRAID_WORLD", world), ("BRAID_MASTER", master)]);
        assert!(given("2", "2", "127.0.0.1:1").contains("has ranks 0 to 1"));
        assert!(given("0", "0", "127.0.0.1:1").contains("1 to 4096"));
        assert!(given("0", "4097", "127.0.0.1:1").contains("1 to 4096"));
        assert!(given("-1", "2", "127.0.0.1:1").contains("whole number"));
        assert!(given("0", "2", "127.0.0.1").contains("HOST:PORT"));
        assert!(given("0", "2", "127.0.0.1:0").contains("port 0"));
        assert!(read(&[]).starts_with("--rank (BRAID_RANK) is not set"));
    }

    #[test]
    fn names_prefer_ipv4_and_a_hosts_own_name_means_every_interface() {
        let pick = |host, found: &[&str]| choose(host, found.iter().map(|ip| ip.parse().unwrap())).unwrap().to_string();
        assert_eq!(pick("node1", &["2001:db8::1", "192.0.2.1"]), "192.0.2.1");
        assert_eq!(pick("node1", &["127.0.1.1"]), "0.0.0.0");
        assert_eq!(pick("localhost", &["::1", "127.0.0.1"]), "127.0.0.1");
    }
}
