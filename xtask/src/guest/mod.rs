//! A guest with another kernel and another driver: one of Debian's, and virtio-net, under QEMU.
//!
//! The guest sees this machine's files at their own paths, so it runs any program that was built here. What it writes
//! stays in its memory. It has no network unless it takes the place of a lab's host. Booting is slow, so boot once and
//! run many scripts.
//!
//! ```no_run
//! use xtask::guest::{Guest, Machine};
//!
//! # fn main() -> anyhow::Result<()> {
//! let guest = Guest::boot(&Machine { modules: &["veth"], ..Machine::default() })?;
//! assert!(guest.output_of("ip link add type veth; uname -r")?.starts_with("6.1."));
//! # Ok(())
//! # }
//! ```

mod kernel;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use self::kernel::Kernel;
pub use self::kernel::Linux;
use crate::lab::Lab;
use crate::process::{Finished, POLL_INTERVAL, admin_command, find_program};

const QEMU: &str = "qemu-system-x86_64";

/// On a busy machine the kernel's check of its timer fails, and it panics. The last two options save emulated work.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests";

/// Numbers the jobs.
static SERIAL: AtomicUsize = AtomicUsize::new(0);

/// What to boot.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub linux: Linux,
    /// Kernel modules to load, with those that they depend on. No other is loaded later.
    pub modules: &'a [&'a str],
    pub memory_mib: u32,
    pub processors: u32,
    /// How long the guest may live.
    pub limit: Duration,
    /// A lab's host whose place the guest takes for good: its `eth0` has that host's cable, IPv4 address, MTU and queues.
    pub in_place_of: Option<(&'a Lab, usize)>,
}

impl Default for Machine<'_> {
    fn default() -> Self {
        let (linux, limit) = (Linux::default(), Duration::from_secs(600));
        Machine { linux, modules: &[], memory_mib: 1024, processors: 1, limit, in_place_of: None }
    }
}

/// A running guest. It ends when dropped, at its limit, or with the thread that booted it.
pub struct Guest {
    qemu: Mutex<Child>,
    deadline: Instant,
    directory: TempDir,
}

/// A script that is running in a guest.
pub struct Job<'a> {
    guest: &'a Guest,
    name: usize,
}

impl Guest {
    /// Says why no guest can boot here, if none can.
    pub fn check_available(linux: Linux) -> Result<()> {
        ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's programs, and is x86-64");
        for tool in [QEMU, "busybox", "depmod", "dpkg-deb", "setpriv"] {
            let advice = "apt-get install --no-install-recommends qemu-system-x86 busybox-static kmod";
            ensure!(find_program(tool).is_some(), "{tool} is missing; run: {advice}");
        }
        Kernel::check_available(linux)
    }

    /// Returns once the guest can run scripts. The first call on a machine downloads the kernel.
    pub fn boot(machine: &Machine) -> Result<Guest> {
        Guest::check_available(machine.linux)?;
        let kernel = Kernel::get(machine.linux)?;
        let private = fs::Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix("braid-guest-").permissions(private).tempdir()?;
        fs::write(directory.path().join("serve.sh"), include_str!("serve.sh"))?;
        let initramfs = kernel.initramfs(directory.path(), machine.modules, include_str!("init.sh"))?;

        let mut command = match machine.in_place_of {
            Some((lab, host)) => lab.command(host, "setpriv")?,
            None => admin_command("setpriv"),
        };
        command.args([
            "--pdeathsig",
            "KILL",
            QEMU,
            "-m",
            &machine.memory_mib.to_string(),
            "-smp",
            &machine.processors.to_string(),
        ]);
        // QEMU takes the first that opens.
        command.args(
            (machine.linux == Linux::Recent && has_virtualisation()).then_some(["-accel", "kvm"]).iter().flatten(),
        );
        command.args("-accel tcg -cpu max -nodefaults -no-reboot -display none -serial stdio".split(' '));
        command.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(initramfs);
        let limit = machine.limit.as_secs();
        command.args(["-append", &format!("{KERNEL_OPTIONS} limit={limit}")]);
        command.args(["-virtfs", "local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap"]);
        command.args(["-virtfs", "local,path=.,mount_tag=jobs,security_model=none"]).current_dir(directory.path());
        let network = machine.in_place_of.map(|(lab, host)| Network::lay(lab, host, machine.linux)).transpose()?;
        command.args(network.iter().flat_map(|network| &network.arguments));
        let console = File::create(directory.path().join("console"))?;
        command.stdin(Stdio::piped()).stdout(console.try_clone()?).stderr(console);

        let qemu = Mutex::new(command.spawn().context("cannot start QEMU")?);
        let guest = Guest { qemu, deadline: Instant::now() + machine.limit, directory };
        guest.wait_for(&guest.directory.path().join("ready")).context("the guest did not boot")?;
        if let Some(network) = network {
            guest.output_of(&network.configuration)?;
        }
        Ok(guest)
    }

    /// Starts a script as root, under `sh -e`. Several may run at once.
    pub fn start(&self, script: &str) -> Result<Job<'_>> {
        let job = Job { guest: self, name: SERIAL.fetch_add(1, Ordering::Relaxed) };
        fs::write(job.file("sh"), script)?;
        writeln!(self.qemu().stdin.as_ref().expect("stdin is piped"), "{}", job.name).context("the guest has ended")?;
        Ok(job)
    }

    /// Runs a script that must succeed, and returns what it printed.
    pub fn output_of(&self, script: &str) -> Result<String> {
        let Finished { status, stdout, stderr, .. } = self.start(script)?.finish()?;
        ensure!(status.success(), "in the guest, `{script}` ended with {status}:\n{stdout}{stderr}");
        Ok(stdout)
    }

    fn qemu(&self) -> MutexGuard<'_, Child> {
        self.qemu.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_for(&self, file: &Path) -> Result<()> {
        while !file.exists() {
            let overdue = Instant::now() >= self.deadline;
            if overdue || self.qemu().try_wait()?.is_some() {
                let why = if overdue { "its time is up" } else { "it has ended" };
                bail!("{why}; its console showed:\n{}", text_of(&self.directory.path().join("console")));
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let mut qemu = self.qemu();
        // Both fail only if the process is already gone.
        let _ = qemu.kill();
        let _ = qemu.wait();
    }
}

impl Job<'_> {
    fn file(&self, extension: &str) -> PathBuf {
        self.guest.directory.path().join(format!("{}.{extension}", self.name))
    }

    /// Waits for the script to end. It is an error if the guest does first.
    pub fn finish(self) -> Result<Finished> {
        let ended = self.guest.wait_for(&self.file("status"));
        let [stdout, stderr] = ["stdout", "stderr"].map(|stream| text_of(&self.file(stream)));
        ended.with_context(|| format!("the guest did not finish a script, which said:\n{stdout}{stderr}"))?;
        let code: i32 = text_of(&self.file("status")).trim().parse().context("a script's status")?;
        Ok(Finished { status: ExitStatus::from_raw(code << 8), stdout, stderr, overdue: false })
    }
}

/// Without the processor's help, a `/dev/kvm` runs only kernels that were built for it.
fn has_virtualisation() -> bool {
    text_of(Path::new("/proc/cpuinfo")).split_whitespace().any(|flag| ["vmx", "svm"].contains(&flag))
}

fn text_of(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// A guest's NIC: QEMU's arguments for it, and the script that sets it up inside.
struct Network {
    arguments: [String; 4],
    configuration: String,
}

impl Network {
    /// Turns the host into a bridge between its cable and a tap.
    fn lay(lab: &Lab, host: usize, linux: Linux) -> Result<Network> {
        let (address, mtu, queues) = (lab.address(host)?, lab.settings().hosts.mtu, lab.settings().hosts.queues);
        let multi_queue = if queues > 1 { "multi_queue" } else { "" };
        // Without GRO, packets reach the guest as they were on the wire, whatever offloads its driver has asked for.
        let bridge = format!(
            "ip address flush dev eth0
             ethtool -K eth0 gro off
             ip link add name guest up type bridge
             ip tuntap add name tap0 mode tap vnet_hdr {multi_queue}
             for port in eth0 tap0; do ip link set $port mtu {mtu} master guest up; done"
        );
        lab.shell_on_host(host, &bridge)?;
        let tap = format!("tap,id=cable,ifname=tap0,script=no,downscript=no,vhost=off,queues={queues}");
        let mac = format!("52:54:00:00:00:{host:02x}");
        // The driver binds in zero-copy mode only if it uses the DMA API.
        let modern = if linux == Linux::Recent { ",rss=on,iommu_platform=on,disable-legacy=on" } else { "" };
        let nic = format!(
            "virtio-net-pci,netdev=cable,mac={mac},romfile=,mq=on{modern},vectors={}",
            2 * u32::from(queues) + 2
        );
        let mut configuration = format!("ip link set eth0 mtu {mtu} up\nip address add {address}/24 dev eth0\n");
        // The driver begins with a queue for each processor.
        configuration.extend((queues > 1).then(|| format!("ethtool -L eth0 combined {queues}\n")));
        configuration.extend(lab.gateway(host).map(|gateway| format!("ip route add default via {gateway}\n")));
        Ok(Network { arguments: ["-netdev".into(), tap, "-device".into(), nic], configuration })
    }
}
