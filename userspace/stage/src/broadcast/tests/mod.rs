//! Ranks as threads on loopback. Kills and full disks need processes, and are in the command's tests.

mod damage;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use braid::Endpoint;
use tempfile::tempdir;

use super::offer::{BATCH, Header, Item};
use super::*;
use crate::digest::{digest, label};
use crate::testing::{config, noise, put};

fn groups(world: usize) -> Vec<Group> {
    let endpoints: Vec<_> = (0..world).map(|_| Arc::new(Endpoint::listen(&config()).unwrap())).collect();
    let members: Vec<_> = (0..).map(Rank).zip(endpoints.iter().map(|endpoint| endpoint.address())).collect();
    endpoints.into_iter().map(|endpoint| Group::over(endpoint, &members).unwrap()).collect()
}

/// Rank 0 gets the first path, and each further rank one of the others.
fn run(paths: &[&Path]) -> Vec<Result<Summary>> {
    thread::scope(|scope| {
        let start = |(group, &path)| scope.spawn(move || broadcast(&group, path, path, &Progress::default()));
        let ranks: Vec<_> = groups(paths.len()).into_iter().zip(paths).map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn succeed(paths: &[&Path]) -> Summary {
    run(paths).into_iter().map(Result::unwrap).next_back().unwrap()
}

fn assert_all_fail(paths: &[&Path], cause: &str) {
    for outcome in run(paths) {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// Each entry's mode, and each file's digest and time.
fn contents(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut found, mut directories) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(directory) = directories.pop() {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = fs::symlink_metadata(&path).unwrap();
            let file = metadata.is_file().then(|| (label(&fs::read(&path).unwrap()), metadata.modified().unwrap()));
            found.insert(path.strip_prefix(root).unwrap().into(), format!("{:o} {file:?}", metadata.mode()));
            directories.extend(metadata.is_dir().then_some(path));
        }
    }
    found
}

#[test]
fn a_tree_arrives_whole_and_a_second_run_sends_nothing() {
    let scratch = tempdir().unwrap();
    let [source, one, two] = ["source", "one", "deep/two"].map(|name| scratch.path().join(name));
    for (index, len) in [0, 1, BATCH - 1, BATCH, 2 * BATCH + 1].into_iter().enumerate() {
        put(source.join(format!("sizes/{index}")), &noise(len, index as u64));
    }
    // More than one offer can describe.
    (0..300).for_each(|index| put(source.join(format!("small/{index:0>220}")), &noise(100, index)));
    put(source.join(OsStr::from_bytes(b"\xff\n-odd")), b"odd");
    fs::create_dir_all(source.join("empty/too")).unwrap();
    fs::set_permissions(source.join("sizes/1"), Permissions::from_mode(0o511)).unwrap();

    let first = succeed(&[&source, &one, &two]);
    assert_eq!((first.files, first.bytes_sent, &first.chain[..]), (306, first.bytes, &[0, 1, 2][..]));
    assert_eq!((first.receipts.files_written, first.receipts.bytes_received), (612, 2 * first.bytes));
    assert_eq!([contents(&one), contents(&two)], [contents(&source), contents(&source)]);
    let second = succeed(&[&source, &one, &two]);
    assert_eq!((second.bytes_sent, second.receipts.files_written, second.receipts.files_skipped), (0, 0, 612));
}

#[test]
fn each_rank_gets_only_the_pieces_that_it_lacks() {
    let scratch = tempdir().unwrap();
    let [source, damaged, resumed, longer] = ["0", "1", "2", "3"].map(|name| scratch.path().join(name));
    let bytes = noise(4 * BATCH, 1);
    let flipped = |at: usize| [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();
    put(source.join("f"), &bytes);
    put(damaged.join("f"), &flipped(BATCH + 5));
    let modified = fs::metadata(source.join("f")).unwrap().modified().unwrap();
    File::open(damaged.join("f")).unwrap().set_modified(modified).unwrap();
    put(resumed.join(".braid-stage").join(label(b"f")), &flipped(0)[..3 * BATCH + 9]);
    put(longer.join("f"), &[&bytes[..], b"more"].concat());

    let summary = succeed(&[&source, &damaged, &resumed, &longer]);
    assert_eq!([summary.bytes_sent, summary.receipts.bytes_received], [3 * BATCH as u64; 2]);
    [damaged, resumed, longer].iter().for_each(|copy| assert_eq!(contents(copy), contents(&source)));
}

#[test]
fn a_lone_file_goes_where_cp_would_put_it() {
    let scratch = tempdir().unwrap();
    let [source, renamed, beside, made] =
        ["in/model", "renamed", "beside", "made/"].map(|name| scratch.path().join(name));
    put(&source, b"weights");
    succeed(&[&source, &renamed, &beside, &made, scratch.path()]);
    let names: Vec<_> = contents(scratch.path()).into_keys().collect();
    assert_eq!(names, ["beside", "in", "in/model", "made", "made/model", "model", "renamed"].map(PathBuf::from));
    assert_eq!(fs::read(renamed).unwrap(), b"weights");
    nix::unistd::mkfifo(&scratch.path().join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_all_fail(&[&source, &scratch.path().join("fifo")], "is not a regular file or a directory");
}

#[test]
fn a_destination_that_ranks_share_is_written_once_and_the_source_never() {
    let scratch = tempdir().unwrap();
    let [source, shared] = ["source", "shared"].map(|name| scratch.path().join(name));
    put(source.join("f"), b"once");
    let summary = succeed(&[&source, &shared, &source, &shared.join("../shared")]);
    assert_eq!((summary.chain.len(), summary.receipts.files_written, summary.receipts.files_skipped), (2, 1, 0));
    assert_eq!(contents(&shared), contents(&source));
    assert_all_fail(&[&source, &source.join("new/copy")], "is inside the source");
}

#[test]
fn links_in_the_source_become_copies_and_special_files_are_left_out() {
    let scratch = tempdir().unwrap();
    let [source, copy] = ["source", "copy"].map(|name| scratch.path().join(name));
    put(scratch.path().join("blobs/1"), b"blob");
    put(source.join(".braid-stage/format"), b"not ours to send");
    fs::set_permissions(scratch.path().join("blobs/1"), Permissions::from_mode(0o4755)).unwrap();
    symlink("../blobs/1", source.join("link")).unwrap();
    nix::unistd::mkfifo(&source.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_eq!(succeed(&[&source, &copy]).ignored, 2);
    assert_eq!((contents(&copy).len(), fs::symlink_metadata(copy.join("link")).unwrap().mode()), (1, 0o100755));

    for (target, cause) in [("nowhere", "cannot follow the link"), (".", "leads to a directory that holds it")] {
        symlink(target, source.join("bad")).unwrap();
        assert_all_fail(&[&source, &copy], cause);
        fs::remove_file(source.join("bad")).unwrap();
    }
}

#[test]
fn no_link_in_the_destination_leads_a_write_outside() {
    let scratch = tempdir().unwrap();
    let [source, copy, outside] = ["source", "copy", "outside"].map(|name| scratch.path().join(name));
    ["a", "b", "c", "d/kept"].iter().for_each(|name| put(source.join(name), b"new"));
    put(outside.join("kept"), b"old");
    let before = contents(&outside);
    fs::create_dir_all(&copy).unwrap();
    for name in [".braid-stage", "d"] {
        symlink(&outside, copy.join(name)).unwrap();
        assert_all_fail(&[&source, &copy], "is a link or a file, and a directory is due there");
        fs::remove_file(copy.join(name)).unwrap();
    }
    fs::create_dir(copy.join(".braid-stage")).unwrap();
    symlink(outside.join("kept"), copy.join("a")).unwrap();
    symlink(outside.join("kept"), copy.join(".braid-stage").join(label(b"b"))).unwrap();
    fs::hard_link(outside.join("kept"), copy.join(".braid-stage").join(label(b"c"))).unwrap();
    succeed(&[&source, &copy]);
    assert_eq!((contents(&outside), contents(&copy)), (before, contents(&source)));
}

#[test]
fn every_rank_is_told_what_stopped_one() {
    let scratch = tempdir().unwrap();
    let [source, one, two, three] = ["0", "1", "2", "3"].map(|name| scratch.path().join(name));
    let paths = [&*source, &one, &two, &three];
    assert_all_fail(&paths, "No such file or directory");
    put(source.join("f"), b"file");
    fs::create_dir_all(two.join("f")).unwrap();
    assert_all_fail(&paths, "is a directory, and a file is due there");
    put(two.join(".braid-stage/format"), b"braid-stage 2\n");
    assert_all_fail(&paths, "from another release of braid");
}

#[test]
fn a_destination_that_another_run_has_is_refused() {
    let scratch = tempdir().unwrap();
    let claim = |run| Destination::claim(scratch.path().into(), None, 0o755, run, std::time::Duration::ZERO);
    let first = claim(1).unwrap();
    assert!(claim(2).err().unwrap().to_string().contains("in use by another `braid stage`"));
    drop(first);
    assert!(claim(3).unwrap().is_some());
}

#[test]
fn a_file_that_changes_while_it_is_read_is_never_put_in_place() {
    let scratch = tempdir().unwrap();
    let (source, mut groups) = (scratch.path().join("f"), groups(2));
    File::create(&source).unwrap().set_len(64 * BATCH as u64).unwrap();
    let (follower, leader) = (groups.remove(1), groups.remove(0));
    thread::scope(|scope| {
        let leading = scope.spawn(|| broadcast(&leader, &source, &source, &Progress::default()));
        drop(tell(&follower, 0, &PROTOCOL).unwrap());
        let outline: Outline = hear(&follower, 0).unwrap();
        assert!(overlap::may_write(&follower, &scratch.path().join("copy"), None).unwrap());
        drop(tell(&follower, 0, &true).unwrap());
        // Rank 0 stops a window ahead, so the write is sure to come in the middle.
        let previous = Upstream(channel(&follower, 0).unwrap());
        let mut offer = previous.offer().unwrap().wait();
        File::options().write(true).open(&source).unwrap().write_all_at(b"late", 0).unwrap();
        let mut offered = 0;
        while offer.is_ok() {
            offered += BATCH as u64;
            previous.want(&vec![false]).unwrap();
            drop(previous.data(0).unwrap());
            offer = previous.offer().unwrap().wait();
        }
        assert!(offered < outline.bytes && offer.unwrap_err().to_string().contains("changed while it was read"));
        assert!(matches!(leading.join().unwrap(), Err(Error::Changed(_))));
    });
}

/// The error of a rank that is sent `offer` and `data` by a rank 0 that is not braid's own.
fn error_after(offer: &[u8], data: &[u8], destination: &Path) -> String {
    let groups = groups(2);
    let outline = Outline { run: 1, file: None, mode: 0o755, bytes: 4, surveys: false };
    drop(tell(&groups[0], 1, &outline).unwrap());
    drop(tell(&groups[0], 1, &overlap::Request::Proceed { is_source: false }).unwrap());
    drop(tell(&groups[0], 1, &Place { previous: 0, next: None }).unwrap());
    let next = Downstream(channel(&groups[0], 1).unwrap());
    next.offer(offer).unwrap();
    drop(next.data(braid::Region::copy_of(data).unwrap()));
    broadcast(&groups[1], destination, destination, &Progress::default()).unwrap_err().to_string()
}

#[test]
fn damaged_data_and_names_that_escape_are_refused() {
    let scratch = tempdir().unwrap();
    let header = Header { name: Name::new(b"xx/f").unwrap(), size: 4, mode: 0o644, modified: std::time::UNIX_EPOCH };
    let mut offer = Vec::new();
    [Item::File(header), Item::Piece { len: 4, digest: digest(b"good") }].iter().for_each(|it| it.encode(&mut offer));
    let cases = [(b"../f", b"good", "relative"), (b"//ff", b"good", "relative"), (b"file", b"evil", "arrived damaged")];
    for (name, data, cause) in cases {
        offer[3..7].copy_from_slice(name);
        let message = error_after(&offer, data, &scratch.path().join("copy"));
        assert!(message.contains(cause), "{message}");
        assert!(contents(scratch.path()).keys().all(|name| name == "copy" || name.starts_with("copy/.braid-stage")));
        fs::remove_dir_all(scratch.path().join("copy")).unwrap();
    }
}
