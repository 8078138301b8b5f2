//! A connection's bytes, with no I/O.
//!
//! 1. Each end sends a greeting: the magic, its version, 1 or 0 for whether it has a key, and a 16-byte nonce.
//! 2. The client sends the first message of a Noise handshake for each of its two keys, or twice for its one. Both
//!    greetings are the prologue, so none can be replayed.
//! 3. The server answers the first that it has the key for. Otherwise it sends zeros, which give nothing away.
//! 4. A message is a line of JSON, in records of a big-endian 16-bit length and a Noise transport message.
//!
//! The first three steps are the same in every version, so that a mismatch is authenticated before a server believes it.

use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::{Builder, HandshakeState, TransportState};

use crate::{Error, Protocol};

/// Both ends are ephemeral, so a key that leaks later does not open what was recorded.
const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
const GREETING_LEN: usize = 26;
const TAG_LEN: usize = 16;
/// A public key and a tag.
const HANDSHAKE_LEN: usize = 32 + TAG_LEN;
const OFFERS: usize = 2;
const RECORD_MAX: usize = u16::MAX as usize - TAG_LEN;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Client,
    Server,
}

enum Stage {
    Greeting,
    /// The server waits for the client's offers.
    Offers {
        theirs: [u8; GREETING_LEN],
    },
    /// The client waits for the server's answer.
    Answer(Vec<HandshakeState>),
    Open(Box<TransportState>),
}

pub(crate) struct Session {
    protocol: &'static Protocol,
    role: Role,
    /// Without one, both ends use the empty key: anyone gets in, and what passes is still encrypted.
    keys: Vec<String>,
    greeting: [u8; GREETING_LEN],
    stage: Stage,
    /// Lines that wait for the handshake.
    queued: Vec<Vec<u8>>,
    /// The start of the peer's next message.
    line: Vec<u8>,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
}

impl Session {
    pub fn new(protocol: &'static Protocol, role: Role, keys: &[String], nonce: [u8; 16]) -> Self {
        let output = [&protocol.magic[..], &[protocol.version, u8::from(!keys.is_empty())], &nonce].concat();
        let greeting = output[..].try_into().expect("those are a greeting's parts");
        let keys = if keys.is_empty() { vec![String::new()] } else { keys.to_vec() };
        let (queued, line, input) = Default::default();
        Self { protocol, role, keys, greeting, stage: Stage::Greeting, queued, line, input, output }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    pub fn send(&mut self, message: &impl Serialize) {
        let mut line = serde_json::to_vec(message).expect("messages hold only what JSON can");
        line.push(b'\n');
        self.queued.push(line);
        self.encrypt_queued();
    }

    fn encrypt_queued(&mut self) {
        let Stage::Open(noise) = &mut self.stage else { return };
        for record in self.queued.iter().flat_map(|line| line.chunks(RECORD_MAX)) {
            let (at, len) = (self.output.len() + 2, record.len() + TAG_LEN);
            self.output.extend((len as u16).to_be_bytes());
            self.output.resize(at + len, 0);
            noise.write_message(record, &mut self.output[at..]).expect("a record fits its room");
        }
        self.queued.clear();
    }

    /// The next message, once `input` holds all of it. Whatever the outcome, there may be `output` to write.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        self.shake_hands()?;
        let Stage::Open(noise) = &mut self.stage else { return Ok(None) };
        let limit = if self.role == Role::Server { self.protocol.max_request } else { self.protocol.max_reply };
        while let Some((len, rest)) = self.input.split_first_chunk() {
            let (at, len) = (self.line.len(), usize::from(u16::from_be_bytes(*len)));
            if at + len > limit + 1 + TAG_LEN {
                return Err(Error::Foreign);
            }
            let Some(record) = rest.get(..len) else { break };
            self.line.resize(at + len, 0);
            let read = noise.read_message(record, &mut self.line[at..]).or(Err(Error::Foreign))?;
            self.line.truncate(at + read);
            self.input.drain(..2 + len);
            if read == 0 || self.line.ends_with(b"\n") {
                return serde_json::from_slice(&std::mem::take(&mut self.line)).map(Some).or(Err(Error::Foreign));
            }
        }
        Ok(None)
    }

    fn shake_hands(&mut self) -> Result<(), Error> {
        if let Stage::Greeting = self.stage {
            if self.input.iter().zip(&self.protocol.magic).any(|(got, expected)| got != expected) {
                return Err(Error::Foreign);
            }
            let Some(theirs) = take(&mut self.input) else { return Ok(()) };
            self.on_greeting(theirs)?;
        }
        let agreed = match &mut self.stage {
            &mut Stage::Offers { theirs } => {
                let Some(offers) = take::<{ OFFERS * HANDSHAKE_LEN }>(&mut self.input) else { return Ok(()) };
                self.on_offers(&theirs, &offers)?
            }
            Stage::Answer(offers) => {
                let Some(answer) = take::<HANDSHAKE_LEN>(&mut self.input) else { return Ok(()) };
                let agreed = offers.drain(..).find_map(|mut it| it.read_message(&answer, &mut []).ok().map(|_| it));
                agreed.ok_or(Error::WrongKey)?
            }
            _ => return Ok(()),
        };
        self.stage = Stage::Open(Box::new(agreed.into_transport_mode().expect("the handshake is over")));
        self.encrypt_queued();
        Ok(())
    }

    fn on_greeting(&mut self, theirs: [u8; GREETING_LEN]) -> Result<(), Error> {
        match (self.greeting[9], theirs[9]) {
            (_, 2..) => return Err(Error::Foreign),
            (0, 1) => return Err(Error::KeyRequired),
            (1, 0) => return Err(Error::Unkeyed),
            _ if self.role == Role::Server => self.stage = Stage::Offers { theirs },
            _ => {
                let mut offers: Vec<_> =
                    self.keys.iter().cycle().take(OFFERS).map(|key| self.begin(key, &theirs)).collect();
                offers.iter_mut().try_for_each(|offer| self.write_handshake(offer))?;
                self.stage = Stage::Answer(offers);
                // The offers go even so, for a server that tells its other clients of the mismatch.
                self.check_version(&theirs)?;
            }
        }
        Ok(())
    }

    fn on_offers(&mut self, theirs: &[u8; GREETING_LEN], offers: &[u8]) -> Result<HandshakeState, Error> {
        let mut pairs = offers.chunks(HANDSHAKE_LEN).flat_map(|offer| self.keys.iter().map(move |key| (offer, key)));
        let agreed = pairs.find_map(|(offer, key)| {
            let mut noise = self.begin(key, theirs);
            noise.read_message(offer, &mut []).ok().map(|_| noise)
        });
        let Some(mut noise) = agreed else {
            // A client of another version knows that already, and might take the zeros for another cause.
            if self.check_version(theirs).is_ok() {
                self.output.extend([0; HANDSHAKE_LEN]);
            }
            return Err(Error::WrongKey);
        };
        self.check_version(theirs)?;
        self.write_handshake(&mut noise).map(|()| noise)
    }

    fn check_version(&self, greeting: &[u8; GREETING_LEN]) -> Result<(), Error> {
        let (theirs, ours) = (greeting[8], self.protocol.version);
        if theirs == ours { Ok(()) } else { Err(Error::Version { theirs, ours }) }
    }

    fn begin(&self, key: &str, theirs: &[u8; GREETING_LEN]) -> HandshakeState {
        let hashed = digest(&SHA256, format!("braid control\n{key}").as_bytes());
        let secret = hashed.as_ref().try_into().expect("a digest has a key's length");
        let is_client = self.role == Role::Client;
        let prologue = if is_client { [self.greeting, *theirs] } else { [*theirs, self.greeting] };
        let noise = PATTERN.parse().and_then(|pattern| {
            let builder = Builder::new(pattern).psk(0, secret)?.prologue(prologue.as_flattened())?;
            if is_client { builder.build_initiator() } else { builder.build_responder() }
        });
        noise.expect("the pattern's algorithms are built in")
    }

    fn write_handshake(&mut self, noise: &mut HandshakeState) -> Result<(), Error> {
        let mut message = [0; HANDSHAKE_LEN];
        noise.write_message(&[], &mut message).or(Err(Error::Foreign))?;
        self.output.extend(message);
        Ok(())
    }
}

fn take<const N: usize>(input: &mut Vec<u8>) -> Option<[u8; N]> {
    let bytes = *input.first_chunk()?;
    input.drain(..N);
    Some(bytes)
}

/// Gives `bytes` to each end at each step of a handshake, and checks that they never pass for a message.
#[cfg(any(test, fuzzing))]
pub fn exercise(bytes: &[u8]) {
    const PROTOCOL: Protocol = Protocol { magic: *b"braid-te", version: 1, max_request: 64, max_reply: 1 << 20 };
    for steps in 0..4 {
        let mut ends = [Role::Client, Role::Server].map(|role| Session::new(&PROTOCOL, role, &["key".into()], [7; 16]));
        for _ in 0..steps {
            let [client, server] = &mut ends;
            server.input.append(&mut client.output);
            client.input.append(&mut server.output);
            ends.iter_mut().for_each(|end| assert!(matches!(end.receive::<()>(), Ok(None))));
        }
        for end in &mut ends {
            assert_eq!(end.is_open(), steps == 3 || (steps == 2 && end.role == Role::Server));
            end.input.extend(bytes);
            assert!(!matches!(end.receive::<serde_json::Value>(), Ok(Some(_))));
        }
    }
}
