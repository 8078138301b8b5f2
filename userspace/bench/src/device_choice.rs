//! Where the buffers are.

use anyhow::Context;
use anyhow::Result;
use braid::Rank;
use braid_gpu::Gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Host,
    /// With no number, ranks take the host's GPUs in turn, by `LOCAL_RANK` if it is set.
    Cuda(Option<usize>),
}

impl DeviceChoice {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Some(Self::Host),
            "cuda" => Some(Self::Cuda(None)),
            other => other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Some).map(Self::Cuda),
        }
        .ok_or("expected cpu, cuda, or cuda:N")
    }

    pub fn name(self) -> &'static str {
        if self == Self::Host { "cpu" } else { "cuda" }
    }

    pub fn open(self, rank: Rank) -> Result<Option<Gpu>> {
        let Self::Cuda(ordinal) = self else { return Ok(None) };
        let turn = std::env::var("LOCAL_RANK").ok().and_then(|text| text.trim().parse().ok()).unwrap_or(rank.0);
        let open = || Gpu::open(ordinal.map_or_else(|| Gpu::count().map(|count| turn % count.max(1)), Ok)?);
        open().map(Some).context("--device cuda")
    }
}
