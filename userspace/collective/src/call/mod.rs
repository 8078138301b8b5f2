//! One numbered call: it waits for its turn, picks a plan, runs it, and spreads a failure.

mod moving;
mod offloaded;
mod reducing;

use std::sync::Arc;
use std::time::Duration;

use braid::{EAGER_MAX, Rank};

use crate::algorithm::Algorithm;
use crate::element::DataType;
use crate::error::Error;
use crate::model::{self, Model};
use crate::operation::Collective;
use crate::planner::Planner;
use crate::run::{Buffers, Needs, Payload, Runner, Shared};
use crate::schedule::{Plan, Task};
use crate::signature::{Kind, Origin, Signature, digest};
use crate::tuning::queue::TINY;

/// As they stood when the call was made.
#[derive(Clone)]
pub(crate) struct Settings {
    pub timeout: Option<Duration>,
    pub forced: Result<Option<Algorithm>, Error>,
    pub deterministic: bool,
    pub origin: Origin,
}

pub(crate) struct Call {
    pub runner: Runner,
    planner: Arc<Planner>,
    forced: Result<Option<Algorithm>, Error>,
    /// A tiny call is scheduled without the measurement, so that it need not wait for one.
    uses_measurement: bool,
    measures: bool,
    /// The size of its elements.
    element: usize,

    /// The length of the collective that this call's are parts of.
    pub whole_len: Option<usize>,
    /// That of the last part that moved data.
    pub algorithm: Option<Algorithm>,
}

impl Call {
    /// Takes the next number. Unless its `kind` has one schedule, `len` is the same on every rank.
    pub fn new(shared: &Arc<Shared>, planner: &Arc<Planner>, settings: &Settings, kind: Kind, len: usize) -> Self {
        let group = &shared.members.group;
        let may_measure = group.world() > 1 && !settings.deterministic && !group.endpoint().config().deterministic;
        let is_large = kind == Kind::Survey || (model::algorithms(kind).len() > 1 && len > EAGER_MAX);
        let mut measures = false;
        let runner = Runner::new(shared, kind.recorded_name(), settings.timeout, settings.origin, || {
            measures = may_measure && is_large && planner.count_use();
            Needs { len, is_fence: matches!(kind, Kind::Barrier | Kind::Survey), measures }
        });
        let (planner, forced, uses_measurement) = (planner.clone(), settings.forced.clone(), may_measure && len > TINY);
        Self { runner, planner, forced, uses_measurement, measures, element: 1, whole_len: None, algorithm: None }
    }

    /// Runs the call, or one part of it.
    pub async fn perform(
        &mut self,
        collective: Collective,
        data_type: DataType,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), Error> {
        self.element = data_type.size();
        let outcome = async {
            self.runner.turn().await?;
            match (collective, inputs, outputs) {
                (Collective::AllReduce(op), [], [buffer]) => self.all_reduce(buffer, data_type, op).await,
                (Collective::Reduce(op, root), [], [buffer]) => self.reduce(buffer, data_type, op, root).await,
                (Collective::Broadcast(root), [], [buffer]) => self.broadcast(buffer, data_type, root).await,
                (Collective::AllGather, [] | [_], blocks) => {
                    self.all_gather(inputs.first().copied(), blocks, data_type).await
                }
                (Collective::ReduceScatter(op), _, [output]) => {
                    self.reduce_scatter(inputs, output, data_type, op).await
                }
                (Collective::AllToAll, _, outputs) => self.all_to_all(inputs, outputs, data_type).await,
                (Collective::Gather(root), [input], outputs) => self.gather(input, outputs, data_type, root).await,
                (Collective::Scatter(root), _, [output]) => self.scatter(inputs, output, data_type, root).await,
                (Collective::Barrier, [], []) => self.runner.agree(Signature::new(Kind::Barrier), Payload::None).await,
                (_, _, outputs) => Err(Error::Invalid(format!(
                    "{} cannot take {} inputs and {} outputs; `Collective` says what each takes",
                    collective.kind().name(),
                    inputs.len(),
                    outputs.len()
                ))),
            }?;
            self.runner.check_threads().await
        };
        let outcome = outcome.await;
        self.runner.conclude(outcome)
    }

    pub async fn measure(&mut self) -> Result<(), Error> {
        let signature = Signature::new(Kind::Survey);
        let outcome = async {
            self.runner.turn().await?;
            self.measure_if_due(signature).await?;
            self.runner.agree(signature.scheduled(Algorithm::RecursiveDoubling, 0), Payload::None).await
        };
        let outcome = outcome.await;
        self.runner.conclude(outcome)
    }

    async fn measure_if_due(&mut self, signature: Signature) -> Result<(), Error> {
        if std::mem::take(&mut self.measures) {
            self.planner.measure(&mut self.runner, signature).await?;
            self.runner.on_measured();
        }
        Ok(())
    }

    fn rank(&self) -> Rank {
        self.runner.members().group.rank()
    }

    fn world(&self) -> usize {
        self.runner.members().group.world()
    }

    fn signature(&self, kind: Kind, data_type: DataType) -> Signature {
        Signature::new(kind).of(data_type).part_of(self.whole_len)
    }

    fn rooted(&self, signature: Signature, root: Rank) -> Result<Signature, Error> {
        self.runner.members().ensure_member(root, "root")?;
        Ok(signature.rooted(self.runner.members().job_rank(root)))
    }

    fn model(&self) -> Arc<Model> {
        let measured = self.uses_measurement.then(|| self.planner.measured()).flatten();
        measured.unwrap_or_else(|| self.planner.assumed.clone())
    }

    /// `len` is the same on every rank. `rounds` says that each step of a reduction would lose accuracy.
    async fn choose(&mut self, kind: Kind, signature: Signature, len: usize, rounds: bool) -> Result<Algorithm, Error> {
        let forced = self.forced.clone()?.filter(|forced| model::algorithms(kind).contains(forced));
        self.measure_if_due(signature).await?;
        let algorithm = forced.unwrap_or_else(|| self.model().choose(kind, len, rounds));
        Ok(*self.algorithm.insert(algorithm))
    }

    async fn run(
        &mut self,
        signature: Signature,
        (task, algorithm): (Task, Algorithm),
        payload: Payload<'_>,
        buffers: Buffers<'_, '_>,
    ) -> Result<(), Error> {
        let (signature, plan) = self.plan(signature, (task, algorithm), &payload, false);
        self.runner.run(signature, payload, &plan, buffers).await
    }

    fn plan(
        &mut self,
        signature: Signature,
        (task, algorithm): (Task, Algorithm),
        payload: &Payload,
        on_device: bool,
    ) -> (Signature, Arc<Plan>) {
        let model = self.model();
        self.runner.round_trip = model.layout.round_trip;
        self.runner.element = Some(self.element).filter(|_| !matches!(task, Task::Exchange { .. }));
        let layout = match (payload, &task) {
            (Payload::BlockLens(lens), _) => model.layout.digest ^ digest(lens.iter().copied()),
            (_, Task::Exchange { .. }) => 0,
            _ => model.layout.digest,
        };
        (
            signature.scheduled(algorithm, layout),
            self.planner.plan(task, algorithm, &model.layout, self.rank(), on_device),
        )
    }

    /// Each block's length, if there is one for each rank and each holds whole elements.
    fn block_lens(&self, blocks: &[impl AsRef<[u8]>], data_type: DataType) -> Result<Vec<usize>, Error> {
        let (count, world) = (blocks.len(), self.world());
        if count != world {
            return Err(Error::Invalid(format!("{count} blocks were given for {world} ranks; give one for each rank")));
        }
        blocks.iter().map(|block| whole_elements(block.as_ref(), data_type)).collect()
    }
}

/// The buffer's length, if it holds whole elements.
fn whole_elements(buffer: &[u8], data_type: DataType) -> Result<usize, Error> {
    let (len, multiple) = (buffer.len(), data_type.size());
    len.is_multiple_of(multiple).then_some(len).ok_or(Error::Indivisible { len, multiple, parts: "whole elements" })
}

pub(crate) fn ensure_equal(source_len: usize, destination_len: usize) -> Result<(), Error> {
    (source_len == destination_len).then_some(()).ok_or(Error::UnequalBuffers { source_len, destination_len })
}
