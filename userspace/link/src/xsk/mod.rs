//! AF_XDP sockets, their queues, and the XDP program that feeds them. The link and the agent are both built on these.

mod attachment;
mod bpf;
mod claim;
pub(crate) mod frame;
mod ownership;
mod program;
pub(crate) mod refusal;
mod socket;
mod table;
pub use self::attachment::{attach_program, detach_program};
pub(crate) use self::claim::{Claim, Retries, all_claimed, is_claimed};
pub(crate) use self::ownership::Ownership;
pub(crate) use self::program::Attachment;
pub(crate) use self::program::{Program, Steering, program_name};
pub(crate) use self::refusal::Privileges;
pub(crate) use self::socket::{Handle, LEAST_LOCKED_BYTES, Pages, Shape, Socket, kernel_has_multi_buffer};
pub(crate) use self::table::Counts;
