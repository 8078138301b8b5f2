//! A server and several clients on loopback. Each `Dataset` stands for a process, since they share only the cache.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::thread;
use std::time::Duration;

use tempfile::{TempDir, tempdir};

use super::message::BLOCK;
use super::*;
use crate::testing::{config, noise, put};

const NEVER: Interrupt = &|| false;
const B: usize = BLOCK as usize;
const AMPLE: u64 = 1 << 30;

struct Rig {
    server: Server,
    scratch: TempDir,
    opened: SystemTime,
}

impl Rig {
    /// Serves files called 0, 1 and so on, of these lengths.
    fn new(lens: &[usize]) -> Self {
        let scratch = tempdir().unwrap();
        let served = scratch.path().join("served");
        fs::create_dir(&served).unwrap();
        lens.iter().zip(0..).for_each(|(&len, index)| put(served.join(index.to_string()), &noise(len, index)));
        Self { server: Server::start(&served, "127.0.0.1:0", &config()).unwrap(), scratch, opened: SystemTime::now() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn open(&self, max_bytes: u64) -> Dataset {
        self.open_with(max_bytes, config())
    }

    fn open_with(&self, max_bytes: u64, config: Config) -> Dataset {
        Dataset::open(&self.server.address().to_string(), &self.path("cache"), max_bytes, self.opened, config).unwrap()
    }

    fn bytes_on_disk(&self) -> u64 {
        let entries = fs::read_dir(self.path("cache/braid-cache-1/entries")).unwrap();
        entries.map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
    }
}

fn whole(dataset: &Dataset, name: impl ToString) -> Result<Vec<u8>> {
    Ok(fs::read(dataset.file(name.to_string().as_ref(), NEVER)?.path()).unwrap())
}

fn range(dataset: &Dataset, name: &str, offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut buffer = vec![0; len];
    let len = dataset.read(name.as_ref(), offset as u64, &mut buffer, NEVER)?;
    Ok(buffer[..len].into())
}

fn fetched(dataset: &Dataset) -> u64 {
    dataset.stats(NEVER).unwrap().fetched_bytes
}

fn eventually(is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(45);
    while !is_so() {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn a_host_fetches_each_byte_once_and_its_second_epoch_asks_for_nothing() {
    let lens = [0, 1, B, 3 * B + 7, 20 * B];
    let rig = Rig::new(&lens);
    let epoch = || {
        thread::scope(|scope| {
            for worker in 0..4 {
                let dataset = rig.open(AMPLE);
                scope.spawn(move || {
                    for (index, len) in lens.into_iter().enumerate() {
                        let (bytes, start) = (noise(len, index as u64), len * worker / 4);
                        assert!(
                            range(&dataset, &index.to_string(), start, B).unwrap() == bytes[start..len.min(start + B)]
                        );
                        assert!(whole(&dataset, index).unwrap() == bytes);
                    }
                });
            }
        });
        rig.server.stats()
    };
    let first = epoch();
    let blocks: usize = lens.iter().map(|len| len.div_ceil(B)).sum();
    assert_eq!(
        (first.requests, fetched(&rig.open(AMPLE))),
        ((lens.len() + blocks) as u64, lens.iter().sum::<usize>() as u64)
    );
    let second = epoch();
    assert_eq!((second.requests, second.bytes_sent), (first.requests, first.bytes_sent));
}

#[test]
fn any_range_of_a_file_larger_than_the_cache_is_right() {
    let (len, max_bytes) = (9 * B + 3, 3 * BLOCK);
    let (rig, bytes, mut random) = (Rig::new(&[len]), noise(len, 0), fastrand::Rng::with_seed(1));
    let dataset = rig.open(max_bytes);
    let edges = [(0, 0), (0, len + 9), (B - 1, 2), (len - 1, 5), (len, 1), (usize::MAX, 9)];
    for (offset, count) in edges.into_iter().chain((0..12).map(|_| (random.usize(..len), random.usize(..2 * B)))) {
        assert!(
            range(&dataset, "0", offset, count).unwrap()
                == bytes[offset.min(len)..offset.saturating_add(count).min(len)]
        );
        assert!(rig.bytes_on_disk() <= max_bytes);
    }
    assert!(whole(&dataset, 0).unwrap_err().to_string().contains("raise max_bytes"));
}

#[test]
fn the_file_used_longest_ago_is_evicted_unless_it_is_held() {
    let rig = Rig::new(&[B; 5]);
    let (one, other) = (rig.open(3 * BLOCK + BLOCK / 2), rig.open(3 * BLOCK + BLOCK / 2));
    let held = one.file("0".as_ref(), NEVER).unwrap();
    [1, 2, 1, 3, 1].iter().for_each(|name| drop(whole(&other, name).unwrap()));
    assert_eq!((fetched(&other), fs::read(held.path()).unwrap() == noise(B, 0)), (4 * BLOCK, true));

    let _all = ["1", "3"].map(|name| one.file(name.as_ref(), NEVER).unwrap());
    let mut impatient = config();
    impatient.peer_timeout = Duration::from_millis(100);
    one.size("4".as_ref(), NEVER).unwrap();
    assert!(matches!(whole(&rig.open_with(3 * BLOCK + BLOCK / 2, impatient), 4), Err(Error::CacheFull(_))));
    drop(held);
    assert!(whole(&other, 4).unwrap() == noise(B, 4));
}

#[test]
fn workers_that_evict_each_others_files_read_only_right_bytes() {
    let rig = Rig::new(&[40_000; 12]);
    thread::scope(|scope| {
        for seed in 0..4 {
            let (dataset, mut random) = (rig.open(210_000), fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for index in (0..25).map(|_| random.u64(..12)) {
                    assert!(whole(&dataset, index).unwrap() == noise(40_000, index));
                }
            });
        }
    });
    assert!(rig.bytes_on_disk() <= 210_000);
}

#[test]
fn a_prefetch_runs_only_as_far_ahead_as_the_cache_has_room() {
    let rig = Rig::new(&[B; 16]);
    let dataset = rig.open(6 * BLOCK + BLOCK / 4);
    let part = |index: u64| (index % 2 == 1).then_some((5, 5));
    dataset.prefetch((0..16).map(|index| (index.to_string().into(), part(index)))).unwrap();
    eventually(|| fetched(&dataset) == 6 * BLOCK);
    for index in 0..16 {
        match part(index) {
            Some(_) => assert_eq!(range(&dataset, &index.to_string(), 5, 5).unwrap(), noise(B, index)[5..10]),
            None => assert!(whole(&dataset, index).unwrap() == noise(B, index)),
        }
    }
    eventually(|| dataset.prefetcher.is_idle());
    // A prefetch that ran on would fetch ten twice. The threads finish out of order, which can cost a few.
    assert!(fetched(&dataset) < 20 * BLOCK, "{}", fetched(&dataset) / BLOCK);
}

#[test]
fn a_read_ends_the_prefetch_of_a_range_that_reaches_the_end_of_its_file() {
    let rig = Rig::new(&[B; 2]);
    let dataset = rig.open(BLOCK + BLOCK / 2);
    dataset.size("0".as_ref(), NEVER).unwrap();
    // This leaves no room, so a prefetch ends only when its wish is dropped.
    let _held = dataset.file("1".as_ref(), NEVER).unwrap();
    for (offset, len) in [(0, BLOCK), (5, 2 * BLOCK)] {
        dataset.prefetch([("0".into(), Some((offset, len)))]).unwrap();
        assert!(matches!(dataset.read("0".as_ref(), offset, &mut vec![0; B], &|| true), Err(Error::Interrupted)));
        eventually(|| dataset.prefetcher.is_idle());
    }
}

#[test]
fn a_file_that_changes_never_gives_bytes_of_both_versions() {
    let mut rig = Rig::new(&[3 * B, 10]);
    let (old, new, before) = (noise(3 * B, 0), noise(3 * B, 9), rig.open(AMPLE));
    assert!(range(&before, "0", 0, B).unwrap() == old[..B]);
    whole(&before, 1).unwrap();
    put(rig.path("served/0"), &new);
    for dataset in [&before, &rig.open(AMPLE)] {
        assert!(matches!(range(dataset, "0", B - 1, 2), Err(Error::Outdated(_))));
        assert!(matches!(whole(dataset, 0), Err(Error::Outdated(_))));
    }

    rig.opened = SystemTime::now();
    let after = rig.open(AMPLE);
    assert!(range(&after, "0", 0, 3 * B).unwrap() == new);
    assert_eq!((whole(&after, 1).unwrap(), fetched(&after)), (noise(10, 1), 4 * BLOCK + 10));
    assert!(range(&before, "0", 0, B).unwrap() == old[..B]);
    assert!(matches!(range(&before, "0", B, 1), Err(Error::Outdated(_))));
}

#[test]
fn no_request_leaves_the_served_directory() {
    let rig = Rig::new(&[4]);
    put(rig.path("served-secret"), b"secret");
    put(rig.path("served/deep/x.tar.gz"), b"inside");
    symlink("../served-secret", rig.path("served/out")).unwrap();
    symlink(rig.path(""), rig.path("served/up")).unwrap();
    symlink(rig.path("served/deep/x.tar.gz"), rig.path("served/in")).unwrap();
    nix::unistd::mkfifo(&rig.path("served/fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let dataset = rig.open(AMPLE);
    let secret = rig.path("served-secret").display().to_string();
    let refused = [("out", "leads out"), ("up/served-secret", "leads out"), ("../served-secret", "relative")];
    let others = [(&*secret, "relative"), ("fifo", "not a regular"), ("deep", "not a regular"), ("0/1", "has no file")];
    for (name, cause) in refused.into_iter().chain(others) {
        let message = whole(&dataset, name).unwrap_err().to_string();
        assert!(message.contains(cause), "{name}: {message}");
    }
    assert_eq!(dataset.names(NEVER).unwrap(), ["0", "deep/x.tar.gz", "in"].map(PathBuf::from));
    assert_eq!(whole(&dataset, "in").unwrap(), b"inside");
    assert!(dataset.file("deep/x.tar.gz".as_ref(), NEVER).unwrap().path().to_str().unwrap().ends_with("-x.tar.gz"));
}

#[test]
fn a_server_answers_only_those_that_know_the_key() {
    let rig = Rig::new(&[4]);
    for (key, cause) in [(None, "requires a key"), (Some("wrong"), "has a different key")] {
        let mut config = config();
        (config.key, config.open) = (key.map(String::from), key.is_none());
        let error = whole(&rig.open_with(AMPLE, config_beside(&config)), 0).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("BRAID_KEY"), "{error}");
    }
    assert_eq!(rig.server.stats(), ServerStats::default());
    assert_eq!(whole(&rig.open_with(AMPLE, config_beside(&config())), 0).unwrap(), noise(4, 0));
}

#[test]
fn callers_that_prove_nothing_hear_only_a_greeting_and_keep_nobody_out() {
    let rig = Rig::new(&[4]);
    let call = || TcpStream::connect(rig.server.address()).unwrap();
    // Each greeting shows that the server has taken that connection.
    let greeted = |mut idler: TcpStream| idler.read_exact(&mut [0; 26]).map(|()| idler).unwrap();
    let _idlers: Vec<_> = (0..3).flat_map(|_| [(); 100].map(|()| call()).map(greeted)).collect();
    let (mut curious, mut heard) = (call(), Vec::new());
    curious.write_all(b"?").and_then(|()| curious.read_to_end(&mut heard)).unwrap();
    assert_eq!(heard.len(), 26);
    assert_eq!(whole(&rig.open(AMPLE), 0).unwrap(), noise(4, 0));
}

#[test]
fn an_open_server_is_read_only_by_a_client_that_is_open_too() {
    let (mut rig, mut open) = (Rig::new(&[4]), config());
    (open.key, open.open) = (None, true);
    rig.server = Server::start(&rig.path("served"), "127.0.0.1:0", &open).unwrap();
    assert!(whole(&rig.open(AMPLE), 0).unwrap_err().to_string().contains("has no key"));
    assert_eq!(whole(&rig.open_with(AMPLE, config_beside(&open)), 0).unwrap(), noise(4, 0));
}

#[test]
fn clients_find_the_server_again_when_it_opens_a_new_endpoint() {
    let mut rig = Rig::new(&[4; 4]);
    rig.server = Server::start_for(&rig.path("served"), "127.0.0.1:0", &config(), 3).unwrap();
    let datasets = [rig.open(AMPLE), rig.open(AMPLE), rig.open(AMPLE)];
    for (index, dataset) in (0..4).zip(datasets.iter().cycle()) {
        assert_eq!(whole(dataset, index).unwrap(), noise(4, index));
    }
    assert!(rig.server.stats().clients > 3);
}

#[test]
fn a_server_that_says_nothing_is_an_error_and_the_wait_for_it_can_be_interrupted() {
    let (scratch, mute) = (tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let open = |join_timeout| {
        let mut config = config();
        config.join_timeout = join_timeout;
        Dataset::open(&mute.local_addr().unwrap().to_string(), scratch.path(), AMPLE, SystemTime::now(), config)
            .unwrap()
    };
    assert!(whole(&open(Duration::from_millis(100)), 0).unwrap_err().to_string().contains("no answer from"));
    assert!(matches!(open(Duration::from_secs(600)).size("0".as_ref(), &|| true), Err(Error::Interrupted)));
}
