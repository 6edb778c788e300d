//! Code whose counts are known.

use std::arch::asm;

/// Retires exactly `branches` branches, and twice as many instructions.
#[inline(always)]
pub fn known_loop(branches: u64) {
    assert!(branches > 0);
    // SAFETY: the loop changes only its own register and the flags.
    unsafe { asm!("2:", "dec {0}", "jnz 2b", inout(reg) branches => _, options(nomem, nostack)) };
}

/// Retires exactly `exits` CPUID instructions, and as many branches, in four times as many
/// instructions. In a guest each CPUID exits.
#[inline(always)]
pub fn known_exits(exits: u64) {
    assert!(exits > 0);
    // SAFETY: the loop changes only the registers named and the flags, and puts RBX back.
    unsafe {
        asm!(
            "mov rdi, rbx", "2:", "xor eax, eax", "cpuid", "dec rsi", "jnz 2b", "mov rbx, rdi",
            inout("rsi") exits => _, out("rdi") _, out("eax") _, out("ecx") _, out("edx") _,
            options(nomem, nostack),
        );
    }
}

/// The length of the loop that the `branch-count` program counts.
pub const LONG_LOOP_BRANCHES: u64 = 1_000_000;

/// Whether two counts agree. Only the simulator is `exact`: a real PMU also counts something for
/// each interrupt.
#[inline(always)]
pub fn same_count(seen: u64, expected: u64, exact: bool) -> bool {
    seen.abs_diff(expected) <= if exact { 0 } else { expected / 1000 }
}
