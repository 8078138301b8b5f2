//! The flags that every peer shares with `braid bench`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_raw::Case;

/// Every rank keeps a socket to every other, which past this outgrows the usual 1,024 descriptors.
const MAX_WORLD: usize = 1000;
/// A rank holds a few buffers of this size, and a typo should not exhaust the host's memory.
const MAX_SIZE: usize = 4 << 30;
/// Every iteration's time is kept, and sent to every rank.
const MAX_ITERS: usize = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Op {
    /// Round trips between ranks 2k and 2k+1
    Pingpong,
    /// Back-to-back messages from rank 2k to rank 2k+1
    Stream,
    /// A message from every other rank to rank 0
    Incast,
    /// The sum of every rank's f32 vector, on every rank
    Allreduce,
    /// An equal share of each rank's buffer to every rank
    Alltoall,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Op::Pingpong => "pingpong",
            Op::Stream => "stream",
            Op::Incast => "incast",
            Op::Allreduce => "allreduce",
            Op::Alltoall => "alltoall",
        }
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// What to measure
    pub op: Op,
    /// This process's number, from 0
    #[arg(long, env = "BRAID_RANK")]
    pub rank: usize,
    /// The number of ranks
    #[arg(long, env = "BRAID_WORLD")]
    pub world: usize,
    /// Where rank 0 listens
    #[arg(long, env = "BRAID_MASTER", value_name = "HOST:PORT", value_parser = parse_master)]
    pub master: SocketAddr,
    /// The job's name, the same on every rank; a rank with another is turned away
    #[arg(long, env = "BRAID_JOB", value_name = "NAME", default_value = "", hide_default_value = true)]
    job: String,
    /// What `braid launch` tells its launches apart by
    #[arg(long, env = "BRAID_LAUNCH_ID", hide = true)]
    launch_id: Option<String>,
    /// Sizes in bytes; K, M and G are powers of 1,024
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "8,4K,1M")]
    pub sizes: Vec<usize>,
    /// Timed iterations: one number for all sizes, or one for each
    #[arg(long, value_delimiter = ',', default_value = "20")]
    iters: Vec<usize>,
    /// Untimed iterations before them, likewise
    #[arg(long, value_delimiter = ',', default_value = "5")]
    warmup: Vec<usize>,
    /// Print one JSON object for each size
    #[arg(long)]
    pub json: bool,
    /// Give up when no byte has moved for this long
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "30")]
    pub peer_timeout: Duration,
    /// Give up when the ranks have not all joined after this long
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "60")]
    pub join_timeout: Duration,
}

impl Options {
    /// Refuses flags that are valid one by one but not together.
    pub fn validate(&self) -> Result<()> {
        let Options { op, rank, world, .. } = *self;
        ensure!((2..=MAX_WORLD).contains(&world), "--world is {world}; it must be from 2 to {MAX_WORLD}");
        ensure!(rank < world, "--rank is {rank}; with --world {world} it must be from 0 to {}", world - 1);
        for (flag, counts, least) in [("--iters", &self.iters, 1), ("--warmup", &self.warmup, 0)] {
            ensure!([1, self.sizes.len()].contains(&counts.len()), "give {flag} one number, or one for each size");
            for count in counts {
                ensure!(
                    (least..=MAX_ITERS).contains(count),
                    "{flag} is {count}; it must be from {least} to {MAX_ITERS}"
                );
            }
        }
        let in_pairs = matches!(op, Op::Pingpong | Op::Stream);
        ensure!(!in_pairs || world.is_multiple_of(2), "{} runs in pairs; give it an even --world", op.name());
        Ok(())
    }

    pub fn cases(&self) -> impl Iterator<Item = Case> {
        let counts = self.iters.iter().cycle().zip(self.warmup.iter().cycle());
        self.sizes.iter().zip(counts).map(|(&bytes, (&iters, &warmup))| Case { bytes, iters, warmup })
    }

    /// Words for the job, which all its ranks share.
    pub fn job(&self) -> String {
        self.launch_id.iter().fold(format!("job {:?}", self.job), |job, id| format!("{job} (launch {id})"))
    }

    /// The flags that all ranks must share.
    pub fn plan(&self) -> String {
        let Options { op, world, sizes, iters, warmup, .. } = self;
        format!("{}, world {world}, sizes {sizes:?}, iters {iters:?}, warmup {warmup:?}", op.name())
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    braid_text::parse::size(text, 0..=MAX_SIZE as u64).map(|bytes| bytes as usize)
}

/// IPv4 first, so that ranks agree on a name that has both.
fn parse_master(text: &str) -> Result<SocketAddr, String> {
    let addresses = text.to_socket_addrs().map_err(|error| error.to_string())?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the name has no address".into())
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    braid_text::parse::seconds(text, 0.001..=86_400.0)
}
