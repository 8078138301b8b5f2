//! Two agents on loopback.

use std::time::Duration;

use braid::{Config, Endpoint, LinkChoice, Region};
use braid_remote::{Access, Agent, Descriptor, Error, Memory};

const PATIENCE: Duration = Duration::from_secs(120);

/// The first has connected to the second.
fn agents(link: LinkChoice) -> [Agent; 2] {
    let mut config = Config::default();
    (config.ifname, config.link) = (Some("lo".into()), link);
    let agents = [0; 2].map(|_| Agent::start(Endpoint::listen(&config).unwrap()).unwrap());
    agents[0].connect(&agents[1].address()).unwrap();
    agents
}

fn noise(agent: &Agent, len: usize) -> Memory {
    let mut region = Region::zeroed(len).unwrap();
    fastrand::Rng::with_seed(len as u64).fill(&mut region);
    agent.register(region)
}

fn contents(memory: &Memory) -> Vec<u8> {
    memory.view(0..memory.size()).unwrap().to_vec().unwrap()
}

#[test]
fn thousands_of_scattered_blocks_go_and_come_back_on_every_link_before_their_notification() {
    for link in [LinkChoice::Auto, LinkChoice::Udp, LinkChoice::Tcp] {
        let ([client, server], mut random) = (agents(link), fastrand::Rng::with_seed(1));
        let lens: Vec<usize> = (0..3000).map(|at| if at % 500 == 0 { 300_000 } else { random.usize(..3000) }).collect();
        let total = lens.iter().sum();
        let (source, back) = (noise(&client, total), client.register(Region::zeroed(total).unwrap()));
        let cache = server.register(Region::zeroed(total).unwrap());
        let remote = Descriptor::from_bytes(&cache.grant(0..total, Access::ReadWrite).unwrap().to_bytes()).unwrap();
        let ranges: Vec<_> = lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end)).collect();
        let mirrored = |memory: &Memory| -> Vec<_> {
            ranges
                .iter()
                .map(|it| (memory.view(it.clone()).unwrap(), remote.slice(total - it.end..total).unwrap()))
                .collect()
        };
        let writing = client.write(&mirrored(&source), b"written").unwrap();
        let [notification] = &server.notifications(PATIENCE)[..] else { panic!("one was sent") };
        assert_eq!((notification.peer, &notification.payload[..]), (client.id(), &b"written"[..]));
        let sent = contents(&source);
        assert!(contents(&cache).iter().eq(ranges.iter().rev().flat_map(|range| &sent[range.clone()])));
        writing.wait().unwrap();
        client.read(&mirrored(&back), b"").unwrap().wait().unwrap();
        assert!(contents(&back) == sent && server.notifications(Duration::ZERO).is_empty());
    }
}

#[test]
fn a_peer_reaches_only_what_it_was_given_and_a_refused_batch_moves_nothing() {
    let [client, server] = agents(LinkChoice::Udp);
    let (own, theirs) = (noise(&client, 100), noise(&server, 400));
    let grant = |access| theirs.grant(100..200, access).unwrap();
    let (before, view, good, withdrawn) =
        ([&own, &theirs].map(contents), own.view(0..100).unwrap(), grant(Access::ReadWrite), grant(Access::ReadWrite));
    theirs.withdraw(&withdrawn);
    // Its key, and then its offset.
    let altered = |at: usize| {
        Descriptor::from_bytes(
            &good
                .to_bytes()
                .into_iter()
                .enumerate()
                .map(|(index, byte)| byte ^ u8::from(index == at))
                .collect::<Vec<_>>(),
        )
        .unwrap()
    };
    for (writes, bad, why) in [
        (true, grant(Access::Read), "may only be read"),
        (false, grant(Access::Write), "may only be written"),
        (true, withdrawn, "was withdrawn"),
        (false, altered(10), "never given"),
        (true, altered(26), "outside what was granted"),
        (false, altered(33), "outside what was granted"),
    ] {
        let blocks = [(view.clone(), good), (view.clone(), bad)];
        let error = if writes { client.write(&blocks, b"x") } else { client.read(&blocks, b"x") }
            .unwrap()
            .wait()
            .unwrap_err()
            .to_string();
        assert!(error.contains("block 1 of the batch") && error.contains(why), "{error}");
    }
    assert!([&own, &theirs].map(contents) == before && server.notifications(Duration::ZERO).is_empty());
    assert!(matches!(client.write(&[(view.clone(), good.slice(0..99).unwrap())], b""), Err(Error::Invalid(_))));
    assert!(matches!(server.notify(client.id(), b"x"), Err(Error::Invalid(_))));
    client.write(&[(view, good)], b"").unwrap().wait().unwrap();
    assert_eq!(contents(&theirs)[100..200], before[0]);
}

#[test]
fn nothing_lands_after_a_withdrawal_in_the_middle_of_a_batch() {
    let [client, server] = agents(LinkChoice::Udp);
    let (source, cache) = (noise(&client, 1 << 20), server.register(Region::zeroed(1 << 20).unwrap()));
    let remote = cache.grant(0..1 << 20, Access::Write).unwrap();
    let batch = client.write(&vec![(source.view(0..1 << 20).unwrap(), remote); 20_000], b"").unwrap();
    while cache.view(0..8).unwrap().to_vec().unwrap() == [0; 8] {
        assert!(batch.wait_for(Duration::from_millis(1)).is_none());
    }
    cache.withdraw(&remote);
    cache.view(0..1 << 20).unwrap().copy_from(&vec![0; 1 << 20]).unwrap();
    assert!(batch.wait().unwrap_err().to_string().contains("withdrawn meanwhile"));
    assert!(contents(&cache).iter().all(|&byte| byte == 0));
}

#[test]
fn a_peer_that_has_gone_is_an_error() {
    let [client, server] = agents(LinkChoice::Udp);
    let peer = server.id();
    client.notify(peer, b"hello").unwrap().wait().unwrap();
    drop(server);
    assert!(client.notify(peer, b"hello").and_then(|batch| batch.wait()).is_err());
}

#[test]
fn any_bytes_are_a_descriptor_or_refused() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let bytes: Vec<u8> =
            (0..random.usize(40..44)).map(|at| if at < 2 { random.u8(..2) } else { random.u8(..) }).collect();
        if let Ok(descriptor) = Descriptor::from_bytes(&bytes) {
            assert!(descriptor.to_bytes() == bytes && descriptor.slice(descriptor.size()..descriptor.size()).is_ok());
        }
    }
}
