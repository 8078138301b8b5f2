//! Choosing a device, a port and a GID from what sysfs says, with no library and no privilege.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use crate::RdmaError;
use crate::nearness::{PCI_DEVICES, distance};

/// What the user asked for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    /// `NAME` or `NAME:PORT`.
    pub device: Option<&'a str>,
    pub gid: Option<u8>,
    /// RDMA was asked for, so a device in software or an EFA will do even if it was not named.
    pub is_required: bool,
    /// The PCI address of the process's GPU. The ports nearest to it come before all others.
    pub gpu: Option<&'a str>,
    /// Among those, the host's ranks take turns by this number.
    pub local_rank: usize,
    /// A port that has this address is preferred.
    pub ip: Option<IpAddr>,
}

/// An active port, and the GID to send from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub gid_index: u8,
    pub gid: Ipv6Addr,
    /// Peers are addressed by LID.
    pub is_infiniband: bool,
    pub is_software: bool,
    /// In Mb/s; 0 if it does not say.
    pub speed: u32,
    /// The link in sysfs to its PCI function.
    pub pci_device: PathBuf,
}

impl Port {
    /// As `BRAID_RDMA_DEVICE` takes it.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    /// An entry that goes as soon as the device's removal begins. The device's own stays until its last user lets go.
    pub(crate) fn sign_of_life(&self) -> PathBuf {
        let verbs = Path::new("/sys/class/infiniband_verbs");
        let is_ours =
            |entry: &PathBuf| fs::read_to_string(entry.join("ibdev")).is_ok_and(|name| name.trim() == self.device);
        let found = names_in(verbs).into_iter().map(|name| verbs.join(name)).find(is_ours);
        found.unwrap_or_else(|| Path::new(SYSFS).join(&self.device))
    }

    /// Whether the kernel still lists the port as active.
    pub(crate) fn is_active(&self) -> bool {
        Found { device: self.device.clone(), number: self.number, root: Path::new(SYSFS).join(&self.device) }
            .is_active()
    }
}

const SYSFS: &str = "/sys/class/infiniband";

/// The best port of this host.
pub fn find_port(wanted: &Wanted) -> Result<Port, RdmaError> {
    Ok(nearest(find_ports(wanted)?, Path::new(PCI_DEVICES), wanted))
}

/// The ports that will do, of which there is at least one.
pub fn find_ports(wanted: &Wanted) -> Result<Vec<Port>, RdmaError> {
    find_ports_in(Path::new(SYSFS), wanted)
}

fn nearest(mut ports: Vec<Port>, pci_devices: &Path, wanted: &Wanted) -> Port {
    let Some(gpu) = wanted.gpu.map(|address| pci_devices.join(address.to_ascii_lowercase())) else {
        return ports.swap_remove(ports.iter().position(|it| Some(it.gid.to_canonical()) == wanted.ip).unwrap_or(0));
    };
    // A slower NIC beside the GPU is the host's storage or management network.
    let rank = |port: &Port| (Reverse(port.speed), distance(&port.pci_device, &gpu));
    let best = ports.iter().map(rank).min();
    ports.retain(|port| Some(rank(port)) == best);
    ports.swap_remove(wanted.local_rank % ports.len())
}

fn find_ports_in(sysfs: &Path, wanted: &Wanted) -> Result<Vec<Port>, RdmaError> {
    let ports_of = |device: String| {
        let root = sysfs.join(&device);
        let numbers = names_in(&root.join("ports")).into_iter().filter_map(|name| name.parse().ok());
        numbers.map(move |number| Found { device: device.clone(), number, root: root.clone() })
    };
    let all: Vec<Found> = names_in(sysfs).into_iter().flat_map(ports_of).collect();
    let named =
        all.iter().filter(|found| wanted.device.is_none_or(|name| name == found.device || name == found.name()));
    let (usable, refused): (Vec<_>, Vec<_>) = named.map(|found| found.judge(wanted)).partition(Result::is_ok);
    let usable: Vec<Port> = usable.into_iter().flatten().collect();
    if let Some(is_software) = usable.iter().map(|port| port.is_software).min() {
        return Ok(usable.into_iter().filter(|port| port.is_software == is_software).collect());
    }
    // A real device's trouble matters more than that another is in software.
    let reason =
        refused.into_iter().filter_map(Result::err).min_by_key(|why| matches!(why, RdmaError::Software { .. }));
    Err(match (reason, wanted.device) {
        (Some(reason), _) => reason,
        (None, Some(wanted)) if !all.is_empty() => {
            let known = all.iter().map(Found::name).collect::<Vec<_>>().join(", ");
            RdmaError::NoSuchDevice { wanted: wanted.into(), known }
        }
        (None, _) => RdmaError::NoDevice,
    })
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

struct Found {
    device: String,
    number: u8,
    root: PathBuf,
}

impl Found {
    fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.root.join(format!("ports/{}/{file}", self.number))
    }

    /// Empty if it cannot be read, as the attributes of an unused GID cannot.
    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap_or_default().trim().to_owned()
    }

    fn is_active(&self) -> bool {
        self.read("state").ends_with("ACTIVE")
    }

    fn judge(&self, wanted: &Wanted) -> Result<Port, RdmaError> {
        // rxe and siw name the interface that they sit on.
        let parent = fs::read_to_string(self.root.join("parent")).ok();
        let (is_software, layer) = (parent.is_some(), self.read("link_layer"));
        let is_asked_for = wanted.is_required || wanted.device.is_some();
        if is_software && !is_asked_for {
            return Err(RdmaError::Software { device: self.device.clone() });
        } else if fs::read_link(self.root.join("device/driver")).is_ok_and(|it| it.ends_with("efa")) && !is_asked_for {
            return Err(RdmaError::Efa { device: self.device.clone() });
        }
        if !self.is_active() {
            let interface = parent.unwrap_or_else(|| self.read("gid_attrs/ndevs/0"));
            let fix = match interface.trim() {
                _ if layer == "InfiniBand" => "check its cable, and that a subnet manager runs".into(),
                "" => "bring its interface up, and check its cable".into(),
                name => format!("run: ip link set {name} up, and check its cable"),
            };
            return Err(RdmaError::PortDown { port: self.name(), fix });
        }
        let (gid_index, gid) = self.choose_gid(wanted, layer == "Ethernet")?;
        let is_infiniband = layer == "InfiniBand";
        // Such as "200 Gb/sec (4X HDR)".
        let gigabits = self.read("rate").split(' ').next().and_then(|number| number.parse::<f32>().ok());
        let (speed, pci_device) = ((1000.0 * gigabits.unwrap_or(0.0)) as u32, self.root.join("device"));
        Ok(Port {
            device: self.device.clone(),
            number: self.number,
            gid_index,
            gid,
            is_infiniband,
            is_software,
            speed,
            pci_device,
        })
    }

    fn gid(&self, index: u8, is_roce: bool) -> Result<Ipv6Addr, &'static str> {
        let gid = self.read(&format!("gids/{index}")).parse().ok();
        // InfiniBand's unused entries keep the subnet prefix.
        let gid = gid.filter(|gid: &Ipv6Addr| gid.to_bits() as u64 != 0).ok_or("is not in use")?;
        if is_roce && self.read(&format!("gid_attrs/types/{index}")) != "RoCE v2" {
            Err("is RoCE v1, which no router forwards")
        } else if is_roce && gid.is_unicast_link_local() {
            Err("is link-local, which no router forwards")
        } else {
            Ok(gid)
        }
    }

    fn choose_gid(&self, wanted: &Wanted, is_roce: bool) -> Result<(u8, Ipv6Addr), RdmaError> {
        let indices = names_in(&self.path("gids")).into_iter().filter_map(|name| name.parse().ok());
        let usable = indices.filter_map(|index| Some((index, self.gid(index, is_roce).ok()?)));
        let rank = |&(index, gid): &(u8, Ipv6Addr)| {
            (Some(gid.to_canonical()) != wanted.ip, gid.to_canonical().is_ipv6(), index)
        };
        let best = usable.min_by_key(rank).ok_or_else(|| RdmaError::NoGid { port: self.name() })?;
        let Some(index) = wanted.gid else { return Ok(best) };
        let wrong = |problem| RdmaError::WrongGid { port: self.name(), index, problem, right: best.0 };
        self.gid(index, is_roce).map(|gid| (index, gid)).map_err(wrong)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const ANY: Wanted = Wanted { device: None, gid: None, is_required: false, gpu: None, local_rank: 0, ip: None };

    /// A host with these devices: `(name, state, IPv4 address)`. Each has the GID table of a ConnectX port.
    fn host(devices: &[(&str, &str, &str)]) -> tempfile::TempDir {
        let sysfs = tempfile::tempdir().unwrap();
        for &(name, state, ip) in devices {
            let put = |file: &str, text: &str| {
                let path = sysfs.path().join(name).join(file);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, format!("{text}\n")).unwrap();
            };
            put("ports/1/state", state);
            put("ports/1/link_layer", if name.starts_with("efa") { "Unknown" } else { "Ethernet" });
            put("ports/1/gid_attrs/ndevs/0", "eth9");
            let mapped = format!("::ffff:{ip}");
            for (index, gid) in ["fe80::1", "fe80::1", &mapped, &mapped, "::"].into_iter().enumerate() {
                put(&format!("ports/1/gids/{index}"), gid);
                put(&format!("ports/1/gid_attrs/types/{index}"), ["IB/RoCE v1", "RoCE v2"][index % 2]);
            }
            if name.starts_with("rxe") {
                put("parent", "eth0");
            } else if name.starts_with("efa") {
                put("device/vendor", "0x1d0f");
                symlink("../drivers/efa", sysfs.path().join(name).join("device/driver")).unwrap();
            }
        }
        sysfs
    }

    fn choice(devices: &[(&str, &str, &str)], wanted: Wanted) -> String {
        let found = find_ports_in(host(devices).path(), &wanted).map(|ports| nearest(ports, Path::new(""), &wanted));
        found.map_or_else(|error| error.to_string(), |port| format!("{} GID {}", port.name(), port.gid_index))
    }

    const UP: &str = "4: ACTIVE";
    const REAL: (&str, &str, &str) = ("mlx5_0", UP, "10.0.0.1");
    const SOFT: (&str, &str, &str) = ("rxe0", UP, "10.0.0.3");

    #[test]
    fn a_real_device_is_picked_with_its_routable_roce_v2_gid() {
        assert_eq!(choice(&[REAL, SOFT], ANY), "mlx5_0:1 GID 3");
        assert_eq!(
            choice(&[REAL, SOFT], Wanted { is_required: true, ip: "10.0.0.3".parse().ok(), ..ANY }),
            "mlx5_0:1 GID 3"
        );
        assert_eq!(
            choice(&[REAL, ("mlx5_1", UP, "10.0.0.2")], Wanted { ip: "10.0.0.2".parse().ok(), ..ANY }),
            "mlx5_1:1 GID 3"
        );
    }

    #[test]
    fn efa_is_picked_only_when_asked_for() {
        let efa = [("efa_0", UP, "none")];
        assert!(choice(&efa, ANY).ends_with("set BRAID_RDMA_DEVICE=efa_0"));
        assert_eq!(choice(&efa, Wanted { is_required: true, ..ANY }), "efa_0:1 GID 0");
    }

    #[test]
    fn each_gpu_gets_a_fast_nic_on_its_own_switch_or_else_its_numa_node() {
        let nics = [
            ("mlx5_0", "a/s0", 25),
            ("mlx5_1", "a/s0", 200),
            ("mlx5_2", "a/s1", 200),
            ("mlx5_3", "a/s1", 200),
            ("mlx5_4", "b/s2", 200),
        ];
        let (sysfs, pci) = (host(&nics.map(|(name, ..)| (name, UP, "10.0.0.1"))), tempfile::tempdir().unwrap());
        let place = |link: PathBuf, switch: &str, name: &str| {
            let function = pci.path().join("tree").join(switch).join(name);
            fs::create_dir_all(&function).unwrap();
            fs::write(function.join("numa_node"), if switch.starts_with('a') { "0" } else { "1" }).unwrap();
            symlink(function, link).unwrap();
        };
        for (name, switch, gigabits) in nics {
            place(sysfs.path().join(name).join("device"), switch, name);
            fs::write(sysfs.path().join(name).join("ports/1/rate"), format!("{gigabits} Gb/sec (4X)\n")).unwrap();
        }
        let taken = ["a/s0", "a/s0", "a/s1", "a/s1", "c/s3"].into_iter().zip(0..).map(|(switch, local_rank)| {
            let gpu = format!("gpu{local_rank}");
            place(pci.path().join(&gpu), switch, &gpu);
            let wanted = Wanted { gpu: Some(&gpu), local_rank, ..ANY };
            nearest(find_ports_in(sysfs.path(), &wanted).unwrap(), pci.path(), &wanted).device
        });
        assert_eq!(taken.collect::<Vec<_>>(), ["mlx5_1", "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_4"]);
    }

    #[test]
    fn a_software_device_is_picked_only_when_asked_for() {
        assert!(choice(&[SOFT], ANY).ends_with("set BRAID_RDMA_DEVICE=rxe0"));
        assert_eq!(choice(&[SOFT], Wanted { is_required: true, ..ANY }), "rxe0:1 GID 3");
        assert_eq!(choice(&[REAL, SOFT], Wanted { device: Some("rxe0:1"), ..ANY }), "rxe0:1 GID 3");
    }

    #[test]
    fn each_refusal_has_its_fix() {
        for (devices, wanted, fix) in [
            (&[][..], ANY, "load its driver"),
            (&[("mlx5_0", "1: DOWN", "10.0.0.1"), SOFT], ANY, "is down; run: ip link set eth9 up"),
            (&[("mlx5_0", UP, "none")], ANY, "give its interface an IP address"),
            (&[REAL], Wanted { device: Some("mlx5_0:2"), ..ANY }, "one of: mlx5_0:1"),
            (&[REAL], Wanted { gid: Some(1), ..ANY }, "is link-local"),
            (&[REAL], Wanted { gid: Some(2), ..ANY }, "is RoCE v1"),
            (&[REAL], Wanted { gid: Some(4), ..ANY }, "is not in use; unset BRAID_RDMA_GID, or set it to 3"),
        ] {
            let said = choice(devices, wanted);
            assert!(said.contains(fix), "{said}");
        }
    }
}
