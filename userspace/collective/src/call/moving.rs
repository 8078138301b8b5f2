//! The collectives that only move bytes. The type is there so that ranks which disagree on it are told.

use braid::Rank;

use super::{Call, ensure_equal, whole_elements};
use crate::algorithm::Algorithm;
use crate::element::{DataType, ReduceOp};
use crate::error::Error;
use crate::reduce::Reduction;
use crate::run::{Buffers, Payload};
use crate::schedule::Task;
use crate::signature::{Kind, Signature, digest};

/// For each rank, the length of the message to or from it, if there is one.
type Messages = Vec<Option<usize>>;

impl Call {
    pub(super) async fn broadcast(&mut self, buffer: &mut [u8], data_type: DataType, root: Rank) -> Result<(), Error> {
        let len = whole_elements(buffer, data_type)?;
        let signature = self.rooted(self.signature(Kind::Broadcast, data_type).sized(len), root)?;
        let algorithm = self.choose(Kind::Broadcast, signature, len, false).await?;
        let buffers = Buffers { inputs: &[], outputs: &mut [buffer], reduction: None };
        self.run(signature, (Task::Broadcast { len, root }, algorithm), Payload::None, buffers).await
    }

    pub(super) async fn all_gather(
        &mut self,
        input: Option<&[u8]>,
        blocks: &mut [&mut [u8]],
        data_type: DataType,
    ) -> Result<(), Error> {
        let (lens, rank) = (self.block_lens(blocks, data_type)?, self.rank().0);
        if let Some(input) = input {
            ensure_equal(input.len(), lens[rank])?;
            blocks[rank].copy_from_slice(input);
        }
        let len = lens.iter().sum();
        let signature = self.signature(Kind::AllGather, data_type).sized(len);
        let algorithm = self.choose(Kind::AllGather, signature, len, false).await?;
        let (task, buffers) =
            (Task::AllGather { lens: lens.clone() }, Buffers { inputs: &[], outputs: blocks, reduction: None });
        self.run(signature, (task, algorithm), Payload::BlockLens(&lens), buffers).await
    }

    pub(super) async fn all_to_all(
        &mut self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        data_type: DataType,
    ) -> Result<(), Error> {
        let (sends, receives) = (self.block_lens(inputs, data_type)?, self.block_lens(outputs, data_type)?);
        let (rank, signature) = (self.rank().0, self.signature(Kind::AllToAll, data_type));
        ensure_equal(sends[rank], receives[rank])?;
        // Both ends of each message enter it, so over all ranks the entries cancel if the lengths agree.
        let entries = |peer: usize| digest([rank, peer, sends[peer]]) ^ digest([peer, rank, receives[peer]]);
        let mut ledger = (0..sends.len()).fold(0, |ledger, peer| ledger ^ entries(peer)).to_ne_bytes();
        let payload = Payload::Reduced(&mut ledger, Reduction::of(DataType::U64, ReduceOp::BitXor)?.kernel);
        let [sends, receives] = [sends, receives].map(|lens| lens.into_iter().map(Some).collect());
        self.exchange(signature, (sends, receives), payload, inputs, outputs).await?;
        if ledger == [0; 8] {
            return Ok(());
        }
        // The rank that got the wrong length knows both sides. It will not come to this, and will say why.
        self.runner.agree(signature, Payload::None).await?;
        Err(Error::Invalid("the ranks' all-to-all lengths do not match; each pair must give the same".into()))
    }

    pub(super) async fn gather(
        &mut self,
        input: &[u8],
        outputs: &mut [&mut [u8]],
        data_type: DataType,
        root: Rank,
    ) -> Result<(), Error> {
        let len = whole_elements(input, data_type)?;
        let signature = self.rooted(self.signature(Kind::Gather, data_type).sized(len), root)?;
        let messages = self.star(len, outputs, root, |block| ensure_equal(len, block))?;
        self.exchange(signature, messages, Payload::None, &vec![input; root.0 + 1], outputs).await
    }

    pub(super) async fn scatter(
        &mut self,
        inputs: &[&[u8]],
        output: &mut [u8],
        data_type: DataType,
        root: Rank,
    ) -> Result<(), Error> {
        let len = whole_elements(output, data_type)?;
        let signature = self.rooted(self.signature(Kind::Scatter, data_type).sized(len), root)?;
        let (receives, sends) = self.star(len, inputs, root, |block| ensure_equal(block, len))?;
        let mut outputs: Vec<_> = (0..root.0).map(|_| Default::default()).chain([output]).collect();
        self.exchange(signature, (sends, receives), Payload::None, inputs, &mut outputs).await
    }

    async fn exchange(
        &mut self,
        signature: Signature,
        (sends, receives): (Messages, Messages),
        payload: Payload<'_>,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), Error> {
        let (task, buffers) = (Task::Exchange { sends, receives }, Buffers { inputs, outputs, reduction: None });
        self.algorithm = Some(Algorithm::Direct);
        self.run(signature, (task, Algorithm::Direct), payload, buffers).await
    }

    /// This rank's messages of `len` bytes: that of its single buffer, and those of the root's `blocks`.
    fn star(
        &self,
        len: usize,
        blocks: &[impl AsRef<[u8]>],
        root: Rank,
        check_len: impl Fn(usize) -> Result<(), Error>,
    ) -> Result<(Messages, Messages), Error> {
        let mut single = vec![None; self.world()];
        let mut listed = single.clone();
        single[root.0] = Some(len);
        if self.rank() == root {
            for (rank, block) in self.block_lens(blocks, DataType::U8)?.into_iter().enumerate() {
                if (rank, block) != (root.0, 0) {
                    check_len(block)?;
                    listed[rank] = Some(len);
                }
            }
        }
        Ok((single, listed))
    }
}
