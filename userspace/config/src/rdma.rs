//! The RDMA settings that clusters also give by NCCL's and CUDA's variables.

use braid_rdma::Fabric;

use crate::{ConfigError, Vars};

pub(crate) fn fabric(vars: &Vars) -> Result<Fabric, ConfigError> {
    let number = |own, nccls, most: u16, expected: &'static str| {
        let read = |text: &str| text.parse().ok().filter(|&number| number <= most).ok_or(expected);
        // NCCL takes a negative number for none.
        let theirs = || vars.get(nccls).and_then(|text| read(text.trim()).ok());
        vars.parse(own, read).map(|number| number.or_else(theirs))
    };
    Ok(Fabric {
        pkey_index: number("BRAID_RDMA_PKEY", "NCCL_IB_PKEY", u16::MAX, "expected an index")?.unwrap_or(0),
        service_level: number("BRAID_RDMA_SL", "NCCL_IB_SL", 15, "expected 0 to 15")?.unwrap_or(0) as u8,
        traffic_class: number("BRAID_RDMA_TC", "NCCL_IB_TC", 255, "expected 0 to 255")?.map(|class| class as u8),
    })
}

/// The PCI address of the GPU that a rank takes by convention.
pub(crate) fn gpu_of(local_rank: usize, vars: &Vars) -> Option<String> {
    let visible = vars.get("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let visible: Vec<usize> = visible.split(',').map_while(|index| index.trim().parse().ok()).collect();
    braid_rdma::gpu_at(local_rank.checked_rem(visible.len()).map_or(local_rank, |at| visible[at]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(set: &[(&str, &str)]) -> Result<Fabric, ConfigError> {
        fabric(&Vars(&|name| set.iter().find(|(each, _)| *each == name).map(|(_, value)| value.to_string())))
    }

    #[test]
    fn nccls_variables_count_where_braids_are_not_set() {
        let set = [("NCCL_IB_PKEY", "1"), ("NCCL_IB_SL", "3"), ("BRAID_RDMA_SL", "5"), ("NCCL_IB_TC", "106")];
        assert_eq!(with(&set).unwrap(), Fabric { pkey_index: 1, service_level: 5, traffic_class: Some(106) });
        assert_eq!(with(&[("NCCL_IB_TC", "-1")]).unwrap(), Fabric::default());
        assert!(with(&[("BRAID_RDMA_SL", "16")]).unwrap_err().to_string().contains("0 to 15"));
    }
}
