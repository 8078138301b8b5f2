//! The parts of NVIDIA's real library that run without a GPU, on the plugin: its loader, its logger, and the adapters
//! through which it calls each version. They are not exported, so the driver is given their addresses.

use std::fs;
use std::path::Path;
use std::process::Command;

use braid_tests::Testbed;
use xtask::process::{Finished, output_of};

use crate::driver::{BRAID, DRIVER, PLUGIN, Pair, finish, isolated};
use crate::{VERSIONS, nvidia};

/// Gives a function's offset in `library`.
fn offsets(library: &Path) -> impl Fn(&str) -> String + use<> {
    let symbols = output_of(Command::new("nm").args(["--demangle", "--defined-only"]).arg(library), "").unwrap();
    move |function| {
        let offset = symbols.lines().find_map(|line| line.strip_suffix(&format!(" t {function}")));
        format!("0x{}", offset.unwrap_or_else(|| panic!("NCCL has no {function}")))
    }
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn nccls_own_adapters_drive_every_version() {
    let library = nvidia::library();
    let (offset_of, _turn) = (offsets(&library), Testbed::loopback());
    for version in VERSIONS {
        let adapter = offset_of(&format!("getNcclNet_v{version}(void*)"));
        let adapted = || Pair::on_loopback(version).arg("--libnccl").arg(&library).arg("--adapter-at").arg(&adapter);
        let seen_by_nccl = adapted().properties();
        for (name, value) in Pair::on_loopback(version).properties() {
            assert_eq!(seen_by_nccl[&name], value, "{name} in version {version}");
        }
        adapted().passes(&["setup", "in-flight", "short", "grouped", "close-pending", "reload"]);
    }
}

/// Runs NCCL's loader in a shell that has evaluated what `braid` prints.
fn load_after_env(braid: &Path, library: &Path) -> Finished {
    let (offset_of, mut shell) = (offsets(library), isolated(Command::new("sh")));
    shell.args(["-c", r#"eval "$("$0" env)" && exec "$@""#]).args([braid, &DRIVER]).arg("--libnccl").arg(library);
    shell.arg("--init-at").arg(offset_of("ncclNetInit(ncclComm*)"));
    shell.arg("--finalize-at").arg(offset_of("ncclNetFinalize(ncclComm*)"));
    shell.envs([("NCCL_DEBUG", "INFO"), ("BRAID_IFNAME", "lo"), ("BRAID_LINK", "udp")]);
    finish(shell.env_remove("LD_LIBRARY_PATH"))
}

#[test]
#[ignore = "needs NVIDIA's wheel"]
fn nccls_own_loader_finds_initialises_and_reloads_the_plugin_after_braid_env() {
    let library = nvidia::library();
    let installed = tempfile::Builder::new().prefix("it's a $dir ").tempdir_in(BRAID.parent().unwrap()).unwrap();
    fs::hard_link(&*BRAID, installed.path().join("braid")).unwrap();
    fs::hard_link(&*PLUGIN, installed.path().join("libnccl-net-braid.so")).unwrap();
    for braid in [&BRAID, &installed.path().join("braid")] {
        let end = load_after_env(braid, &library);
        assert!(end.status.success(), "{end:#?}");
        for line in ["Loaded net plugin braid (v12)", "NCCL INFO NET/braid: link udp", "Assigned NET plugin braid"] {
            assert_eq!(end.stdout.matches(line).count(), 2, "{line}:\n{}", end.stdout);
        }
    }
}
