//! Whose XDP program it is, by its name.

use braid_ebpf_maps as maps;

/// Whose a program is, by its name.
#[derive(Debug, PartialEq)]
pub(crate) enum Ownership {
    Ours,
    OtherLayout(u32),
    Foreign,
}

impl Ownership {
    pub(crate) fn of(name: &str) -> Self {
        let layout = name.strip_prefix("braid_").and_then(|rest| rest.rsplit_once("_v")?.1.parse().ok());
        // The first layout had no number.
        match layout.or((name == "braid_steer").then_some(1)) {
            Some(maps::LAYOUT) => Self::Ours,
            Some(layout) => Self::OtherLayout(layout),
            None => Self::Foreign,
        }
    }
}
