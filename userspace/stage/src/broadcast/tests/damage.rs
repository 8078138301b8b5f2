//! A copy never changes its source, and shows nobody more than they could see before.

use super::*;

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

fn directory(path: impl AsRef<Path>, mode: u32) {
    fs::create_dir_all(&path).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Each file holds its own name, and `a>b` is a link from `a` to `b`.
fn tree(entries: &[&str]) -> tempfile::TempDir {
    let scratch = tempdir().unwrap();
    for entry in entries {
        match entry.split_once('>').map(|(link, target)| (scratch.path().join(link), target)) {
            Some((link, target)) => fs::create_dir_all(link.parent().unwrap()).and(symlink(target, link)).unwrap(),
            None => put(scratch.path().join(entry), entry.as_bytes()),
        }
    }
    scratch
}

#[test]
fn a_copy_that_would_change_its_source_is_refused_before_any_rank_writes() {
    let (shared, inside) = ("which is part of the source", "is inside the source");
    for (entries, source, destination, cause) in [
        (&["n/data/f", "n/data/data/f"][..], "n/data", "n", shared),
        (&["n/a/b/f", "n/a/b/a/b/new"], "n/a/b", "n", shared),
        (&["n/data/f", "n/data/data/f", "in>n/data", "out>n"], "in", "out", shared),
        (&["in/f", "out/f", "in/g>../out/f"], "in", "out", shared),
        (&["in/f", "blob", "out/f>../blob", "in/g>../out/f"], "in", "out", shared),
        (&["in/d/f", "out/d/g", "in/e>../out/d"], "in", "out", shared),
        (&["n/data/way", "out/way>../n"], "out/way/data", "out", shared),
        (&["n/.braid-stage/in/f"], "n/.braid-stage/in", "n", shared),
        (&["in/f", "far/g", "in/d>../far"], "in", "far/copy", inside),
        (&["in/d/f", "out>in/d"], "in", "out/copy", inside),
        (&["in/f", "out/g"], "in", "out/new/../../in/copy", inside),
        (&["in/a", "in/d/f", "out/d>../in"], "in", "out", "no link in the destination is followed"),
    ] {
        let scratch = tree(entries);
        let before = contents(scratch.path());
        let [source, apart, destination] = [source, "apart", destination].map(|name| scratch.path().join(name));
        assert_all_fail(&[&source, &apart, &destination], cause);
        assert_eq!(contents(scratch.path()), before, "{entries:?}");
    }
}

#[test]
fn a_copy_beside_its_source_or_over_hard_links_to_it_leaves_it_as_it_was() {
    let scratch = tree(&["n/data/f", "n/data/d/g", "n/blob", "n/data/blob>../blob"]);
    let (source, destination) = (scratch.path().join("n/data"), scratch.path().join("n"));
    fs::hard_link(source.join("d/g"), destination.join("f")).unwrap();
    let before = contents(&source);
    succeed(&[&source, &destination]);
    assert_eq!(contents(&source), before);
    let read = |name| fs::read_to_string(destination.join(name)).unwrap();
    assert_eq!(["f", "d/g", "blob"].map(read), ["n/data/f", "n/data/d/g", "n/blob"]);
}

#[test]
fn an_overlap_is_found_among_more_directories_than_one_message_names() {
    let scratch = tree(&["n/z/f", "n/z/z/f"]);
    let (source, destination) = (scratch.path().join("n/z"), scratch.path().join("n"));
    for name in (0..600).map(|index| format!("{index:0>width$}", width = if index < 500 { 3 } else { 250 })) {
        [&source, &destination].iter().for_each(|root| fs::create_dir(root.join(&name)).unwrap());
    }
    assert_all_fail(&[&source, &destination], "has \"z\", which is part of the source");
}

#[test]
fn a_directory_that_is_there_gains_no_permission() {
    let scratch = tree(&["in/private/f", "in/secret/f", "out/private/other"]);
    let [source, copy] = ["in", "out"].map(|name| scratch.path().join(name));
    let cases = [("", 0o755, 0o700, 0o700), ("private", 0o755, 0o700, 0o700), ("secret", 0o700, 0o755, 0o700)];
    let cases = [&cases[..], &[("mixed", 0o705, 0o1750, 0o1700), ("closed", 0o755, 0o500, 0o500)]].concat();
    for &(name, sent, there, _) in &cases {
        directory(source.join(name), sent);
        directory(copy.join(name), there);
    }
    directory(source.join("new"), 0o777);
    succeed(&[&source, &copy]);
    cases.iter().for_each(|&(name, .., due)| assert_eq!(mode(copy.join(name)), due, "{name}"));
    assert_eq!(mode(copy.join("new")), 0o777);
}

#[test]
fn partial_files_are_private_even_in_a_directory_that_was_left_open() {
    let scratch = tempdir().unwrap();
    let partials = scratch.path().join(".braid-stage");
    let claim = |run| Destination::claim(scratch.path().into(), None, 0o755, run, std::time::Duration::ZERO);
    directory(&partials, 0o777);
    claim(1).unwrap().unwrap().partial(&Name::new(b"f").unwrap()).unwrap();
    assert_eq!([mode(&partials), mode(partials.join(label(b"f")))], [0o700, 0o600]);
    // Only root can give a directory away, and only root could then write to it.
    if std::os::unix::fs::chown(&partials, Some(65534), None).is_ok() {
        assert!(claim(2).err().unwrap().to_string().contains("belongs to another user"));
    }
}
