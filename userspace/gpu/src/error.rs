//! What can go wrong. Each message names the cause and the fix.

use crate::limits::COPY_LIMIT;

/// The result of most calls in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call or a transfer failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no driver, or no such GPU.
    #[error("CUDA is not available: {0}")]
    Unavailable(String),
    /// A call to the driver failed.
    #[error("{call} failed with {description}")]
    #[non_exhaustive]
    Cuda {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's words for it, and the fix.
        description: String,
    },
    /// A copy never ended. This process can no longer use that GPU through braid.
    #[error(
        "a copy to or from the GPU has failed, or not ended in {COPY_LIMIT:?}: the GPU is broken, or is running a kernel that \
         waits for the copy; see `dmesg`, or use host memory"
    )]
    Stuck,
    /// A message was longer than the receive that matched it.
    #[error("a message of {message} bytes met a receive of {capacity} bytes; post a receive at least as large")]
    #[non_exhaustive]
    TooLong {
        /// The message's length.
        message: u64,
        /// The receive's.
        capacity: u64,
    },
    /// The call is past a limit, or makes no sense.
    #[error("{0}")]
    Refused(String),
    /// A peer died, or the channel was closed.
    #[error(transparent)]
    Transport(#[from] braid::Error),
    /// A collective failed, or the ranks' calls differ.
    #[error(transparent)]
    Collective(#[from] braid_collective::Error),
}
