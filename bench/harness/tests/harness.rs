//! The harness as `cargo xtask bench` starts it. Nothing here depends on how fast anything is.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use braid_results::Run;

const VERSION_1: &str = include_str!("../../../userspace/results/tests/version-1.json");

fn harness(arguments: &str, out: &Path) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid-harness"));
    // So that `braid launch` makes no key file.
    command.env("XDG_CONFIG_HOME", "/dev/null");
    command.args(arguments.split_whitespace()).arg("--out").arg(out).output().unwrap()
}

/// A short comparison that must succeed.
fn compare(arguments: &str) -> Run {
    let braid = env::var_os("BRAID_TEST_PROGRAM").map(PathBuf::from).unwrap_or_else(|| {
        xtask::cargo::build(&["--package", "braid-cli", "--package", "braid-peers"])
            .unwrap()
            .path("braid")
            .unwrap()
            .into()
    });
    let (out, programs) = (tempfile::tempdir().unwrap(), braid.parent().unwrap().display());
    let output = harness(&format!("{arguments} --effort 1 --limit 300 --programs {programs}"), out.path());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    braid_results::parse_run(&fs::read_to_string(out.path().join("results.json")).unwrap()).unwrap()
}

fn carriers(run: &Run) -> Vec<String> {
    let most = |carriers: String| carriers.split(' ').next().unwrap().to_owned();
    let mut all: Vec<_> = run.best().iter().map(|it| format!("{} by {}", it.contender, most(it.carriers()))).collect();
    all.sort();
    all
}

#[test]
#[ignore = "needs root"]
fn every_round_on_the_pair_is_saved_with_its_link_and_a_missing_peer_is_named() {
    let run = compare("--suites pair --mtu 1500 --ops pingpong --sizes 64 --rounds 2 --only braid-udp,raw-xdp,tcp,mpi");
    assert_eq!(
        carriers(&run),
        ["braid-udp by udp", "mpi by tcp", "raw-xdp by xdp", "tcp by tcp"],
        "{:?}",
        run.absences
    );
    assert!(run.series.iter().all(|series| series.samples.len() == 2 && series.cpu_seconds_per_gigabyte() > Some(0.0)));

    let run = compare(
        "--suites fabric --faults slow --ops alltoall --sizes 64K --rounds 1 --only braid-udp,gloo --python /nonesuch",
    );
    assert!(run.series[0].samples[0].spine_bytes.iter().sum::<u64>() > 3 * (128 << 10));
    assert!(run.absences.iter().any(|it| it.contender == "gloo" && it.reason.starts_with("torch does not run")));
}

#[test]
fn a_host_list_runs_through_the_launcher() {
    let run = compare("--hosts localhost:2 --ops stream --sizes 4K --rounds 1 --only braid-auto,memcpy");
    assert_eq!(carriers(&run), ["braid-auto by shm", "memcpy by memcpy"]);
}

#[test]
fn saved_text_stays_text_in_every_report() {
    let out = tempfile::tempdir().unwrap();
    let mut run = braid_results::parse_run(VERSION_1).unwrap();
    let hostile = "\"><script>\u{1b}[2J";
    (run.machines[0].cpu, run.absences[0].reason) = (hostile.into(), hostile.into());
    run.networks.iter_mut().for_each(|network| network.description = hostile.into());
    run.series.iter_mut().for_each(|series| series.variant += hostile);
    let saved = out.path().join("saved.json");
    fs::write(&saved, serde_json::to_string(&run).unwrap()).unwrap();

    let output = harness(&format!("--report {}", saved.display()), out.path());
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("== Targets") && !text.contains('\u{1b}'), "{text}");
    for name in ["report.html", "headline.svg"] {
        let file = fs::read_to_string(out.path().join(name)).unwrap();
        assert!(
            file.contains("<polyline") && file.contains("<rect") && file.contains("&quot;&gt;&lt;script&gt;"),
            "{name}"
        );
        assert!(["<script", "NaN", "src=", "href="].iter().all(|word| !file.contains(word)), "{name}");
    }
}
