//! Scheduling between jobs that share a fabric, after Crux (Cao et al., SIGCOMM 2024).
//!
//! It owns the model of a job, the planner, the flow-level simulator that judges a plan, and the files that describe a
//! cluster. It touches no socket, clock or thread: one input and one seed give one result.
//!
//! ```
//! use braid_sched::{Fabric, Job, Options, plan, predict};
//!
//! let fabric = Fabric::one_link();
//! let jobs = [Job::on_one_link(8, 0.3, 0.0, 1.0), Job::on_one_link(64, 1.0, 0.0, 0.7)];
//! let plan = plan(&fabric, &jobs, &Options::default())?;
//! assert_eq!((plan.jobs[0].level, plan.jobs[1].level), (Some(2), Some(0)));
//! assert!(predict(&fabric, &jobs, &plan).gain() > 0.1);
//! # Ok::<(), braid_sched::PlanError>(())
//! ```

mod crux;
mod demand;
mod error;
mod explain;
mod fluid;
mod input;
mod model;
mod outcome;
mod predict;
mod replay;
mod sharing;
mod trace;

pub use crate::error::InputError;
pub use crate::outcome::Outcome;
pub use crux::{Decision, Options, Plan, Routing, plan};
pub use explain::{FlowPlan, JobPlan, PlanReport, Utilisations};
pub use input::parse_seconds;
pub use model::{Fabric, Flow, JOBS_MAX, Job, LEVELS_MAX, LinkId, PlanError};
pub use predict::{Prediction, predict};
pub use replay::{Replay, ReplayOptions, Scheduler, Score};
pub use trace::{Generator, Origin, Trace};
