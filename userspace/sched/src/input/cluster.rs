//! The topology, from `[network]` and `[hosts]`, or from `topo.csv` and whatever those tables add to it.

use super::lingjun::Hosts;
use super::record::Record;
use super::toml_file::Document;
use super::{InputError, values};
use crate::trace::{GBIT, HOSTS_MAX, Host, Network, Topology};

/// GPUs of one host. A worker's PCIe switches are the bits of one word.
const GPUS_MAX: usize = 64;

/// Paths between two hosts. braid sprays over no more source ports than this.
const PATHS_MAX: usize = 256;

pub(super) fn topology(
    document: Option<&Document<'_>>,
    listed: Option<&Hosts<'_>>,
    notes: &mut Vec<String>,
) -> Result<Topology, InputError> {
    let host = document.map(|document| host(&document.hosts)).transpose()?.unwrap_or_default();
    let section = document.map(|document| &document.network);
    let Some(listed) = listed else {
        return regular(section.ok_or_else(|| InputError::new("there is no topology; give topo.csv too"))?, host);
    };
    let mut network = Network::default();
    if let Some(section) = section {
        if let Some(key) = ["pods", "leaves", "hosts_per_leaf"].iter().find(|key| section.text(key).is_some()) {
            return Err(section.error_at(key, "topo.csv gives that already; remove the key"));
        }
        network = links(section, network)?;
    }
    notes.push(format!(
        "topo.csv has no links, so these are assumed or from the TOML file: {} GPUs and {} NICs of {} Gb/s a host, \
         {} spines a pod at {} Gb/s, {} cores at {} Gb/s",
        host.gpus,
        host.nics,
        host.nic_rate / GBIT,
        network.spines,
        network.rate / GBIT,
        network.spines * network.cores_per_spine,
        network.core_rate / GBIT
    ));
    Ok(Topology { host, network, leaf_of_host: listed.leaf_of_host.clone(), pod_of_leaf: listed.pod_of_leaf.clone() })
}

fn host(section: &Record<'_>) -> Result<Host, InputError> {
    let default = Host::default();
    let gpus = section.get("gpus", values::count(1, GPUS_MAX))?.unwrap_or(default.gpus);
    let nics = section.get("nics", values::count(1, GPUS_MAX))?.unwrap_or(default.nics);
    if !gpus.is_multiple_of(nics) {
        return Err(
            section.error_at("nics", &format!("{nics} NICs cannot share {gpus} GPUs equally; set nics to a divisor"))
        );
    }
    Ok(Host {
        gpus,
        nics,
        nic_rate: section.get("nic_rate", values::rate)?.unwrap_or(default.nic_rate),
        pcie_rate: section.get("pcie_rate", values::rate)?.unwrap_or(default.pcie_rate),
        nvlink: section.get("nvlink", values::flag)?.unwrap_or(default.nvlink),
    })
}

fn links(section: &Record<'_>, default: Network) -> Result<Network, InputError> {
    let spines = section.get("spines", values::count(1, PATHS_MAX))?.unwrap_or(default.spines);
    let cores = section.get("cores", values::count(0, PATHS_MAX))?.filter(|&cores| cores > 0);
    let cores = cores.unwrap_or(spines * default.cores_per_spine.min(PATHS_MAX / spines));
    if !cores.is_multiple_of(spines) {
        return Err(
            section.error_at("cores", &format!("each spine of a pod has its own cores; write a multiple of {spines}"))
        );
    }
    Ok(Network {
        spines,
        cores_per_spine: cores / spines,
        rate: section.get("rate", values::rate)?.unwrap_or(default.rate),
        core_rate: section.get("core_rate", values::rate)?.unwrap_or(default.core_rate),
    })
}

fn regular(section: &Record<'_>, host: Host) -> Result<Topology, InputError> {
    if section.fields.is_empty() {
        return Err(section.error("there is no topology; add a [network] table with its keys, or give topo.csv"));
    }
    let count = values::count(1, HOSTS_MAX);
    let pods = section.get("pods", &count)?.unwrap_or(1);
    let (leaves, hosts_per_leaf) = (section.require("leaves", &count)?, section.require("hosts_per_leaf", &count)?);
    let (spines, rate) =
        (section.require("spines", values::count(1, PATHS_MAX))?, section.require("rate", values::rate)?);
    let network = links(section, Network { spines, cores_per_spine: 0, rate, core_rate: rate })?;
    let hosts = pods * leaves * hosts_per_leaf;
    if hosts > HOSTS_MAX {
        Err(section.error(&format!("this makes {hosts} hosts; keep to {HOSTS_MAX}")))
    } else if pods > 1 && network.cores_per_spine == 0 {
        Err(section.error_at("pods", &format!("pods need cores to join them; set cores to a multiple of {spines}")))
    } else if pods == 1 && network.cores_per_spine > 0 {
        Err(section.error_at("cores", "cores only join pods; set pods to 2 or more, or remove cores"))
    } else {
        Ok(Topology::regular(host, network, pods, leaves, hosts_per_leaf))
    }
}
