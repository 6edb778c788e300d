//! A function whose every branch is known, at addresses that say whose it is.

use std::arch::naked_asm;
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Where [`map`] puts copies of the function: for two guests, and for their host.
pub const BASES: [u64; 3] = [0x1111_1111_0000, 0x2222_2222_0000, 0x3333_3333_0000];
/// The size of a copy.
pub const SIZE: usize = 0x41;
/// The offset of its final return.
pub const RETURN: u64 = 0x3c;

/// It takes a number of rounds, and returns the sum of the numbers up to that.
pub type Maze = extern "C" fn(usize) -> usize;

/// Each round runs a loop one turn shorter than the last, so a miscounted turn shows.
#[unsafe(naked)]
extern "C" fn maze(rounds: usize) -> usize {
    naked_asm!(
        "2: xor eax, eax",
        ".org 2b + 0x04, 0x90; 3: test dil, 1",
        ".org 2b + 0x08, 0x90; jnz 4f",
        ".org 2b + 0x0c, 0x90; call 7f",
        ".org 2b + 0x14, 0x90; 4: mov rcx, rdi",
        ".org 2b + 0x18, 0x90; 5: inc rax; dec rcx",
        ".org 2b + 0x1e, 0x90; jnz 5b",
        ".org 2b + 0x24, 0x90; lea rdx, [rip + 6f]",
        ".org 2b + 0x2c, 0x90; jmp rdx",
        ".org 2b + 0x34, 0xcc; 6: dec rdi",
        ".org 2b + 0x38, 0x90; jnz 3b",
        ".org 2b + 0x3c, 0x90; ret",
        ".org 2b + 0x40, 0xcc; 7: ret",
    )
}

/// The source and target of each branch that the copy at `base` takes before its final return.
pub fn branches(base: u64, rounds: usize) -> Vec<(u64, u64)> {
    let mut offsets = Vec::new();
    for round in (1..=rounds).rev() {
        match round % 2 {
            1 => offsets.push((0x08, 0x14)),
            _ => offsets.extend([(0x0c, 0x40), (0x40, 0x11)]),
        }
        offsets.extend(vec![(0x1e, 0x18); round - 1]);
        offsets.push((0x2c, 0x34));
        offsets.extend((round > 1).then_some((0x38, 0x04)));
    }
    Vec::from_iter(offsets.iter().map(|(from, to)| (base + from, base + to)))
}

/// Maps a copy at each of [`BASES`], once in a process.
///
/// Every process gets all three, for perf hides a record at whose address the process has no branch.
pub fn map() -> [Maze; 3] {
    BASES.map(|base| {
        let address = ptr::without_provenance_mut(base.try_into().unwrap());
        let access = ProtFlags::READ | ProtFlags::WRITE | ProtFlags::EXEC;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: the mapping replaces nothing, and the code has this size and runs at any address.
        unsafe {
            let copy = mmap_anonymous(address, SIZE, access, flags);
            assert_eq!(copy, Ok(address), "cannot map the maze");
            ptr::copy_nonoverlapping(maze as *const u8, address.cast(), SIZE);
            std::mem::transmute::<*mut libc::c_void, Maze>(address)
        }
    })
}
