//! Debian's kernels, fetched once and kept, and the initramfs that boots it.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::{admin_command, find_program, output_of};

/// Debian 12's kernel packages are this, a number, and the suffix. The `cloud` flavour has no 9p.
const PACKAGE: (&str, &str) = ("linux-image-6.1.0-", "-amd64");

/// The suite with recent kernels, and the keys that sign it.
const BACKPORTS: &str = "trixie-backports";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Linux {
    /// 6.1, the oldest that braid supports.
    #[default]
    Oldest,
    /// The newest in Debian's backports. Its virtio-net has zero-copy AF_XDP.
    Recent,
}

impl Linux {
    fn directory(self) -> &'static str {
        if self == Self::Oldest { "kernel" } else { "recent" }
    }

    /// Fetches its packages into `directory`.
    fn download(self, directory: &Path) -> Result<()> {
        if self == Self::Oldest {
            return output_of(
                Command::new("apt-get").args(["download", &newest_package()?]).current_dir(directory),
                "",
            )
            .map(drop);
        }
        // With lists of its own, so that this machine's apt never learns of the suite.
        let state = tempfile::tempdir()?;
        fs::write(state.path().join("list"), format!("deb [signed-by={KEYRING}] {} {BACKPORTS} main\n", mirror()?))?;
        fs::create_dir(state.path().join("partial"))?;
        let apt = |program: &str, arguments: &[&str]| {
            let at = state.path().display();
            let options = [
                format!("Etc::SourceList={at}/list"),
                "Etc::SourceParts=-".into(),
                format!("State::Lists={at}"),
                format!("Cache={at}"),
            ];
            let mut command = Command::new(program);
            command.args(options.map(|option| format!("-oDir::{option}"))).args(arguments).current_dir(directory);
            output_of(&mut command, "")
        };
        apt("apt-get", &["update", "--no-list-cleanup"])?;
        let dependencies = apt("apt-cache", &["depends", "linux-image-amd64"])?;
        let release = dependencies.lines().find_map(|line| line.trim().strip_prefix("Depends: linux-image-"));
        let release = release.with_context(|| format!("{BACKPORTS} has no kernel"))?;
        let download = |part| apt("apt-get", &["download", &format!("linux-{part}-{release}")]).map(drop);
        ["base", "binary", "modules"].into_iter().try_for_each(download)
    }
}

fn mirror() -> Result<String> {
    let mut apt = Command::new("apt-get");
    let uris =
        output_of(apt.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]), "").unwrap_or_default();
    uris.lines().next().map(String::from).context("apt knows no mirror of Debian; on Debian, run apt-get update")
}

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
    pub fn check_available(linux: Linux) -> Result<()> {
        let is_kept = |name| cache().is_ok_and(|cache| cache.join(name).exists());
        match linux {
            _ if is_kept(linux.directory()) => Ok(()),
            Linux::Oldest if is_kept("kernel.deb") => Ok(()),
            Linux::Oldest => newest_package().map(drop),
            Linux::Recent => mirror().map(drop),
        }
    }

    /// Unpacks its packages into the cache, unless it is there. Nothing is installed on this machine.
    pub fn get(linux: Linux) -> Result<Kernel> {
        let cache = cache()?;
        fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
        let turn = File::open(&cache)?;
        turn.lock()?;
        let root = cache.join(linux.directory());
        if !root.exists() {
            // Under another name until it is whole.
            let (partial, given) = (cache.join("partial"), cache.join("kernel.deb"));
            let _ = fs::remove_dir_all(&partial);
            fs::create_dir(&partial)?;
            if linux == Linux::Oldest && given.exists() {
                symlink(given, partial.join("given.deb"))?;
            } else {
                linux.download(&partial)?;
            }
            let packages = fs::read_dir(&partial)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
            fs::rename(Kernel::unpack(&packages, partial.join("kernel"))?.root, &root)?;
            fs::remove_dir_all(&partial)?;
        }
        Kernel::at(root)
    }

    fn unpack(packages: &[PathBuf], root: PathBuf) -> Result<Kernel> {
        for package in packages {
            output_of(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&root), "")?;
        }
        if !root.join("lib").exists() {
            symlink("usr/lib", root.join("lib"))?;
        }
        let kernel = Kernel::at(root)?;
        output_of(admin_command("depmod").arg("--basedir").arg(&kernel.root).arg(&kernel.release), "")?;
        Ok(kernel)
    }

    fn at(root: PathBuf) -> Result<Kernel> {
        let modules = only_entry(&root.join("lib/modules"))?;
        Ok(Kernel { root, release: modules.file_name().unwrap_or_default().to_string_lossy().into_owned() })
    }

    pub fn image(&self) -> PathBuf {
        let beside_modules = self.root.join(format!("lib/modules/{}/vmlinuz", self.release));
        if beside_modules.exists() { beside_modules } else { self.root.join(format!("boot/vmlinuz-{}", self.release)) }
    }

    /// Makes an initramfs in `directory` that holds `init`, busybox, and the modules in the order in which they load.
    pub fn initramfs(&self, directory: &Path, modules: &[&str], init: &str) -> Result<PathBuf> {
        let tree = directory.join("initramfs");
        fs::create_dir_all(tree.join("modules"))?;
        fs::copy(find_program("busybox").context("busybox is missing")?, tree.join("busybox"))?;
        fs::write(tree.join("init"), init)?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
        for (number, file) in self.module_files(modules)?.iter().enumerate() {
            fs::copy(
                file,
                tree.join(format!("modules/{number:03}.ko{}", if file.ends_with(".xz") { ".xz" } else { "" })),
            )?;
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
