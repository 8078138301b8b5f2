//! The `packet` fuzz target: a peer that knows the token and sends anything.
//!
//! It uses only the public side of `braid-proto`, and builds its packets as `docs/internals/protocol.md` describes them.

mod driver;
mod frames;

use std::time::Duration;

use arbitrary::Arbitrary;
use braid_proto::policy::{Balancing, Congestion};
use braid_proto::wire::{self, VERSION};
use braid_proto::{Address, Arrival};

use crate::driver::{Driver, PEER_TIMEOUT};
use crate::frames::{Frame, Name, Size};

/// One run of the target.
#[derive(Arbitrary, Debug)]
pub struct Script {
    congestion: u8,
    balancing: u8,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// A packet with the right token and a fresh number.
    Packet {
        flags: u8,
        skip: u8,
        steered: bool,
        marked: bool,
        frames: Vec<Frame>,
    },
    /// The same with any number.
    Numbered(u64, Vec<Frame>),
    /// Packets of data that follow each other in number and offset, with nothing sent between them.
    Chunk {
        name: Name,
        total: Size,
        first_cut: u8,
        cuts: u8,
        packets: u8,
    },
    /// The peer's own hello, with these bytes changed.
    Hello(Vec<(u8, u8)>),
    Raw(Vec<u8>),
    AddressText(String),
    /// With the shards to divide it among.
    Send(Name, Size, u8),
    Recv(Name, Size),
    /// Lets two to the power of this many nanoseconds pass.
    Wait(u8),
    PollingGap(u8),
    Close,
}

impl Script {
    /// Panics if the transport does, breaks a promise to its driver, or leaves an operation unfinished.
    pub fn run(self) {
        let congestion = Congestion::ALL[usize::from(self.congestion) % Congestion::ALL.len()];
        let balancing = Balancing::ALL[usize::from(self.balancing) % Balancing::ALL.len()];
        let mut driver = Driver::established(congestion, balancing);
        let mut next_number = 0;
        for step in self.steps {
            step.apply(&mut driver, &mut next_number);
            driver.transmit();
        }
        driver.wait(PEER_TIMEOUT + Duration::from_secs(1));
        driver.assert_finished();
    }
}

impl Step {
    fn apply(self, driver: &mut Driver, next_number: &mut u64) {
        let span = |exponent: u8| Duration::from_nanos(1 << (exponent % 32));
        match self {
            Self::Packet { flags, skip, steered, marked, frames } => {
                let number = *next_number + u64::from(skip);
                *next_number = number + 1;
                let packet = packet(driver, flags, number, &frames);
                driver.receive(&packet, Arrival { steered, congestion_experienced: marked, placed: marked && steered });
            }
            Self::Numbered(number, frames) => driver.receive(&packet(driver, 1, number, &frames), Arrival::default()),
            Self::Chunk { name, total, first_cut, cuts, packets } => {
                for index in 0..packets % 32 {
                    let first_cut = first_cut.wrapping_add(index.wrapping_mul(cuts));
                    let data = Frame::Data { name, eager: false, total, first_cut, cuts };
                    driver.receive(&packet(driver, 0, *next_number, &[data]), Arrival::default());
                    *next_number += 1;
                }
            }
            Self::Hello(changes) => {
                let mut hello = driver.peer_hello.clone();
                changes.into_iter().for_each(|(at, byte)| hello[usize::from(at) % driver.peer_hello.len()] = byte);
                driver.receive(&hello, Arrival::default());
            }
            Self::Raw(bytes) => driver.receive(wire::verify(&bytes).unwrap_or(&bytes), Arrival::default()),
            Self::AddressText(text) => {
                if let Ok(address) = text.parse::<Address>() {
                    assert_eq!(address.to_string().parse(), Ok(address));
                }
            }
            Self::Send(name, len, shards) => driver.send(name.stream(), len.bytes(), shards.into()),
            Self::Recv(name, capacity) => driver.recv(name.stream(), capacity.bytes()),
            Self::Wait(exponent) => driver.wait(span(exponent)),
            Self::PollingGap(exponent) => driver.suspend(span(exponent)),
            Self::Close => driver.close(),
        }
    }
}

fn packet(driver: &Driver, flags: u8, number: u64, frames: &[Frame]) -> Vec<u8> {
    let mut packet = [&[VERSION, 0, flags, 0][..], &driver.token, &number.to_le_bytes()].concat();
    frames.iter().for_each(|frame| frame.write(&mut packet, driver.last_number));
    packet
}
