//! Connects every rank to every other. Rank 0 collects the ranks' addresses and hands them out; then each rank
//! dials those below it and accepts those above.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use braid_raw::other_job;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::socket::{Socket, Tuning};
use crate::options::Options;

const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// For the first try at a connection: many round trips of a data centre. Each further try has a quarter more.
const FIRST_PATIENCE: Duration = Duration::from_millis(30);
/// Holds the addresses of the largest world.
const MAX_MESSAGE: usize = 64 << 10;

/// Rank 0's answer to a [`Hello`]: every rank's address, or the other job that it is of.
type Welcome = std::result::Result<Vec<SocketAddr>, String>;

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    port: u16,
    /// The flags that all ranks must share.
    plan: String,
}

/// Returns `sockets` connections to each other rank, by rank.
pub fn connect_all(options: &Options, sockets: usize, tuning: Tuning) -> Result<Vec<Vec<Socket>>> {
    let Options { rank, world, .. } = *options;
    let plan = format!("{}, sockets {sockets}, balance {:?}", options.plan(), tuning.chunk);
    let deadline = Deadline(Instant::now() + options.join_timeout);
    let (listener, addresses) =
        if rank == 0 { lead(options, &plan, deadline)? } else { follow(options, plan, deadline)? };

    let mut mesh: Vec<Vec<Option<Socket>>> = (0..world).map(|_| (0..sockets).map(|_| None).collect()).collect();
    for (peer, &address) in addresses.iter().enumerate().take(rank) {
        for (index, slot) in mesh[peer].iter_mut().enumerate() {
            let stream = deadline.dial(address).with_context(|| format!("cannot reach rank {peer} at {address}"))?;
            write(&stream, &(options.job(), (rank, index)))?;
            *slot = Some(Socket::new(stream, peer, tuning)?);
        }
    }
    for _ in 0..(world - 1 - rank) * sockets {
        let (stream, (peer, index)): (_, (usize, usize)) =
            deadline.accept_member(&listener, &options.job()).context("not every higher rank connected")?;
        let slot = mesh.get_mut(peer).and_then(|slots| slots.get_mut(index));
        let slot = slot.filter(|slot| peer > rank && slot.is_none()).context("another job connected to this one")?;
        *slot = Some(Socket::new(stream, peer, tuning)?);
    }
    Ok(mesh.into_iter().map(|slots| slots.into_iter().flatten().collect()).collect())
}

fn lead(options: &Options, plan: &str, deadline: Deadline) -> Result<(TcpListener, Vec<SocketAddr>)> {
    let master = options.master;
    let listener = TcpListener::bind(master).with_context(|| format!("cannot listen on --master {master}"))?;
    let mut addresses = vec![None; options.world];
    addresses[0] = Some(master);
    let mut followers = Vec::new();
    while let Some(missing) = addresses.iter().position(Option::is_none) {
        let (stream, Hello { rank, port, plan: theirs }) = deadline
            .accept_member(&listener, &options.job())
            .with_context(|| format!("rank {missing} did not join"))?;
        ensure!(theirs == plan, "rank {rank} runs ({theirs}) but rank 0 runs ({plan}); give all ranks the same flags");
        let slot = addresses.get_mut(rank).filter(|slot| slot.is_none());
        *slot.with_context(|| format!("two processes have --rank {rank}"))? =
            Some(SocketAddr::new(stream.peer_addr()?.ip(), port));
        followers.push(stream);
    }
    let addresses: Vec<SocketAddr> = addresses.into_iter().flatten().collect();
    followers.iter().try_for_each(|stream| write(stream, &Welcome::Ok(addresses.clone())))?;
    Ok((listener, addresses))
}

fn follow(options: &Options, plan: String, deadline: Deadline) -> Result<(TcpListener, Vec<SocketAddr>)> {
    let master = options.master;
    let stream = deadline.dial(master).with_context(|| format!("cannot reach rank 0 at --master {master}"))?;
    let listener = TcpListener::bind((stream.local_addr()?.ip(), 0)).context("cannot listen")?;
    write(&stream, &(options.job(), Hello { rank: options.rank, port: listener.local_addr()?.port(), plan }))?;
    let welcome: Welcome = deadline.read(&stream).context("rank 0 did not start the job; see its output")?;
    let addresses = welcome.map_err(|theirs| anyhow!(other_job(master, &theirs, &options.job())))?;
    ensure!(addresses.len() == options.world, "rank 0 has another --world");
    Ok((listener, addresses))
}

fn write(mut stream: &TcpStream, message: &impl Serialize) -> Result<()> {
    let body = serde_json::to_vec(message)?;
    Ok(stream.write_all(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat())?)
}

#[derive(Clone, Copy)]
struct Deadline(Instant);

impl Deadline {
    fn left(self) -> Result<Duration> {
        let left = self.0.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), "--join-timeout passed");
        Ok(left)
    }

    /// Ranks start in any order, so a refusal only means "not yet". After silence, a new source port may find a path
    /// that works, where the kernel would keep trying the dead one.
    fn dial(self, address: SocketAddr) -> Result<TcpStream> {
        let mut patience = FIRST_PATIENCE;
        loop {
            match TcpStream::connect_timeout(&address, self.left()?.min(patience)) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => sleep(RETRY_PAUSE),
                Err(error) if error.kind() == ErrorKind::TimedOut => patience += patience / 4,
                other => return Ok(other?),
            }
        }
    }

    fn accept(self, listener: &TcpListener) -> Result<TcpStream> {
        listener.set_nonblocking(true)?;
        loop {
            match listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(self.left()?.min(RETRY_PAUSE)),
                other => return Ok(other?.0),
            }
        }
    }

    /// The next caller that is of `job`, and its first message. Another job's is told so. Any other is passed over, such
    /// as one that `dial` gave up on just as it was made.
    fn accept_member<T: DeserializeOwned>(self, listener: &TcpListener, job: &str) -> Result<(TcpStream, T)> {
        loop {
            let stream = self.accept(listener)?;
            match self.read::<(String, serde_json::Value)>(&stream) {
                Ok((theirs, message)) if theirs == job => return Ok((stream, serde_json::from_value(message)?)),
                Ok(_) => _ = write(&stream, &Welcome::Err(job.into())),
                Err(_) => _ = self.left()?,
            }
        }
    }

    fn read<T: DeserializeOwned>(self, mut stream: &TcpStream) -> Result<T> {
        let sender = stream.peer_addr()?;
        stream.set_read_timeout(Some(self.left()?))?;
        let mut len = [0; 4];
        stream.read_exact(&mut len).with_context(|| format!("no word from {sender}"))?;
        let len = u32::from_le_bytes(len) as usize;
        if len <= MAX_MESSAGE {
            let mut body = vec![0; len];
            stream.read_exact(&mut body).with_context(|| format!("no word from {sender}"))?;
            if let Ok(message) = serde_json::from_slice(&body) {
                return Ok(message);
            }
        }
        bail!("{sender} is not a rank of braid-peers tcp; choose another --master port")
    }
}
