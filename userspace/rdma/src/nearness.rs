//! How far a NIC is from a GPU, by the PCI tree in sysfs.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const PCI_DEVICES: &str = "/sys/bus/pci/devices";

const NVIDIA: &str = "0x10de";
/// The classes of VGA and 3D controllers begin so.
const DISPLAY: &str = "0x03";

fn read(device: &Path, file: &str) -> String {
    fs::read_to_string(device.join(file)).unwrap_or_default().trim().into()
}

/// The PCI address of the host's `index`th NVIDIA GPU, as `nvidia-smi` counts them. It needs no driver.
pub fn gpu_at(index: usize) -> Option<String> {
    let is_gpu = |device: &PathBuf| read(device, "vendor") == NVIDIA && read(device, "class").starts_with(DISPLAY);
    let mut gpus: Vec<_> = fs::read_dir(PCI_DEVICES).ok()?.flatten().map(|it| it.path()).filter(is_gpu).collect();
    gpus.sort();
    Some(gpus.get(index)?.file_name()?.to_string_lossy().into())
}

/// Less for two devices with more bridges above them in common, and then for two on one NUMA node.
pub(crate) fn distance(one: &Path, other: &Path) -> (Reverse<usize>, bool) {
    let [one, other] = [one, other].map(|device| device.canonicalize().unwrap_or_default());
    let shared = one.components().zip(other.components()).take_while(|(a, b)| a == b).count();
    (Reverse(shared), read(&one, "numa_node") != read(&other, "numa_node"))
}
