//! What must be settled before a socket is bound, from what the NIC is and says.

use crate::interface::Interface;
use crate::sys;
use crate::xsk::frame::{MAX_HEADERS, ethernet_header};

/// A frame cannot cross a page.
pub(super) const LARGE_FRAME: usize = 4096;
/// The smallest that the kernel takes. It fits MTU 1500, and so doubles the frames in the same memory.
const SMALL_FRAME: usize = 2048;
/// `XDP_PACKET_HEADROOM`, which the kernel keeps at the front of a frame.
const HEADROOM: usize = 256;
/// `xsk_tx_metadata`, which lies just before a packet that has one.
pub(super) const METADATA_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) frame_size: usize,
    /// A packet may take several frames.
    pub(crate) multi_buffer: bool,
    pub(crate) zero_copy: bool,
    /// Its reader runs the driver, in place of interrupts.
    pub(crate) busy_poll: bool,
    /// The NIC finishes UDP's checksum, which only IPv6 needs.
    pub(crate) offloads_checksum: bool,
}

impl Shape {
    pub(crate) fn of(interface: &Interface, zero_copy: bool) -> Self {
        let (device, kernel) = (&interface.device, sys::kernel_version());
        let needed = HEADROOM + ethernet_header(interface.vlan) + interface.max_packet();
        // Drivers differ in how much of a small frame they can fill, so zero-copy gets whole pages.
        let frame_size = if !zero_copy && needed <= SMALL_FRAME { SMALL_FRAME } else { LARGE_FRAME };
        let multi_buffer = needed > frame_size;
        // The kernel wants room for metadata before every piece, and later pieces begin their frames.
        let has_metadata = !multi_buffer && kernel >= (6, 11) && device.features.is_some_and(|it| it.tx_checksum);
        Self {
            frame_size,
            multi_buffer,
            zero_copy,
            busy_poll: zero_copy && kernel >= (5, 11) && device.defers_interrupts(),
            offloads_checksum: has_metadata && interface.ip.is_ipv6(),
        }
    }

    /// The frames that a datagram of this size arrives in.
    pub(crate) fn pieces(self, datagram: usize) -> usize {
        if self.multi_buffer { (MAX_HEADERS + datagram).div_ceil(self.frame_size - HEADROOM) } else { 1 }
    }
}
