//! Debian's kernel, fetched once and kept, and the initramfs that boots it.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{admin_command, find_program, output_of};

/// Debian 12's kernel packages are this, a number, and the suffix. The `cloud` flavour has no 9p.
const PACKAGE: (&str, &str) = ("linux-image-6.1.0-", "-amd64");

/// What the guest needs in order to find its files and its NIC.
const BOOT_MODULES: [&str; 5] = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "virtio_net"];

/// An unpacked kernel package.
pub(super) struct Kernel {
    root: PathBuf,
    release: String,
}

fn cache() -> Result<PathBuf> {
    cache_under(env::var_os("XDG_CACHE_HOME"))
}

fn cache_under(setting: Option<OsString>) -> Result<PathBuf> {
    let home =
        setting.filter(|path| !path.is_empty()).map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(home.context("the guest's kernel has nowhere to go; set XDG_CACHE_HOME")?.join("braid/guest"))
}

fn newest_package() -> Result<String> {
    let (prefix, suffix) = PACKAGE;
    let names = output_of(Command::new("apt-cache").args(["pkgnames", prefix]), "").unwrap_or_default();
    let numbers = names.lines().filter_map(|name| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse::<u32>().ok());
    let newest = numbers.max().with_context(|| {
        format!(
            "apt knows no {prefix}*{suffix}; on Debian 12 run apt-get update, and elsewhere put that package in {}",
            cache().unwrap_or_default().join("kernel.deb").display()
        )
    })?;
    Ok(format!("{prefix}{newest}{suffix}"))
}

impl Kernel {
    /// Says why `get` cannot work, if that is known beforehand.
    pub fn check_available() -> Result<()> {
        let is_kept = |name| cache().is_ok_and(|cache| cache.join(name).exists());
        if is_kept("kernel") || is_kept("kernel.deb") { Ok(()) } else { newest_package().map(drop) }
    }

    /// Unpacks the package into the cache, unless it is there. Nothing is installed on this machine.
    pub fn get() -> Result<Kernel> {
        let cache = cache()?;
        fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
        let turn = File::open(&cache)?;
        turn.lock()?;
        let root = cache.join("kernel");
        if !root.exists() {
            // Under another name until it is whole.
            let partial = cache.join("partial");
            let _ = fs::remove_dir_all(&partial);
            fs::create_dir(&partial)?;
            let mut package = cache.join("kernel.deb");
            if !package.exists() {
                output_of(Command::new("apt-get").args(["download", &newest_package()?]).current_dir(&partial), "")?;
                package = only_entry(&partial)?;
            }
            let unpacked = Kernel::unpack(&package, partial.join("kernel"))?;
            fs::rename(unpacked.root, &root)?;
            fs::remove_dir_all(&partial)?;
        }
        Kernel::at(root)
    }

    fn unpack(package: &Path, root: PathBuf) -> Result<Kernel> {
        output_of(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&root), "")?;
        let kernel = Kernel::at(root)?;
        output_of(admin_command("depmod").arg("--basedir").arg(&kernel.root).arg(&kernel.release), "")?;
        Ok(kernel)
    }

    fn at(root: PathBuf) -> Result<Kernel> {
        let modules = only_entry(&root.join("lib/modules"))?;
        Ok(Kernel { root, release: modules.file_name().unwrap_or_default().to_string_lossy().into_owned() })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// Makes an initramfs in `directory` that holds `init`, busybox, and the modules in the order in which they load.
    pub fn initramfs(&self, directory: &Path, modules: &[&str], init: &str) -> Result<PathBuf> {
        let tree = directory.join("initramfs");
        fs::create_dir_all(tree.join("modules"))?;
        fs::copy(find_program("busybox").context("busybox is missing")?, tree.join("busybox"))?;
        fs::write(tree.join("init"), init)?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
        for (number, file) in self.module_files(modules)?.iter().enumerate() {
            fs::copy(file, tree.join(format!("modules/{number:03}.ko")))?;
        }
        let pack = "./busybox find . | ./busybox cpio -o -H newc > ../initramfs.cpio";
        output_of(Command::new("sh").args(["-ec", pack]).current_dir(&tree), "")?;
        Ok(directory.join("initramfs.cpio"))
    }

    fn module_files(&self, modules: &[&str]) -> Result<Vec<String>> {
        let mut modprobe = admin_command("modprobe");
        // This machine's own configuration is not the guest's.
        modprobe.args(["--config=/dev/null", "--show-depends", "--all", "--set-version", &self.release]);
        modprobe.arg("--dirname").arg(&self.root).args(BOOT_MODULES).args(modules);
        let mut files = Vec::new();
        for file in output_of(&mut modprobe, "")?.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = file.trim().to_owned();
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn only_entry(directory: &Path) -> Result<PathBuf> {
    let entries = fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    ensure!(paths.len() == 1, "{} should hold one entry; remove the guest's cache", directory.display());
    Ok(paths.remove(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_cache_variable_counts_as_unset() {
        assert_eq!(cache_under(Some("".into())).ok(), cache_under(None).ok());
    }
}
