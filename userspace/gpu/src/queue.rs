//! The commands that braid's kernel carries out, and the memory that they work in.
//!
//! A thread that waits for the GPU, as in `.item()`, can hold up every other thread's calls to the driver. So whoever feeds
//! a resident kernel that the GPU is waiting for speaks to it only through pinned memory, as NCCL's proxy does.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use braid::Region;
use braid_collective::accelerator::{Accelerator, Arithmetic, Job};
use braid_collective::{DataType, ReduceOp};
use braid_fork::lock;

use crate::cuda::launch::{BLOCKS, Launch, Launcher};
use crate::device::wait_until;
use crate::limits::{CHUNK, DRAIN_POLL, PIECE};
use crate::{DeviceRegion, Gpu, Result, cuda};

/// These and the two types below are `kernel/commands.c`'s.
const CAPACITY: usize = 512;
const WORDS: usize = 8;

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Nothing,
    End,
    Copy,
    Poison,
    Scale,
    Combine,
    Fold,
}

#[derive(Clone, Copy, Default)]
struct Command {
    kind: Kind,
    to: u64,
    from: u64,
    len: usize,
    stride_or_factor: u64,
    data_type: u32,
    averages: bool,
    counts: [u32; 2],
}

/// The kernel's number for a type that it can compute in.
pub(crate) fn type_number(data_type: DataType) -> Option<u32> {
    [DataType::F16, DataType::BF16, DataType::F32, DataType::F64]
        .iter()
        .position(|&it| it == data_type)
        .map(|at| at as u32 + 1)
}

/// Never freed, since freeing waits for every kernel.
static IDLE: Mutex<Vec<Queue>> = Mutex::new(Vec::new());

pub(crate) struct Queue {
    gpu: Gpu,
    pub launcher: Launcher,
    /// The commands, and then each block's count.
    lines: &'static [[AtomicU64; WORDS]],
    /// Commands that the kernel has been shown, and those that wait for room.
    shown: u64,
    backlog: VecDeque<Command>,
    /// The commands that had ended at the last look, and since when that is so.
    progress: (u64, Instant),
    /// Memory that commands up to this number still use.
    retained: Vec<(u64, Vec<DeviceRegion>)>,
    /// Set between `begin` and `end`. At other times each batch has a launch of its own, and no kernel waits for a peer.
    is_resident: bool,
    last_launch: Option<Result<Launch>>,
    /// Three chunks each.
    pub pinned: Region,
    pub workspace: DeviceRegion,
}

impl Queue {
    /// Making a new one may wait for running kernels.
    pub fn take(gpu: &Gpu) -> Result<Self> {
        gpu.check()?;
        if let Some(idle) = lock(&IDLE).extract_if(.., |idle| idle.gpu.ordinal() == gpu.ordinal()).next() {
            return Ok(idle);
        }
        let (launcher, workspace) = (cuda::launcher(gpu.ordinal())?, gpu.allocate(3 * CHUNK)?);
        let (pinned, lines) = launcher.pin(3 * CHUNK + (CAPACITY + BLOCKS) * WORDS * 8)?.split_at_mut(3 * CHUNK);
        // SAFETY: both are zeroed, aligned to a page, never freed, and reached only through what is made here.
        let (pinned, lines) = unsafe {
            let lines = std::slice::from_raw_parts(lines.as_mut_ptr().cast(), CAPACITY + BLOCKS);
            (Region::from_raw_parts(NonNull::from(pinned).cast(), 3 * CHUNK, Arc::new(())), lines)
        };
        let ((backlog, retained), progress) = (Default::default(), (0, Instant::now()));
        Ok(Self {
            gpu: gpu.clone(),
            launcher,
            lines,
            shown: 0,
            backlog,
            progress,
            retained,
            is_resident: false,
            last_launch: None,
            pinned,
            workspace,
        })
    }

    /// Lets another use it once the kernel has caught up, which after a failure may take any time.
    pub fn give_back(mut self) {
        let keep = |queue| lock(&IDLE).push(queue);
        if self.is_drained() {
            return keep(self);
        } else if self.gpu.check().is_err() {
            return std::mem::forget(self);
        }
        let drain = move || {
            while !self.is_drained() {
                thread::sleep(DRAIN_POLL);
            }
            keep(self);
        };
        // Without a thread the kernel never ends, and the process is past saving.
        let _ = thread::Builder::new().name("braid-gpu".into()).spawn(drain);
    }

    pub fn address(&self) -> u64 {
        self.lines.as_ptr() as u64
    }

    /// The number of the last command.
    pub fn last(&self) -> u64 {
        self.shown + self.backlog.len() as u64
    }

    /// Shows the kernel what it has room for, and returns the number up to which all have ended.
    pub fn advance(&mut self) -> u64 {
        let first_unfinished =
            |block: usize| self.lines[CAPACITY + block][0].load(Acquire) * BLOCKS as u64 + block as u64;
        let ended = (0..BLOCKS).map(first_unfinished).min().unwrap_or(0);
        if ended != self.progress.0 || ended == self.shown {
            self.progress = (ended, Instant::now());
        }
        while self.shown < ended + CAPACITY as u64
            && let Some(Command { kind, to, from, len, stride_or_factor, data_type, averages, counts }) =
                self.backlog.pop_front()
        {
            let (line, pair) = (&self.lines[self.shown as usize % CAPACITY], |low: u32, high: u32| {
                u64::from(high) << 32 | u64::from(low)
            });
            let words = [
                to,
                from,
                len as u64,
                stride_or_factor,
                pair(kind as u32, data_type),
                pair(averages.into(), counts[0]),
                counts[1].into(),
            ];
            line[1..].iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
            self.shown += 1;
            line[0].store(self.shown, Release);
        }
        self.retained.retain(|(last, _)| *last > ended);
        ended
    }

    pub fn is_drained(&mut self) -> bool {
        self.advance() == self.last()
    }

    /// The same for a kernel that is known to be running, and so fails if that has stopped.
    fn advance_running(&mut self) -> Result<u64> {
        let ended = self.advance();
        self.gpu.check()?;
        // Either failure is that of the whole context, which runs nothing more.
        let failure = match self.last_launch.take_if(|launch| launch.is_err()) {
            Some(refused) => refused.err(),
            None => self.last_launch.iter().flatten().find_map(|launch| launch.check().err()),
        };
        if let Some(error) = failure {
            self.gpu.give_up();
            return Err(error);
        }
        if self.progress.1.elapsed() < self.gpu.0.device.patience() { Ok(ended) } else { Err(self.gpu.give_up()) }
    }

    /// Waits for a running kernel to finish the commands up to `number`.
    pub fn wait(&mut self, number: u64) -> Result<()> {
        wait_until(|| Ok(self.advance_running()? >= number))
    }

    /// Waits until every block of the next launch is running, which takes as long as the work before it.
    pub fn begin(&mut self, mut may_wait: impl FnMut() -> Result<()>) -> Result<()> {
        (self.is_resident, self.last_launch) = (true, None);
        may_wait()?;
        self.backlog.extend([Command::default(); BLOCKS]);
        wait_until(|| if self.is_drained() { Ok(true) } else { may_wait().map(|()| false) })
    }

    /// Ends the launch, after it has filled `spoilt` with ones, which every float takes for NaN. It does not wait.
    pub fn end(&mut self, spoilt: Vec<DeviceRegion>) {
        for region in &spoilt {
            let (at, len) = (region.address(), region.len());
            self.backlog.push_back(Command { kind: Kind::Poison, to: at, from: at, len, ..Command::default() });
        }
        self.backlog.extend([Command { kind: Kind::End, ..Command::default() }; BLOCKS]);
        self.retained.push((self.last(), spoilt));
        self.is_resident = false;
        self.advance();
    }

    /// In pieces, so that several blocks share it.
    fn push(&mut self, command: Command) -> u64 {
        let Command { to, from, len, .. } = command;
        let piece =
            |at: usize| Command { to: to + at as u64, from: from + at as u64, len: PIECE.min(len - at), ..command };
        self.backlog.extend((0..len).step_by(PIECE).map(piece));
        if !self.is_resident && len > 0 {
            self.backlog.extend([Command { kind: Kind::End, ..Command::default() }; BLOCKS]);
            // SAFETY: it is this queue's address, and the commands end.
            self.last_launch = Some(unsafe { self.launcher.launch(self.address()) });
        }
        self.advance();
        self.last()
    }

    pub fn copy(&mut self, to: u64, from: u64, len: usize) -> u64 {
        self.push(Command { kind: Kind::Copy, to, from, len, ..Command::default() })
    }

    pub fn scale(&mut self, to: u64, from: Range<u64>, data_type: DataType, factor: f64) -> u64 {
        let (len, data_type) = ((from.end - from.start) as usize, type_number(data_type).unwrap_or(0));
        self.push(Command {
            kind: Kind::Scale,
            to,
            from: from.start,
            len,
            stride_or_factor: factor.to_bits(),
            data_type,
            ..Command::default()
        })
    }

    /// Copies any host memory to the device, through the pinned.
    pub fn upload(&mut self, to: u64, from: &[u8]) -> Result<()> {
        for (piece, to) in from.chunks(CHUNK).zip((to..).step_by(CHUNK)) {
            self.pinned[..piece.len()].copy_from_slice(piece);
            let last = self.copy(to, self.pinned.as_ptr() as u64, piece.len());
            self.wait(last)?;
        }
        Ok(())
    }

    pub fn download(&mut self, to: &mut [u8], from: u64) -> Result<()> {
        for (piece, from) in to.chunks_mut(CHUNK).zip((from..).step_by(CHUNK)) {
            let pinned = self.pinned.as_mut_ptr() as u64;
            let last = self.copy(pinned, from, piece.len());
            self.wait(last)?;
            piece.copy_from_slice(&self.pinned[..piece.len()]);
        }
        Ok(())
    }
}

impl Accelerator for Queue {
    fn start(&mut self, Job { arithmetic, from, to, len }: Job, data_type: DataType, op: ReduceOp) -> u64 {
        let (kind, counts) = match arithmetic {
            Arithmetic::Copy => return self.copy(to, from, len),
            Arithmetic::Combine(counts) => (Kind::Combine, counts),
            Arithmetic::Fold(blocks) => (Kind::Fold, [1, blocks]),
        };
        let (data_type, averages) = (type_number(data_type).unwrap_or(0), op == ReduceOp::Average);
        self.push(Command { kind, to, from, len, stride_or_factor: len as u64, data_type, averages, counts })
    }

    fn ended(&mut self) -> std::result::Result<u64, String> {
        self.advance_running().map_err(|error| error.to_string())
    }
}
