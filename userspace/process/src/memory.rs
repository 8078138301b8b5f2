//! How much memory this process may use.

use std::fs;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};

/// The least of what the host has to spare, the limits of this process's control groups, and its `ulimit`s.
pub fn available_memory() -> u64 {
    let field = |file: &str, prefix: &str| {
        Some(fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(prefix))?.to_owned())
    };
    let kib =
        field("/proc/meminfo", "MemAvailable:").and_then(|text| text.replace("kB", "").trim().parse::<u64>().ok());
    let group = field("/proc/self/cgroup", "0::/").unwrap_or_default();
    let of_groups = Path::new(&group).ancestors().filter_map(|group| {
        fs::read_to_string(Path::new("/sys/fs/cgroup").join(group).join("memory.max")).ok()?.trim().parse().ok()
    });
    let own = [Resource::RLIMIT_AS, Resource::RLIMIT_DATA].into_iter().filter_map(|it| Some(getrlimit(it).ok()?.0));
    of_groups.chain(own).chain(kib.map(|kib| kib << 10)).fold(isize::MAX as u64, u64::min)
}
