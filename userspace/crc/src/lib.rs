//! What is done to every byte of a packet: its CRC32C, and the copy of its payload in or out. It knows nothing of the layout.
//!
//! crc-fast is made for long buffers, and at a packet's size spends most of its time setting up and combining. On x86-64
//! with AVX2 a kernel of our own is up to three times as fast there, and hides the sum behind the payload's copy.
//!
//! This crate is internal.

#[cfg(target_arch = "x86_64")]
mod x86;

/// Up to a jumbo frame, `memcpy`'s slow start counts. Shared memory's longer packets are left to it.
#[cfg(target_arch = "x86_64")]
const PLACED_MAX: usize = 9216;

#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.crc32c(bytes);
    }
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC32C of a packet that is in two parts.
pub fn crc32c_of_parts(head: &[u8], payload: &[u8]) -> u32 {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    digest.update(head);
    digest.update(payload);
    digest.finalize() as u32
}

/// Copies `payload` to the end of `packet`, and returns the CRC32C of all of `packet`.
///
/// # Panics
/// If `payload` is the longer.
#[inline]
pub fn copy_and_crc32c(packet: &mut [u8], payload: &[u8]) -> u32 {
    let (head, room) = packet.split_at_mut(packet.len() - payload.len());
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect() {
        return cpu.copy_and_crc32c(head, payload, room);
    }
    let _ = head;
    room.copy_from_slice(payload);
    crc_fast::crc32_iscsi(packet)
}

/// Copies a packet's payload to its place in a message, and fetches the place of the next.
///
/// # Panics
/// If the lengths differ.
#[inline]
pub fn place(room: &mut [u8], payload: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = x86::Cpu::detect().filter(|_| room.len() == payload.len() && payload.len() <= PLACED_MAX) {
        return cpu.place(room, payload);
    }
    room.copy_from_slice(payload);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_of_any_length_is_placed_and_its_neighbours_are_left() {
        let payload: Vec<u8> = (0..66_000).map(|at| (at % 251 + 1) as u8).collect();
        for len in (0..400).chain([3328, 8960, 65_408]) {
            let mut message = vec![0; len + 203];
            place(&mut message[3..][..len], &payload[..len]);
            assert_eq!(message, [&[0; 3], &payload[..len], &[0; 200]].concat(), "{len} bytes");
        }
    }

    #[test]
    fn the_published_check_value_holds() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
    }

    #[test]
    fn every_length_and_split_agrees_with_crc_fast() {
        agree_with_crc_fast(crc32c, copy_and_crc32c);
        #[cfg(target_arch = "x86_64")]
        for cpu in std::iter::successors(x86::Cpu::detect(), x86::Cpu::narrower) {
            let copy = |packet: &mut [u8], payload: &[u8]| {
                let (head, room) = packet.split_at_mut(packet.len() - payload.len());
                cpu.copy_and_crc32c(head, payload, room)
            };
            agree_with_crc_fast(|bytes| cpu.crc32c(bytes), copy);
        }
    }

    fn agree_with_crc_fast(crc32c: impl Fn(&[u8]) -> u32, copy_and_crc32c: impl Fn(&mut [u8], &[u8]) -> u32) {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(66_000).collect();
        for len in (0..1100).chain([3374, 8972, 65_503]) {
            let whole = &bytes[rng.usize(..64)..][..len];
            let expected = crc_fast::crc32_iscsi(whole);
            assert_eq!(crc32c(whole), expected, "{len} bytes");
            for head in [0, len.min(46), rng.usize(..=len), len] {
                let mut packet = [&whole[..head], &vec![0; len - head]].concat();
                assert_eq!(copy_and_crc32c(&mut packet, &whole[head..]), expected, "{head} of {len} bytes");
                assert_eq!(packet, whole);
            }
        }
    }
}
