//! Reads a host's facts from the kernel. It changes nothing and sends nothing, not even to a cloud's metadata service.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use braid::Config;
use braid_config::ConfigExt;
use braid_link::{AgentStatus, Inspection, LinkConfig, ProgramOwner};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::facts::{Agent, Cloud, Facts, Gpus, Intent, Nic, Program, Queues, Rights, Sysctl};

/// Every Azure VM's chassis has this, which tells it from Hyper-V elsewhere.
const AZURE_ASSET_TAG: &str = "7783-7084-3265-9085-8269-3286-77";
const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
/// From linux/capability.h.
const CAP_IPC_LOCK: u32 = 14;

/// The host as seen through each NIC that braid would use, of which there is at least one.
pub fn facts(config: &Config) -> Vec<Facts> {
    match &config.ifname {
        Some(names) => names.split(',').map(|name| facts_through(Some(name.trim()), config)).collect(),
        None => vec![facts_through(None, config)],
    }
}

fn facts_through(ifname: Option<&str>, config: &Config) -> Facts {
    let sys = Path::new("/sys");
    let inspection = braid_link::inspect(&LinkConfig {
        ifname: ifname.map(String::from),
        ifname_patterns: config.ifname_patterns.clone(),
        route_to: config.route_to,
        agent: config.agent.clone(),
        ..LinkConfig::default()
    });
    let nic = inspection.as_ref().map(|found| nic(found, sys)).map_err(ToString::to_string);
    let gpus = gpus(sys);
    // Without a launcher to say, a host runs a rank for each GPU.
    let ranks = config
        .ranks_on_host
        .map(u64::from)
        .or(gpus.usable.as_ref().ok().map(|names| names.len() as u64))
        .unwrap_or(1)
        .max(1);
    let tracked = read("/proc/sys/net/netfilter/nf_conntrack_count").parse().ok();
    Facts {
        hostname: read("/proc/sys/kernel/hostname"),
        kernel: read("/proc/sys/kernel/osrelease"),
        cloud: cloud(sys, nic.as_ref().map_or("", |nic| &nic.driver)),
        nic,
        job: Intent {
            link: config.link,
            zero_copy: config.zero_copy,
            attach: config.attach || config.queues.is_some(),
            engines: ranks * config.engines.max(1) as u64,
            paths: config.paths as u64,
            ports: config.ports.as_ref().map(|ports| ports.len() as u64),
        },
        rights: inspection.as_ref().map(rights).unwrap_or_default(),
        receive_buffer: sysctl("net/core/rmem_max"),
        tracked_flows: tracked.zip(sysctl("net/netfilter/nf_conntrack_max")),
        gpus,
        // Opening the device is the only way to learn its modes, and whether enough memory can be locked.
        rdma: config.open_rdma(inspection.as_ref().ok().map(|found| found.ip)).map(|rdma| rdma.describe()),
    }
}

fn nic(found: &Inspection, sys: &Path) -> Nic {
    let channels = found.channels.unwrap_or_default();
    let combined = channels.combined > 0;
    let most = if combined { channels.max_combined } else { channels.max_rx.min(channels.max_tx) };
    let directory = sys.join("class/net").join(&found.device);
    Nic {
        name: found.interface.clone(),
        address: found.ip.to_string(),
        mtu: found.mtu,
        loopback: found.loopback,
        ethernet: found.ethernet,
        device: found.device.clone(),
        device_mtu: found.device_mtu,
        driver: found.driver.as_ref().map(|driver| driver.name.clone()).unwrap_or_default(),
        driver_version: found.driver.as_ref().map(|driver| driver.version.clone()).unwrap_or_default(),
        lower_driver: lower_driver(&directory),
        virtio_features: virtio_features(&directory),
        queues: Queues {
            receive: found.queues,
            transmit: if found.channels.is_some() { channels.combined + channels.tx } else { found.queues },
            most: most.max(found.queues),
            combined,
            taken: found.queues_taken,
        },
        offloads: found.features.clone(),
        abilities: found.xdp_features,
        moderation: found.moderation,
        defers_interrupts: found.defers_interrupts,
        kernel_has_multi_buffer: found.multi_buffer,
        program: found.program.as_ref().map(|program| match program.owner {
            ProgramOwner::Braid => Program::Braid,
            ProgramOwner::OtherRelease => Program::OtherRelease,
            ProgramOwner::Foreign => {
                Program::Foreign { id: program.id, name: program.name.clone().unwrap_or_default() }
            }
            _ => Program::Unknown { id: program.id },
        }),
        counters: found.statistics.clone(),
    }
}

fn rights(found: &Inspection) -> Rights {
    let limit = |resource| getrlimit(resource).map_or(RLIM_INFINITY, |(soft, _)| soft);
    let status = read("/proc/self/status");
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    // Only the first user namespace maps every id, and only its capabilities count for BPF and locked memory.
    let map = read("/proc/self/uid_map");
    let in_user_namespace = !map.is_empty() && !map.split_whitespace().eq(["0", "0", "4294967295"]);
    let may_lock = !in_user_namespace && capabilities.is_some_and(|set| set >> CAP_IPC_LOCK & 1 == 1);
    Rights {
        may_attach: found.may_attach && !in_user_namespace,
        may_share: found.may_share && !in_user_namespace,
        in_user_namespace,
        agent: match &found.agent {
            AgentStatus::Serves => Agent::Serves,
            AgentStatus::Refuses(why) => Agent::Refuses(why.clone()),
            _ => Agent::Absent,
        },
        lockable_bytes: Some(limit(Resource::RLIMIT_MEMLOCK)).filter(|&bytes| bytes != RLIM_INFINITY && !may_lock),
        locked_bytes_per_queue: found.locked_bytes as u64,
        open_files: limit(Resource::RLIMIT_NOFILE),
    }
}

/// From the firmware's tables, or else from a driver that only one cloud has.
fn cloud(sys: &Path, driver: &str) -> Option<Cloud> {
    let dmi = |name| read(sys.join("class/dmi/id").join(name));
    match driver {
        _ if dmi("sys_vendor") == "Amazon EC2" => Some(Cloud::Aws),
        _ if dmi("product_name") == "Google Compute Engine" => Some(Cloud::Gcp),
        _ if dmi("chassis_asset_tag") == AZURE_ASSET_TAG => Some(Cloud::Azure),
        "ena" => Some(Cloud::Aws),
        "gve" => Some(Cloud::Gcp),
        "mana" => Some(Cloud::Azure),
        _ => None,
    }
}

fn lower_driver(interface: &Path) -> Option<String> {
    let lower = entries(interface).into_iter().find(|entry| name_of(entry).starts_with("lower_"))?;
    fs::read_link(lower.join("device/driver")).ok().map(|driver| name_of(&driver))
}

/// sysfs writes them as digits, bit 0 first.
fn virtio_features(interface: &Path) -> Option<u64> {
    let digits = read(interface.join("device/features"));
    u64::from_str_radix(&digits.get(..64)?.chars().rev().collect::<String>(), 2).ok()
}

fn gpus(sys: &Path) -> Gpus {
    let is_gpu = |device: &PathBuf| {
        read(device.join("vendor")) == NVIDIA && read(device.join("class")).starts_with(DISPLAY_CLASS)
    };
    Gpus {
        usable: braid_gpu::Gpu::names().map_err(|error| error.to_string()),
        installed: entries(&sys.join("bus/pci/devices")).into_iter().filter(is_gpu).count() as u64,
    }
}

fn sysctl(name: &str) -> Option<Sysctl> {
    let path = Path::new("/proc/sys").join(name);
    let read_only = fs::metadata(&path).ok()?.permissions().mode() & 0o200 == 0;
    Some(Sysctl { value: read(path).parse().ok()?, read_only })
}

/// Empty if it cannot be read: any of these files may be absent.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> =
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        root
    }

    #[test]
    fn the_cloud_is_known_from_the_firmware_or_the_driver() {
        for (file, text, driver, expected) in [
            ("sys_vendor", "Amazon EC2", "veth", Some(Cloud::Aws)),
            ("product_name", "Google Compute Engine", "virtio_net", Some(Cloud::Gcp)),
            ("chassis_asset_tag", AZURE_ASSET_TAG, "hv_netvsc", Some(Cloud::Azure)),
            ("sys_vendor", "Microsoft Corporation", "hv_netvsc", None),
            ("sys_vendor", "Xen", "ena", Some(Cloud::Aws)),
        ] {
            assert_eq!(cloud(tree(&[(&format!("class/dmi/id/{file}"), text)]).path(), driver), expected);
        }
    }

    #[test]
    fn devices_are_read_from_sysfs() {
        let sys = tree(&[
            ("bus/pci/devices/gpu/vendor", NVIDIA),
            ("bus/pci/devices/gpu/class", "0x030200"),
            ("bus/pci/devices/nvswitch/vendor", NVIDIA),
            ("bus/pci/devices/nvswitch/class", "0x068000"),
            ("eth0/device/features", &format!("0110{}", "0".repeat(124))),
            ("eth0/lower_eth1/device/vendor", "0x15b3"),
        ]);
        let (sys, eth0) = (sys.path(), sys.path().join("eth0"));
        std::os::unix::fs::symlink("../drivers/mlx5_core", eth0.join("lower_eth1/device/driver")).unwrap();
        assert_eq!((gpus(sys).installed, virtio_features(&eth0)), (1, Some(0b110)));
        assert_eq!(lower_driver(&eth0).as_deref(), Some("mlx5_core"));
    }
}
