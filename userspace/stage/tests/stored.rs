//! What release 0.1.0 left on disk must stay usable. It wrote everything in `stored/`, so never write that anew.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use braid::{Config, Endpoint, Group, LinkChoice, Rank};
use braid_stage::{CacheStats, Dataset, Progress, Receipt, broadcast};
use tempfile::{TempDir, tempdir};

fn copy_of(sample: &str) -> TempDir {
    let (scratch, sample) = (tempdir().unwrap(), format!("{}/tests/stored/{sample}", env!("CARGO_MANIFEST_DIR")));
    assert!(Command::new("cp").arg("-R").arg(sample).arg(scratch.path()).status().unwrap().success());
    scratch
}

fn config() -> Config {
    let mut config = Config::default();
    (config.ifname, config.link, config.paths) = (Some("lo".into()), LinkChoice::Udp, 2);
    config
}

#[test]
fn an_interrupted_copy_goes_on_from_its_whole_and_partial_files() {
    let scratch = copy_of("destination");
    let [source, destination] = ["source", "destination"].map(|name| scratch.path().join(name));
    let model: String = (1..=400).map(|line| format!("weights {line}\n")).collect();
    // With this, which the sample leaves out, the first batch ends 1,000 bytes into the model.
    let padding = vec![0; (1 << 20) - 1005];
    fs::create_dir_all(source.join("d")).unwrap();
    fs::copy(destination.join("d/config"), source.join("d/config")).unwrap();
    fs::write(source.join("a"), &padding).and(fs::write(source.join("model"), &model)).unwrap();

    let endpoints = [(); 2].map(|()| Arc::new(Endpoint::listen(&config()).unwrap()));
    let members = [0, 1].map(|rank| (Rank(rank), endpoints[rank].address()));
    let [first, second] = endpoints.map(|endpoint| Group::over(endpoint, &members).unwrap());
    let stage = |group| broadcast(group, &source, &destination, &Progress::default()).unwrap();
    let summary = std::thread::scope(|scope| {
        scope.spawn(|| stage(&second));
        stage(&first)
    });
    let bytes_received = (padding.len() + model.len() - 1000) as u64;
    assert_eq!(summary.receipts, Receipt { files_written: 2, files_skipped: 1, bytes_received, bytes_reused: 1005 });
    assert_eq!(
        ["d/config", "model"].map(|name| fs::read_to_string(destination.join(name)).unwrap()),
        ["done\n", &model]
    );
    assert!(!destination.join(".braid-stage").exists());
}

#[test]
fn a_cache_gives_its_files_and_blocks_without_a_server() {
    let scratch = copy_of("cache");
    let cache = scratch.path().join("cache");
    // They are kept as a list, since packaging tools fail on links that lead nowhere.
    for (name, target) in include_str!("stored/cache-links.txt").lines().filter_map(|line| line.split_once(' ')) {
        symlink(target, cache.join("braid-cache-1/entries").join(name)).unwrap();
    }
    let mut config = config();
    config.join_timeout = Duration::from_millis(100);
    // The address is part of each entry's name. Nothing is sent to it.
    let dataset = Dataset::open("127.0.0.1:29700", &cache, 1 << 20, UNIX_EPOCH, config).unwrap();
    assert_eq!(fs::read(dataset.file(Path::new("whole.txt"), &|| false).unwrap().path()).unwrap(), b"a whole file\n");
    let mut range = [0; 4];
    assert_eq!((dataset.read(Path::new("ranged.bin"), 7, &mut range, &|| false).unwrap(), &range), (3, b"789\0"));
    assert_eq!(dataset.stats(&|| false).unwrap(), CacheStats { cached_bytes: 8704, fetched_bytes: 23 });
}
