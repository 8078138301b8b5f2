//! How the two ranks agree on things.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{PAUSE, Seat};

/// What a rank of the job `ours` says when rank 0 turns it away.
pub fn other_job(master: SocketAddr, theirs: &str, ours: &str) -> String {
    let theirs = theirs.replace(char::is_control, "?");
    format!("rank 0 at {master} is of {theirs}, and this rank is of {ours}; give each job its own --master port")
}

/// A TCP connection between the ranks, for lines of JSON outside the timed part.
pub struct Control {
    stream: BufReader<TcpStream>,
    leads: bool,
}

impl Control {
    /// Holds the times of the most iterations that the flags allow.
    const MAX_LINE: u64 = 1 << 30;

    /// Rank 0 turns away a caller that is not of `job`, and waits on.
    pub(crate) fn connect(seat: &Seat, job: &str) -> Result<Self> {
        let (master, start) = (seat.master, Instant::now());
        let listener = (seat.rank == 0).then(|| TcpListener::bind(master)).transpose();
        let listener = listener.with_context(|| format!("cannot listen on --master {master}"))?;
        loop {
            let mut control = Self::meet(seat, listener.as_ref(), start)?;
            match control.swap(&job.to_owned()) {
                Ok(theirs) if theirs == job => return Ok(control),
                _ if control.leads => {}
                theirs => bail!(other_job(master, &theirs?, job)),
            }
        }
    }

    fn meet(seat: &Seat, listener: Option<&TcpListener>, start: Instant) -> Result<Self> {
        let (master, leads) = (seat.master, listener.is_some());
        let stream = loop {
            let left = seat.join_timeout.saturating_sub(start.elapsed());
            ensure!(!left.is_zero(), "rank {} was not at --master {master} within --join-timeout", seat.rank ^ 1);
            let attempt = match listener {
                Some(listener) => listener.set_nonblocking(true).and_then(|()| Ok(listener.accept()?.0)),
                None => TcpStream::connect_timeout(&master, left),
            };
            match attempt {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionRefused) => {
                    sleep(PAUSE)
                }
                result => break result.with_context(|| format!("cannot meet the other rank at --master {master}"))?,
            }
        };
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(seat.peer_timeout))?;
        stream.set_write_timeout(Some(seat.peer_timeout))?;
        Ok(Control { stream: BufReader::new(stream), leads })
    }

    /// Gives the other rank a value, and returns its own. Rank 1 speaks first.
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        const SILENT: &str = "no word from the other rank; see its output";
        let (ours, mut theirs) = (serde_json::to_string(ours)? + "\n", String::new());
        for speaking in [!self.leads, self.leads] {
            if speaking {
                self.stream.get_ref().write_all(ours.as_bytes()).context(SILENT)?;
            } else {
                ensure!((&mut self.stream).take(Self::MAX_LINE).read_line(&mut theirs).context(SILENT)? > 0, SILENT);
            }
        }
        serde_json::from_str(&theirs).context("the other end is not a raw benchmark; choose another --master port")
    }

    /// Whether the other rank has spoken, or gone.
    pub(crate) fn has_word(&mut self) -> Result<bool> {
        self.stream.get_ref().set_nonblocking(true)?;
        let silent = self.stream.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.stream.get_ref().set_nonblocking(false)?;
        Ok(!silent)
    }
}
