//! Sizes of memory.

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const PAGE: u64 = 4096;

#[expect(clippy::cast_possible_truncation, reason = "the host is x86-64")]
pub fn to_usize(size: u64) -> usize {
    size as usize
}
