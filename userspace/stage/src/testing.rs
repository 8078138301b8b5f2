//! What the tests share.

use std::fs;
use std::path::Path;

use braid::{Config, LinkChoice};

pub(crate) fn config() -> Config {
    let mut config = Config::default();
    (config.ifname, config.link, config.paths) = (Some("lo".into()), LinkChoice::Udp, 2);
    config.peer_timeout = std::time::Duration::from_secs(30);
    config.key = Some("the tests' key".into());
    config
}

pub(crate) fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn put(path: impl AsRef<Path>, bytes: &[u8]) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}
