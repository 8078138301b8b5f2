//! The parts of NVIDIA's real library that run without a GPU, on the plugin: its loader, its logger, its search for rings, and the adapters
//! through which it calls each version. They are not exported, so the driver is given their addresses.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::process::Command;

use braid_tests::Testbed;
use xtask::process::{Finished, output_of};

use crate::driver::{BRAID, DRIVER, PLUGIN, Pair, finish, isolated, with_two_nics};
use crate::nvidia::{NEWEST, OLDEST};
use crate::{VERSIONS, nvidia};

/// Gives a function's offset in `library`.
fn offsets(library: &Path) -> impl Fn(&str) -> String + use<> {
    let symbols = output_of(Command::new("nm").args(["--demangle", "--defined-only"]).arg(library), "").unwrap();
    move |function| {
        let is_it = |name: &str| name.starts_with(&format!("{function}(")) && name.ends_with(')');
        let offset =
            symbols.lines().find_map(|line| line.split_once(" t ").filter(|(_, name)| is_it(name))).map(|it| it.0);
        format!("0x{}", offset.unwrap_or_else(|| panic!("NCCL has no {function}")))
    }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn nccls_own_adapters_drive_every_version() {
    let library = nvidia::library(NEWEST);
    let (offset_of, _turn) = (offsets(&library), Testbed::loopback());
    for version in VERSIONS {
        let adapter = offset_of(&format!("getNcclNet_v{version}"));
        let adapted = || Pair::on_loopback(version).arg("--libnccl").arg(&library).arg("--adapter-at").arg(&adapter);
        let seen_by_nccl = adapted().properties();
        for (name, value) in Pair::on_loopback(version).properties() {
            assert_eq!(seen_by_nccl[&name], value, "{name} in version {version}");
        }
        adapted().passes(&["setup", "in-flight", "short", "grouped", "close-pending", "reload"]);
    }
}

/// Runs NCCL's loader in a shell that has evaluated what `braid` prints.
fn load_after_env(braid: &Path, version: &str) -> Finished {
    let library = &nvidia::library(version);
    let (offset_of, mut shell) = (offsets(library), isolated(Command::new("sh")));
    shell.args(["-c", r#"eval "$("$0" env)" && exec "$@""#]).args([braid, &DRIVER]).arg("--libnccl").arg(library);
    shell.arg("--init-at").arg(offset_of("ncclNetInit"));
    let (flag, function) =
        if version == OLDEST { ("--load-at", "ncclNetPluginInit") } else { ("--finalize-at", "ncclNetFinalize") };
    shell.arg(flag).arg(offset_of(function));
    shell.envs([("NCCL_DEBUG", "INFO"), ("BRAID_IFNAME", "lo"), ("BRAID_LINK", "udp")]);
    finish(shell.env_remove("LD_LIBRARY_PATH"))
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn nccls_own_loader_finds_initialises_and_reloads_the_plugin_after_braid_env() {
    let installed = tempfile::Builder::new().prefix("it's a $dir ").tempdir_in(BRAID.parent().unwrap()).unwrap();
    fs::hard_link(&*BRAID, installed.path().join("braid")).unwrap();
    fs::hard_link(&*PLUGIN, installed.path().join("libnccl-net-braid.so")).unwrap();
    for braid in [&BRAID, &installed.path().join("braid")] {
        let end = load_after_env(braid, NEWEST);
        assert!(end.status.success(), "{end:#?}");
        for line in ["Loaded net plugin braid (v12)", "NCCL INFO NET/braid: link udp", "Assigned NET plugin braid"] {
            assert_eq!(end.stdout.matches(line).count(), 2, "{line}:\n{}", end.stdout);
        }
    }
    let end = load_after_env(&installed.path().join("braid"), OLDEST);
    assert!(end.status.success() && end.stdout.contains("Using non-device net plugin"), "{end:#?}");
    assert_eq!(end.stdout.matches("NCCL INFO NET/braid: link udp").count(), 1, "{}", end.stdout);
}

/// Four GPUs with NVLink, two under each of two switches, and the plugin's devices under those in turn.
fn host(devices: &[HashMap<String, String>]) -> String {
    let pci = |bus: usize, class: &str, inside: &str| {
        format!(
            r#"<pci busid="0000:{bus:02x}:00.0" class="{class}" link_speed="16.0 GT/s PCIe" link_width="16">{inside}</pci>"#
        )
    };
    let links = r#"<nvlink target="0000:f0:00.0" count="12" tclass="0x068000"/>"#;
    let gpu = |rank: usize| {
        pci(0x20 + rank, "0x030200", &format!(r#"<gpu dev="{rank}" sm="80" rank="{rank}" gdr="1">{links}</gpu>"#))
    };
    let nic = |(dev, device): (usize, &HashMap<String, String>)| {
        let [name, speed, port, guid, comms] = ["name", "speed", "port", "guid", "maxComms"].map(|key| &device[key]);
        let net = format!(
            r#"name="{name}" dev="{dev}" speed="{speed}" port="{port}" guid="0x{guid}" maxconn="{comms}" gdr="0" rail="-1" plane="-1""#
        );
        pci(0x30 + dev, "0x020000", &format!("<nic><net {net}/></nic>"))
    };
    let switch = |index: usize| {
        let nics: String = devices.iter().enumerate().skip(index).step_by(2).map(nic).collect();
        pci(0x10 + index, "0x060400", &(gpu(2 * index) + &gpu(2 * index + 1) + &nics))
    };
    let cpu = r#"numaid="0" affinity="ff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85""#;
    format!(r#"<system version="1"><cpu {cpu}>{}{}</cpu></system>"#, switch(0), switch(1))
}

/// The devices by which NCCL's rings enter the host, and the GB/s that it plans for them in all.
fn search(version: &str, devices: &[HashMap<String, String>]) -> (BTreeSet<char>, f64) {
    let (library, file) = (nvidia::library(version), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, host(devices)).unwrap();
    let (offset_of, mut driver) = (offsets(&library), isolated(Command::new(&*DRIVER)));
    driver
        .arg("--libnccl")
        .arg(&library)
        .arg("--topology")
        .arg(file.path())
        .args((version == OLDEST).then_some("--abi=8"));
    for step in
        ["GetXmlFromFile", "GetSystemFromXml", "ComputePaths", "TrimSystem", "SearchInit", "Compute", "PrintGraph"]
    {
        driver.arg("--search-at").arg(offset_of(&format!("ncclTopo{step}")));
    }
    let end = finish(driver.envs([
        ("NCCL_DEBUG", "INFO"),
        ("NCCL_DEBUG_SUBSYS", "GRAPH"),
        ("NCCL_IGNORE_DISABLED_P2P", "2"),
    ]));
    assert!(end.status.success(), "{end:#?}");
    let (_, summary) = end.stdout.split_once("nChannels ").unwrap();
    let numbers: Vec<f64> = summary.split([',', ' ', '/']).filter_map(|word| word.parse().ok()).take(3).collect();
    let entries = summary.lines().filter_map(|line| line.split_once(" : NET/")?.1.split(' ').next()?.chars().last());
    (entries.collect(), numbers[0] * numbers[2])
}

#[test]
#[ignore = "needs root"]
fn nccls_own_search_spreads_its_rings_over_the_plugins_devices() {
    let testbed = with_two_nics();
    let pair = || Pair::across(&testbed, 12, "udp").env("NCCL_SOCKET_IFNAME", "eth").env("BRAID_SPEED", "100000");
    let devices = ["--dev=0", "--dev=1"].map(|dev| pair().arg(dev).properties());
    let mut twins = devices.clone();
    twins[1].insert("guid".into(), devices[0]["guid"].clone());
    for version in [OLDEST, NEWEST] {
        assert_eq!(search(version, &devices[..1]), (['0'].into(), 12.0), "{version}");
        assert_eq!(search(version, &devices), (['0', '1'].into(), 20.0), "{version}");
        assert_eq!(search(version, &twins).1, 12.0, "{version}");
    }
}
