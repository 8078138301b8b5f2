//! The lab in the real kernel, and the clean-up of the comparison that runs in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{self, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xtask::lab::{Fabric, Fault, Lab, Settings};
use xtask::process::{Background, POLL_INTERVAL, output_of};

const PATIENCE: Duration = Duration::from_secs(30);

/// Whether host 0 gets an answer from host 1 to a packet that may not be fragmented.
fn answers(lab: &Lab, packet_bytes: usize) -> bool {
    output_of(lab.command(0, "ip").unwrap().args(["route", "flush", "cache"]), "").unwrap();
    let arguments = format!("-c 1 -W 1 -M do -s {} {}", packet_bytes - 28, lab.address(1).unwrap());
    output_of(lab.command(0, "ping").unwrap().args(arguments.split(' ')), "").is_ok()
}

fn namespaces_starting(prefix: &str) -> usize {
    let names = fs::read_dir("/run/netns").unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with(prefix)).count()
}

#[test]
#[ignore = "needs root"]
fn a_lab_remembers_its_settings_and_goes_with_its_guard() {
    let fabric = Fabric { hosts: 3, spines: 2, mbit: 50, ..Fabric::default() };
    let lab = Lab::temporary(Settings { fabric: Some(fabric), ..Settings::fabric() }).unwrap();
    let prefix = format!("{}-", lab.name());
    assert_eq!(Lab::open(lab.name()).unwrap().settings(), lab.settings());
    assert!(Lab::create(lab.name(), Settings::pair()).is_err());
    assert_eq!(namespaces_starting(&prefix), 6 + 2 + 2);
    drop(lab);
    assert_eq!(namespaces_starting(&prefix), 0);
}

#[test]
#[ignore = "needs root"]
fn faults_stop_packets_until_healed() {
    let fabric = Fabric { spines: 1, ..Fabric::default() };
    let lab = Lab::temporary(Settings { fabric: Some(fabric), ..Settings::fabric() }).unwrap();
    let small_hop = |silent| Fault::Mtu { bytes: 1500, silent };
    for fault in [Fault::Loss { per_10000: 10_000 }, Fault::Blackhole { spine: 0 }, small_hop(false), small_hop(true)] {
        lab.inject(fault).unwrap();
        assert!(!answers(&lab, 1501), "{fault:?}");
        assert!(!matches!(fault, Fault::Mtu { .. }) || answers(&lab, 1500), "{fault:?}");
        lab.heal().unwrap();
        assert!(answers(&lab, 3498), "after {fault:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn ctrl_c_ends_the_comparisons_ranks_and_removes_its_lab() {
    // A rank that records its process id and never finishes.
    let rank = std::env::temp_dir().join(format!("braid-endless-rank-{}", process::id()));
    let started = rank.with_extension("started");
    // A child writes it: a descriptor open here could leak into another test's fork and make the script "busy".
    output_of(Command::new("tee").arg(&rank), "#!/bin/sh\necho $$ >> \"$0.started\"\nexec sleep 60\n").unwrap();
    fs::set_permissions(&rank, fs::Permissions::from_mode(0o755)).unwrap();

    let demo = Background::start(Command::new(env!("CARGO_BIN_EXE_xtask")).arg("demo").arg(&rank)).unwrap();
    let prefix = format!("braidtmp{}n", demo.id());
    let deadline = Instant::now() + PATIENCE;
    let ranks = || fs::read_to_string(&started).unwrap_or_default();
    while ranks().lines().count() < 4 && Instant::now() < deadline {
        sleep(POLL_INTERVAL);
    }
    let (ranks, namespaces) = (ranks(), namespaces_starting(&prefix));
    kill(Pid::from_raw(demo.id() as i32), Signal::SIGINT).unwrap();
    let end = demo.finish(Instant::now() + PATIENCE).unwrap();
    [rank, started].iter().try_for_each(fs::remove_file).unwrap();

    assert!(end.status.code() == Some(1) && end.stderr.contains("interrupted"), "{end:?}");
    assert_eq!((ranks.lines().count(), namespaces), (4, 10));
    assert_eq!(namespaces_starting(&prefix), 0);
    assert!(ranks.lines().all(|id| !Path::new("/proc").join(id).exists()));
}
