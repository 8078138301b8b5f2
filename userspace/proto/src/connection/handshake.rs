//! Who a connection's two ends are, and the hellos by which they learn it.

use super::liveness::Liveness;
use super::{Connection, Context, State};
use crate::ids::Token;
use crate::key::Key;
use crate::limits::DATAGRAM_MIN;
use crate::policy::Policy;
pub(super) use crate::tuning::handshake::{HELLO_INTERVAL_MAX, HELLO_INTERVAL_MIN};
use crate::wire::{self, Hello, Writer};
use crate::{Address, Bond, Ecn, Event, Instant, Rail, Settings, Transmit};

#[derive(Debug)]
pub(crate) struct Handshake {
    pub peer: Address,
    /// The peer's NICs, as far as they are known.
    pub rails: Vec<Rail>,
    pub token: Token,
    /// Zero until the peer's hello arrives.
    pub peer_token: Token,
    /// What a datagram's header has for its lane.
    pub(super) lane: u8,
    /// How many both ends have.
    pub shards: u8,
    /// On a further shard, the first shard's connection that this one serves.
    serves: Option<Bond>,
    pub(super) hello_owed: bool,
    pub is_encrypted: bool,
    /// What the two public keys gave.
    agreed: Option<Key>,
}

impl Handshake {
    pub fn new(peer: Address, token: Token, serves: Option<Bond>, settings: &Settings) -> Self {
        let (rails, lane) = (peer.rails(), settings.shard << wire::SHARD_SHIFT);
        let is_encrypted = settings
            .encryption
            .covers(rails.iter().chain(&settings.further_rails).map(|rail| rail.ip).chain([settings.ip]));
        Self {
            is_encrypted,
            agreed: None,
            peer,
            rails,
            token,
            peer_token: Token(0),
            lane,
            shards: 1,
            serves,
            hello_owed: false,
        }
    }

    /// None unless both ends are known to have several shards.
    pub fn bond(&self) -> Option<Bond> {
        self.serves.or((self.shards > 1).then(|| Bond::of(self.token, self.peer_token)))
    }

    /// The cipher's key for one `epoch` of the packets that this end sends, or else receives. The tokens make it this
    /// connection's alone, since another between the same endpoints numbers its packets afresh.
    pub fn packet_key(&self, sending: bool, epoch: u64, context: &Context) -> Option<[u8; 32]> {
        let (own, peer) = ((context.address.identity.secret, self.token), (self.peer.identity.secret, self.peer_token));
        let ((from, from_token), (to, to_token)) = if sending { (own, peer) } else { (peer, own) };
        let numbers = [from_token.0, to_token.0, epoch].map(u64::to_le_bytes);
        let key = Key::of_endpoint(context.settings.key.as_ref(), &to);
        let agreed: [u8; 32] = self.agreed.as_ref()?.sign(b"braid agreed", &[]);
        Some(key.sign(b"braid packet", &[&agreed[..], &from, numbers.as_flattened()].concat()))
    }

    fn learn(&mut self, hello: &Hello, settings: &Settings) {
        self.peer_token = hello.token;
        self.rails.truncate(1);
        self.rails.extend(&hello.further_rails);
        if self.serves.is_none() {
            self.shards = hello.shards.min(settings.shards);
        }
    }
}

impl<P: Policy> Connection<P> {
    pub fn on_hello(&mut self, now: Instant, hello: &Hello, context: &mut Context) {
        if hello.echo == self.handshake.token {
            self.remind(now);
        }
        if self.is_closed() {
            return;
        }
        if self.handshake.peer_token == Token(0) {
            self.handshake.agreed = hello.exchange.and_then(|public| context.exchange.agree(public));
            self.handshake.is_encrypted |= hello.exchange.is_some();
            // A peer that did not mean to encrypt sends its key once it has this end's hello.
            if self.handshake.is_encrypted && self.handshake.agreed.is_none() {
                return;
            }
            context.encrypts |= self.handshake.is_encrypted;
            self.handshake.learn(hello, &context.settings);
            self.liveness.on_heard(now);
            let Settings { max_datagram, has_kernel_paths, ref further_rails, .. } = context.settings;
            let bulk_nics = if has_kernel_paths { 1 + further_rails.len().min(hello.further_rails.len()) } else { 0 };
            let growth = if self.handshake.is_encrypted { wire::SEAL_GROWTH } else { 0 };
            let datagram = (max_datagram.min(hello.max_datagram.into()) - growth).max(DATAGRAM_MIN);
            self.lane.open(datagram, hello.receive_buffer.into(), bulk_nics);
            self.messages.outbox.on_first_credit(hello.credit.into());
            for send in std::mem::take(&mut self.messages.held) {
                self.send(send, context);
            }
        }
        if hello.token == self.handshake.peer_token {
            self.handshake.hello_owed |= !hello.confirmed;
            if hello.echo == self.handshake.token {
                self.confirm(now, context);
            }
        }
    }

    #[inline]
    pub(super) fn confirm(&mut self, now: Instant, context: &mut Context) {
        if let State::Greeting { .. } = self.state {
            self.state = State::Open;
            self.liveness = Liveness::new(now);
            let (connection, shards) = (self.id, self.handshake.shards);
            context.events.extend(self.handshake.bond().map(|bond| Event::Bonded { connection, bond, shards }));
        }
    }

    pub(super) fn write_hello(&mut self, out: &mut Writer, context: &Context) -> Transmit {
        let (settings, handshake) = (&context.settings, &mut self.handshake);
        handshake.hello_owed = false;
        let hello = Hello {
            from: context.address,
            token: handshake.token,
            echo: handshake.peer_token,
            confirmed: !matches!(self.state, State::Greeting { .. }),
            shard: settings.shard,
            shards: settings.shards,
            bond: handshake.serves,
            max_datagram: settings.max_datagram as u16,
            credit: settings.eager_credit,
            receive_buffer: u32::try_from(settings.receive_buffer).unwrap_or(u32::MAX),
            serial: self.id.0,
            exchange: handshake.is_encrypted.then(|| context.exchange.public()),
            further_rails: settings.further_rails.clone(),
        };
        hello.write(out, &handshake.peer, settings.key.as_ref());
        Transmit {
            connection: self.id,
            path: self.lane.paths.any(),
            ecn: Ecn::NotCapable,
            class: self.lane.class,
            head: out.len(),
            payload: None,
            carried: false,
            write: None,
            socket: None,
        }
    }
}
