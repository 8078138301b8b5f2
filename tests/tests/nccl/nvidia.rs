//! NVIDIA's own wheels of NCCL, installed once into the user's cache.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use xtask::process::{find_program, output_of};

/// The last wheel with `nccl_net.h`, which declares version 8.
pub const WITH_HEADER: &str = "2.23.4";
/// A wheel whose library knows versions 8 to 12, and still has its debug information and local symbols.
pub const WITH_DEBUG_INFO: &str = "2.30.7";

/// The directory with the wheel's `include` and `lib`, or `None` if the test must be skipped.
pub fn wheel(version: &str) -> Option<PathBuf> {
    install(version).map_err(|why| skip(&why)).ok()
}

pub fn library() -> Option<PathBuf> {
    Some(wheel(WITH_DEBUG_INFO)?.join("lib/libnccl.so.2"))
}

pub fn has_gdb() -> bool {
    find_program("gdb").ok_or_else(|| skip("gdb is not installed")).is_ok()
}

fn skip(why: &str) {
    assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "{why}");
    eprintln!("skipped {}: {why}", std::thread::current().name().unwrap_or("a test"));
}

fn install(version: &str) -> Result<PathBuf, String> {
    let setting = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    let home = setting.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = home.ok_or("NCCL has nowhere to go; set XDG_CACHE_HOME")?.join("braid/nccl");
    fs::create_dir_all(&cache).unwrap();
    let turn = File::open(&cache).unwrap();
    turn.lock().unwrap();
    let installed = cache.join(version);
    if !installed.exists() {
        let unfinished = tempfile::tempdir_in(&cache).unwrap();
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir", "--only-binary=:all:", "--target"]);
        pip.arg(unfinished.path()).arg(format!("nvidia-nccl-cu12=={version}"));
        output_of(&mut pip, "").map_err(|error| format!("cannot install NCCL {version}: {error:#}"))?;
        if version == WITH_HEADER {
            fs::remove_dir_all(unfinished.path().join("nvidia/nccl/lib")).unwrap();
        }
        fs::rename(unfinished.path().join("nvidia/nccl"), &installed).unwrap();
    }
    Ok(installed)
}
