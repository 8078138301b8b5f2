//! What a check found, and words that the checks share.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::tuning::finding::EVIDENCE_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Healthy,
    MissingRank,
    Unreachable,
    Mismatch,
    Hang,
    Failure,
    SlowRank,
    SlowPath,
    DeadPath,
    PacketLoss,
}

impl Cause {
    pub fn title(self) -> &'static str {
        match self {
            Self::Healthy => "nothing wrong",
            Self::MissingRank => "missing rank",
            Self::Unreachable => "unreachable",
            Self::Mismatch => "mismatch",
            Self::Hang => "hang",
            Self::Failure => "failure",
            Self::SlowRank => "slow rank",
            Self::SlowPath => "slow path",
            Self::DeadPath => "dead path",
            Self::PacketLoss => "packet loss",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    /// The ranks at fault; none where the network is.
    pub ranks: Vec<usize>,
    pub summary: String,
    pub evidence: Vec<String>,
    pub next: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
}

/// The paths at fault from one endpoint to another.
#[derive(Debug, Serialize)]
pub struct Route {
    pub from: String,
    pub to: String,
    pub from_rank: Option<usize>,
    pub to_rank: Option<usize>,
    /// The worst first.
    pub source_ports: Vec<u16>,
}

impl Finding {
    pub fn new(cause: Cause, summary: String, evidence: impl IntoIterator<Item = String>, next: &str) -> Self {
        let mut evidence: Vec<_> = evidence.into_iter().collect();
        if evidence.len() > EVIDENCE_MAX + 1 {
            let more = evidence.split_off(EVIDENCE_MAX).len();
            evidence.push(format!("and {more} more like these"));
        }
        Self { cause, ranks: Vec::new(), summary, evidence, next: next.into(), routes: Vec::new() }
    }

    pub fn blaming(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: BTreeSet::from_iter(ranks).into_iter().collect(), ..self }
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.0995), share * 100.0)
}

/// The value that `share` of `values` lie below, or 0 of none.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len().saturating_sub(1) as f64 * share) as usize).copied().unwrap_or(0.0)
}
