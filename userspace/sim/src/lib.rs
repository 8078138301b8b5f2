//! A deterministic, packet-level simulator of Clos networks whose hosts run braid's real protocol.
//!
//! It owns the network model, the scenario format, the reports and the seeded fault tests. Packets carry no payload,
//! and no result depends on a socket, the wall clock or thread timing: one seed gives one result.
//!
//! ```
//! let scenario: braid_sim::Scenario = r#"
//!     version = 1
//!     network = { leaves = 2, spines = 4, hosts_per_leaf = 4 }
//!     links = { rate = "100Gb/s", delay = "1us", queue = "256KiB" }
//!     workload = [{ kind = "permutation", size = "2MB" }]
//! "#
//! .parse()?;
//! let report = braid_sim::run(&scenario)?;
//! assert_eq!(report.workloads[0].unfinished, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cluster;
mod faults;
mod network;
mod report;
mod run;
mod scenario;
mod table;
mod units;
mod workload;

pub use crate::workload::RunError;
pub use braid_proto::policy;
pub use faults::{BrokenSeed, FaultSummary, check_faults};
pub use report::{FlowReport, Report, WorkloadReport};
pub use run::{run, run_with};
pub use scenario::{Scenario, ScenarioError};
pub use table::table;
