//! NVIDIA's own wheels of NCCL, installed once into the user's cache.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use xtask::process::output_of;

/// The first release that the plugin serves. Its `nccl_net.h` declares version 8.
pub const OLDEST: &str = "2.20.5";
pub const NEWEST: &str = "2.32.7";
/// A wheel whose library knows versions 8 to 12, and still has its debug information.
pub const WITH_DEBUG_INFO: &str = "2.30.7";

/// The directory with the wheel's `include` and `lib`.
pub fn wheel(version: &str) -> PathBuf {
    install(version).unwrap()
}

pub fn library(version: &str) -> PathBuf {
    wheel(version).join("lib/libnccl.so.2")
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
        fs::rename(unfinished.path().join("nvidia/nccl"), &installed).unwrap();
    }
    Ok(installed)
}
