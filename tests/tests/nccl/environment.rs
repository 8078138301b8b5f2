//! `braid env`, wherever it is installed, as a shell evaluates it.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;
use xtask::process::Finished;

use crate::driver::{BRAID, PLUGIN, finish, isolated};

/// Every character that a shell would act on, and none that the dynamic loader or NCCL would.
const AWKWARD: &str = "a b'c\"d`id`$(id)$HOME\\*&|é\nf";

/// A copy of the command at `command`, with an empty file at each of `libraries`.
struct Install {
    root: PathBuf,
    command: PathBuf,
    _scratch: TempDir,
}

impl Install {
    fn new(directory: &str, command: &str, libraries: &[&str]) -> Install {
        let scratch = tempfile::tempdir_in(BRAID.parent().unwrap()).unwrap();
        let root = scratch.path().canonicalize().unwrap().join(directory);
        for file in libraries.iter().chain([&command]) {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        }
        libraries.iter().for_each(|library| fs::write(root.join(library), "").unwrap());
        fs::hard_link(&*BRAID, root.join(command)).unwrap();
        Install { command: root.join(command), root, _scratch: scratch }
    }

    fn path(&self, relative: &str) -> String {
        self.root.join(relative).to_str().unwrap().trim_end_matches('/').into()
    }

    /// The environment afterwards, and how the shell ended.
    fn eval(&self, flags: &[&str], before: &[(&str, &str)]) -> (HashMap<String, String>, Finished) {
        let mut shell = isolated(Command::new("sh"));
        shell.args(["-uc", r#"eval "$("$0" env "$@")"; env -0"#]).arg(&self.command).args(flags);
        let end = finish(shell.current_dir(&self.root).env_remove("LD_LIBRARY_PATH").envs(before.iter().copied()));
        let variables = end.stdout.split_terminator('\0').filter_map(|entry| entry.split_once('='));
        (variables.map(|(name, value)| (name.into(), value.into())).collect(), end)
    }
}

#[test]
fn a_wheels_plugin_is_loaded_by_name() {
    let wheel = Install::new(AWKWARD, "bin/braid", &["lib/libnccl-net-braid.so", "lib/librccl-net-braid.so"]);
    for flags in [&[][..], &["--rccl"]] {
        let (variables, _) = wheel.eval(flags, &[]);
        assert_eq!(
            ["NCCL_NET_PLUGIN", "NCCL_NET", "NCCL_DEBUG"].map(|name| &variables[name]),
            ["braid", "braid", "WARN"]
        );
        // An empty entry would add the working directory to the search.
        assert_eq!(variables["LD_LIBRARY_PATH"], wheel.path("lib"));
        assert!(!variables.contains_key("BRAID_NCCL_CUDA"));
    }
}

#[test]
fn what_the_user_had_set_is_kept() {
    let tarball = Install::new("braid", "braid", &["libnccl-net-braid.so"]);
    let before = [("LD_LIBRARY_PATH", "/opt/my lib"), ("NCCL_DEBUG", "INFO"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")];
    let (variables, _) = tarball.eval(&["--cuda", "--speed", "25000"], &before);
    assert_eq!(variables["LD_LIBRARY_PATH"], tarball.path("") + ":/opt/my lib");
    let names = ["NCCL_DEBUG", "CUDA_DEVICE_MAX_CONNECTIONS", "BRAID_NCCL_CUDA", "NCCL_NET_GDR_LEVEL", "BRAID_SPEED"];
    assert_eq!(names.map(|name| &variables[name]), ["INFO", "1", "1", "SYS", "25000"]);
}

#[test]
fn a_library_that_cannot_be_found_by_name_is_loaded_by_path() {
    let built = PLUGIN.file_name().unwrap().to_str().unwrap();
    for (directory, library, flags) in [
        (AWKWARD, built, &[][..]),
        ("tarball", "libnccl-net-braid.so", &["--rccl"]),
        ("a:b", "libnccl-net-braid.so", &[]),
        ("anywhere", "mine.so", &["--plugin", "mine.so"]),
    ] {
        let install = Install::new(directory, "braid", &[library]);
        let (variables, _) = install.eval(flags, &[]);
        assert_eq!(variables["NCCL_NET_PLUGIN"], install.path(library));
        assert!(!variables.contains_key("LD_LIBRARY_PATH"));
    }
}

#[test]
fn a_directory_with_other_libraries_is_kept_off_the_search_path() {
    let conda = Install::new("conda", "bin/braid", &["lib/libnccl-net-braid.so", "lib/libssl.so.3"]);
    let (variables, _) =
        conda.eval(&[], &["BRAID_SPEED", "BRAID_NCCL_CUDA", "BRAID_NCCL_PLUGIN"].map(|name| (name, "")));
    assert_eq!(variables["NCCL_NET_PLUGIN"], conda.path("lib/libnccl-net-braid.so"));
    assert!(!variables.contains_key("LD_LIBRARY_PATH"));
}

#[test]
fn when_the_command_fails_nccl_will_too() {
    for (directory, libraries, flags, cause) in [
        ("bare", &[][..], &[][..], "cargo build --release"),
        ("bare", &[], &["--plugin", "absent.so"], "absent.so"),
        ("a,b", &["libnccl_net_braid.so"], &[], "comma"),
        (&"long".repeat(60), &["libnccl_net_braid.so"], &[], "254 bytes"),
        ("fine", &["libnccl-net-braid.so"], &["--speed", "100G"], "--speed"),
        ("fine", &["libnccl-net-braid.so"], &["--rccl", "--cuda"], "NVIDIA"),
        ("$LIB", &["libnccl-net-braid.so"], &[], "expand"),
    ] {
        let (variables, end) = Install::new(directory, "braid", libraries).eval(flags, &[]);
        assert!(end.stderr.starts_with("error: ") && end.stderr.contains(cause), "{}", end.stderr);
        assert!(variables["NCCL_NET"] == "braid" && !variables.contains_key("NCCL_NET_PLUGIN"));
    }
}
