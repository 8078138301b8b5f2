//! The flows of a workload, and one trial of them.

pub(crate) mod flows;
pub(crate) mod trial;

pub(crate) use self::flows::Flow;
pub(crate) use self::trial::{Progress, Trial};

/// Why a simulation could not go on. A flow that fails is no error: the [`Report`] counts it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the simulation stopped: {0}")]
pub struct RunError(pub(crate) String);
