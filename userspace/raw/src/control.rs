//! How the two ranks agree on things, outside the timed part.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use braid_control::{Connection, Error, Protocol, Server};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Member, PAUSE};

/// A message holds the times of the most iterations that the flags allow.
const PROTOCOL: Protocol = Protocol { magic: *b"braid-rw", version: 1, max_request: 1 << 30, max_reply: 1 << 30 };

/// What a rank of the job `ours` says when rank 0 turns it away.
pub fn other_job(master: SocketAddr, theirs: &str, ours: &str) -> String {
    let theirs = braid_text::printable(theirs);
    format!("rank 0 at {master} is of {theirs}, and this rank is of {ours}; give each job its own --master port")
}

pub struct Control {
    connection: Connection,
    leads: bool,
    timeout: Duration,
}

impl Control {
    /// Rank 0 turns away a caller that is not of `job`, and waits on.
    pub(crate) fn connect(member: &Member, job: &str) -> Result<Self> {
        let (master, start, leads) = (member.master, Instant::now(), member.rank == 0);
        let server = leads.then(|| Server::bind(master, &PROTOCOL, &[])).transpose();
        let mut server = server.with_context(|| format!("cannot listen on --master {master}"))?;
        loop {
            let left = member.join_timeout.saturating_sub(start.elapsed());
            ensure!(!left.is_zero(), "rank {} was not at --master {master} within --join-timeout", member.rank ^ 1);
            let connection = match &mut server {
                Some(server) => accept(server, job, left)?,
                None => call(master, job, left)?,
            };
            if let Some(connection) = connection {
                return Ok(Self { connection, leads, timeout: member.peer_timeout });
            }
        }
    }

    /// Gives the other rank a value, and returns its own. Rank 1 speaks first.
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        let lost = |error| anyhow!("no word from the other rank, which {error}; see its output");
        let theirs = self.leads.then(|| self.connection.receive(self.timeout)).transpose().map_err(lost)?;
        self.connection.send(ours);
        self.connection.drain(self.timeout).map_err(lost)?;
        theirs.map_or_else(|| self.connection.receive(self.timeout), Ok).map_err(lost)
    }

    /// Whether the other rank has spoken, or gone.
    pub(crate) fn has_word(&self) -> bool {
        self.connection.is_readable()
    }
}

fn accept(server: &mut Server, job: &str, limit: Duration) -> Result<Option<Connection>> {
    server.wait(limit)?;
    while let Some((client, theirs)) = server.receive::<String>() {
        server.send(client.id, &job);
        if let Some(connection) = server.remove(client.id).filter(|_| theirs.is_ok_and(|theirs| theirs == job)) {
            return Ok(Some(connection));
        }
    }
    Ok(None)
}

fn call(master: SocketAddr, job: &str, limit: Duration) -> Result<Option<Connection>> {
    let answer = Connection::connect(master, &PROTOCOL, &[]).map_err(Error::from).and_then(|mut connection| {
        connection.send(&job);
        Ok((connection.receive::<String>(limit)?, connection))
    });
    match answer {
        Ok((theirs, connection)) if theirs == job => Ok(Some(connection)),
        Ok((theirs, _)) => bail!(other_job(master, &theirs, job)),
        Err(Error::Closed(_)) => {
            sleep(PAUSE);
            Ok(None)
        }
        Err(error) => bail!("what answers at --master {master} is not a raw benchmark: it {error}"),
    }
}
