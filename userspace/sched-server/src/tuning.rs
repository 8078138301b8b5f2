//! The tuning constants of the live scheduler, by the module that uses them. Each says where its value came from.

pub mod decide {
    /// The prediction simulates the jobs, which takes about a second at this many flows.
    pub const PREDICTED_FLOWS_MAX: usize = 200;
}

pub mod job {
    /// Routes are planned only for a job that has traced this much of its traffic.
    pub const TRACED_ENOUGH: f64 = 0.8;
}

pub mod members {
    /// Endpoints whose periods differ by less than this factor have measured the same iteration.
    pub const SAME_PERIOD: f64 = 1.5;
    /// An exabyte, the most that a report may claim. Scaling one to its job's period could exceed that.
    pub const FLOW_BYTES_MAX: f64 = 1e18;
}

pub mod sessions {
    use std::time::Duration;

    /// Four jobs of the largest world.
    pub const ENDPOINTS_MAX: usize = 16_384;
    /// An endpoint sends a few messages a second. One that sends this many between two sweeps is closed.
    pub const FLOOD: usize = 1000;
    pub const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
    /// Refused endpoints call again and again, so the log hears of one only this often.
    pub const WARNING_INTERVAL: Duration = Duration::from_secs(10);
}

pub mod status {
    use std::time::Duration;

    /// How long an operator waits for the plan at one address.
    pub const ASK_LIMIT: Duration = Duration::from_secs(10);
}

pub mod trigger {
    use std::time::Duration;

    /// How long a job's coming or going must last: enough for the rest of its ranks, or for one that calls again.
    pub const SETTLING: Duration = Duration::from_secs(1);
    /// By what factor a figure must move, and for how long. Measured figures jitter by a few per cent.
    pub const DRIFT: f64 = 1.25;
    pub const DRIFT_SETTLING: Duration = Duration::from_secs(5);
    /// Computation that differs by less than this many seconds is the same, within the sampling.
    pub const SAME_SECONDS: f64 = 0.005;
    /// Causes that are named in one line of the log.
    pub const CAUSES_MAX: usize = 4;
}

pub mod vote {
    /// An even number: each trial is followed by its mirror image, so that like jobs win equally often.
    pub const TRIALS: usize = 16;
    /// How far a trial's computation is off, at most: half of the drift that makes a new plan.
    pub const JITTER: f64 = 0.12;
    /// The trials that must agree for a job to get a class, and to keep the one that it has.
    pub const TO_GET: usize = 13;
    pub const TO_KEEP: usize = 10;
    /// More jobs than this are planned once, so that a plan does not lag behind their coming and going.
    pub const JOBS_MAX: usize = 64;
}
