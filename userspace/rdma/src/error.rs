//! Why RDMA cannot be had.

use std::io;

use nix::sys::resource::{Resource, getrlimit};

/// Why RDMA cannot be had, with the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum RdmaError {
    #[error("this host has no RDMA device; load its driver, or in a container pass /dev/infiniband in")]
    NoDevice,
    #[error("there is no RDMA port {wanted:?}; set BRAID_RDMA_DEVICE to one of: {known}")]
    NoSuchDevice { wanted: String, known: String },
    #[error("{device} is RDMA in software, which is slower than UDP; to use it, set BRAID_RDMA_DEVICE={device}")]
    Software { device: String },
    #[error("RDMA port {port} is down; {fix}")]
    PortDown { port: String, fix: String },
    #[error("RDMA port {port} has no RoCE v2 GID that can be routed; give its interface an IP address")]
    NoGid { port: String },
    #[error("GID {index} of RDMA port {port} {problem}; unset BRAID_RDMA_GID, or set it to {right}")]
    WrongGid { port: String, index: u8, problem: &'static str, right: u8 },
    #[error("RDMA port {port} has an MTU of {mtu}, and braid needs 1024; raise its interface's MTU to 1500 or more")]
    SmallMtu { port: String, mtu: usize },
    #[error("RDMA port {port} has {count} partition keys, and none at index {index}; set BRAID_RDMA_PKEY lower")]
    NoPartition { port: String, index: u16, count: u16 },
    #[error(
        "{device} is an EFA device, on which braid has never been measured; to use it, set BRAID_RDMA_DEVICE={device}"
    )]
    Efa { device: String },
    #[error("{0}; run: apt-get install libibverbs1 ibverbs-providers")]
    Library(String),
    #[error(
        "cannot lock {needed_kib} KiB more for RDMA, as `ulimit -l` is {limit_kib}; run `ulimit -l unlimited`, or give \
         the container `--ulimit memlock=-1` or CAP_IPC_LOCK"
    )]
    LockedMemory { needed_kib: usize, limit_kib: u64 },
    #[error("{device} offers {offered}, and not the mode that is needed; {fix}")]
    Mode { device: String, offered: String, fix: &'static str },
    #[error("this process registered memory for RDMA before that was made safe across a fork; set RDMAV_FORK_SAFE=1")]
    ForkUnsafe,
    #[error("{call} failed: {cause}; see `dmesg` and `rdma link`")]
    Verb { call: &'static str, cause: String },
}

impl RdmaError {
    pub(crate) fn of(call: &'static str, cause: io::Error) -> Self {
        Self::Verb { call, cause: cause.to_string() }
    }

    /// The kernel refuses to pin memory past the limit with ENOMEM, or with EPERM if the limit is zero.
    pub(crate) fn of_pinning(call: &'static str, cause: io::Error, len: usize) -> Self {
        let refused = matches!(cause.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied);
        match getrlimit(Resource::RLIMIT_MEMLOCK) {
            Ok((limit, _)) if refused && limit != u64::MAX => {
                Self::LockedMemory { needed_kib: len.div_ceil(1024), limit_kib: limit / 1024 }
            }
            _ => Self::of(call, cause),
        }
    }
}
