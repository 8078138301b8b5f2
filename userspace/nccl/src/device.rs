//! A device as NCCL sees it: an endpoint's NICs together, or its RDMA port.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, ptr};

use crate::abi::GROUP_MAX;
use crate::abi::{
    PTR_CUDA, PTR_HOST, Properties, PropertiesTailV11, PropertiesTailV12, PropertiesV8, UNDEFINED, VDeviceProps,
};

pub const INTERFACES: &str = "/sys/class/net";
pub const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// As NCCL's sockets report. A comm costs braid no descriptor and no thread.
const COMMS_MAX: c_int = 65_536;
/// `test` reports a size in an `int`, and this is the largest power of two in one.
const TRANSFER_MAX: usize = 1 << 30;
/// The kernel's limit on stacking interfaces (`MAX_NEST_DEV`).
const NESTING_MAX: usize = 8;

#[derive(Debug, PartialEq)]
pub struct Device {
    /// Devices with one `guid` share their bandwidth in NCCL's search, so this is that too.
    index: c_int,
    name: CString,
    pci_path: Option<CString>,
    /// In Mb/s.
    speed: u32,
    cuda: bool,
}

impl Device {
    /// `names` are the endpoint's interfaces with commas between, or its RDMA port. Each is a directory under `class`.
    pub fn describe(index: usize, class: &Path, names: &str, speed: u32, cuda: bool) -> Self {
        let directory = |name: &str| class.join(name.split(':').next().unwrap_or(name));
        let pci_path = names.split(',').find_map(|name| pci_path(&directory(name), NESTING_MAX));
        let pci_path = pci_path.and_then(|path| CString::new(path.into_os_string().into_vec()).ok());
        Self { index: index as c_int, name: CString::new(names).unwrap_or_default(), pci_path, speed, cuda }
    }

    pub fn summary(&self) -> String {
        let pointers = if self.cuda { "host and CUDA pointers" } else { "host pointers" };
        format!("{}, {} Mb/s, {pointers}", self.name.to_string_lossy(), self.speed)
    }
}

/// The PCI function behind an interface: its device, one above that (virtio), or that of an interface beneath it (a
/// VLAN, a bond, or Azure's synthetic NIC over its virtual function).
fn pci_path(interface: &Path, depth: usize) -> Option<PathBuf> {
    let is_pci = |device: &&Path| fs::read_link(device.join("subsystem")).is_ok_and(|bus| bus.ends_with("pci"));
    let own = interface.join("device").canonicalize().ok();
    own.and_then(|device| device.ancestors().find(is_pci).map(Path::to_owned)).or_else(|| {
        let entries = fs::read_dir(interface).ok()?.flatten();
        let lower = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"lower_"));
        lower.filter_map(|entry| pci_path(&entry.path(), depth.checked_sub(1)?)).min()
    })
}

impl From<&'static Device> for PropertiesV8 {
    fn from(device: &'static Device) -> Self {
        Self {
            name: device.name.as_ptr(),
            pci_path: device.pci_path.as_ref().map_or(ptr::null(), |path| path.as_ptr()),
            guid: device.index as u64,
            ptr_support: if device.cuda { PTR_HOST | PTR_CUDA } else { PTR_HOST },
            reg_is_global: 0,
            speed: device.speed.try_into().unwrap_or(c_int::MAX),
            port: 0,
            latency: 0.0,
            max_comms: COMMS_MAX,
            max_recvs: GROUP_MAX as c_int,
            net_device_type: 0,
            net_device_version: 0,
        }
    }
}

impl<const DEVS: usize, Tail: Default> From<&'static Device> for Properties<DEVS, Tail> {
    fn from(device: &'static Device) -> Self {
        let old = PropertiesV8::from(device);
        Self {
            name: old.name,
            pci_path: old.pci_path,
            guid: old.guid,
            ptr_support: old.ptr_support,
            reg_is_global: old.reg_is_global,
            force_flush: 0,
            speed: old.speed,
            port: old.port,
            latency: old.latency,
            max_comms: old.max_comms,
            max_recvs: old.max_recvs,
            net_device_type: old.net_device_type,
            net_device_version: old.net_device_version,
            v_props: VDeviceProps { ndevs: 1, devs: [device.index; DEVS] },
            max_p2p_bytes: TRANSFER_MAX,
            max_coll_bytes: TRANSFER_MAX,
            tail: Tail::default(),
        }
    }
}

impl Default for PropertiesTailV11 {
    fn default() -> Self {
        Self { max_multi_request_size: 1 }
    }
}

impl Default for PropertiesTailV12 {
    fn default() -> Self {
        Self { max_multi_request_size: 1, rail_id: UNDEFINED, plane_id: UNDEFINED }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A physical NIC, a virtio one, a VLAN on the first, and a veth.
    fn sysfs() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let link = |at: &str, to: &str| symlink(root.path().join(to), root.path().join(at)).unwrap();
        for (device, bus) in [("0000:00:05.0", "pci"), ("0000:00:06.0", "pci"), ("0000:00:06.0/virtio1", "virtio")] {
            fs::create_dir(root.path().join(device)).unwrap();
            link(&format!("{device}/subsystem"), bus);
        }
        ["eth0", "eth1", "eth0.7", "veth0"].iter().for_each(|name| fs::create_dir(root.path().join(name)).unwrap());
        link("eth0/device", "0000:00:05.0");
        link("eth1/device", "0000:00:06.0/virtio1");
        link("eth0.7/lower_eth0", "eth0");
        root
    }

    #[test]
    fn the_pci_function_is_found_through_virtio_and_stacked_interfaces() {
        let root = sysfs();
        let function = |name| {
            let path = Device::describe(0, root.path(), name, 1, false).pci_path?;
            path.to_str().unwrap().rsplit('/').next().map(String::from)
        };
        assert_eq!(function("eth0").as_deref(), Some("0000:00:05.0"));
        assert_eq!(function("eth1").as_deref(), Some("0000:00:06.0"));
        assert_eq!(function("eth0.7").as_deref(), Some("0000:00:05.0"));
        assert_eq!(function("veth0"), None);
    }
}
