//! What a communicator's calls share in order to pick their schedules: the measured model, and the plans made so far.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use braid::Rank;
use braid_fork::lock;

use crate::algorithm::Algorithm;
use crate::error::Error;
use crate::model::{Costs, Model};
use crate::run::{Payload, Runner};
use crate::schedule::{self, Layout, Plan, Task};
use crate::signature::Signature;
use crate::survey::{self, Survey};
use crate::tuning::planner::{CACHED_STEPS, MEASURED_AT};

#[derive(Default)]
struct Plans {
    /// By task, algorithm, the layout's digest, and whether it is for a device.
    made: HashMap<(Task, Algorithm, u64, bool), Arc<Plan>>,
    steps: usize,
}

pub(crate) struct Planner {
    pub assumed: Arc<Model>,
    measured: Mutex<Option<(Arc<Model>, Arc<Survey>)>>,
    /// The calls that were large enough to want a measurement.
    uses: AtomicU64,
    plans: Mutex<Plans>,
}

impl Planner {
    pub fn new(world: usize) -> Self {
        let assumed = Arc::new(Model::new(Layout::in_rank_order(world), Costs::ASSUMED));
        Self { assumed, measured: Mutex::default(), uses: AtomicU64::new(0), plans: Mutex::default() }
    }

    pub fn measured(&self) -> Option<Arc<Model>> {
        lock(&self.measured).as_ref().map(|(model, _)| model.clone())
    }

    /// Counts a large call as it is numbered, and says whether it is one that may measure.
    pub fn count_use(&self) -> bool {
        MEASURED_AT.contains(&(self.uses.fetch_add(1, Relaxed) + 1))
    }

    /// Measures the network, unless there is a result that can be trusted. All older calls have ended.
    pub async fn measure(&self, runner: &mut Runner, signature: Signature) -> Result<(), Error> {
        let held = lock(&self.measured).as_ref().map(|(_, survey)| survey.clone());
        if held.as_ref().is_none_or(|held| held.is_doubtful) {
            // A rank that makes another call would not join in, and must be told so in that call's terms.
            runner.agree(signature, Payload::None).await?;
            runner.is_measuring = true;
            let survey = Box::pin(survey::obtain(runner, held.is_none())).await?;
            runner.is_measuring = false;
            if held.is_none_or(|held| survey.betters(&held)) {
                *lock(&self.measured) = Some((Arc::new(survey.model_of(&runner.members().group)), survey));
            }
        }
        Ok(())
    }

    pub fn plan(&self, task: Task, algorithm: Algorithm, layout: &Layout, rank: Rank, on_device: bool) -> Arc<Plan> {
        let (mut plans, key) = (lock(&self.plans), (task, algorithm, layout.digest, on_device));
        if let Some(plan) = plans.made.get(&key) {
            return plan.clone();
        } else if plans.steps > CACHED_STEPS {
            *plans = Plans::default();
        }
        let steps = schedule::build(&key.0, algorithm, layout, rank);
        let plan = Arc::new(Plan::new(if on_device { schedule::offloaded(steps) } else { steps }));
        plans.steps += plan.steps.len() + layout.order.len();
        plans.made.insert(key, plan.clone());
        plan
    }
}
