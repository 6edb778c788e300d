//! A guest's interrupt handlers, and the other code that has to know about them.

use std::arch::{asm, naked_asm};
use std::mem::{offset_of, transmute};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::apic;
use crate::guest::{self, Mailbox, Routine};
use crate::machine::{MAILBOX, USER_CODE_SELECTOR, USER_DATA_SELECTOR};

pub const LEAVE_RING_3: u8 = 4;

/// Counts an NMI, and runs the mailbox's handler if there is one.
#[unsafe(naked)]
pub extern "C" fn nmi_entry() {
    naked_asm!(
        "lock inc qword ptr [{nmis}]",
        "cmp qword ptr [{handler}], 0",
        "jne 2f",
        "iretq",
        "2:",
        "push rax",
        "lea rax, [rip + {handle}]",
        "jmp {call}",
        nmis = const MAILBOX + offset_of!(Mailbox, nmis) as u64,
        handler = const MAILBOX + offset_of!(Mailbox, nmi_handler) as u64,
        handle = sym handle_nmi,
        call = sym call_and_return,
    )
}

extern "C" fn handle_nmi(mailbox: &Mailbox, resume_at: &mut usize) {
    let is_nested = mailbox.in_nmi_handler.swap(true, SeqCst);
    mailbox.check(is_nested.into(), 0);
    if is_nested {
        // This NMI has overwritten the stack of the first.
        guest::end();
    }
    // SAFETY: only `Mailbox::on_nmi` stores here, and `nmi_entry` has seen that it did.
    let handler = unsafe { transmute::<usize, Routine>(mailbox.nmi_handler.load(SeqCst)) };
    handler(mailbox);

    let halt = halt_while_equal as *const () as usize;
    if (halt..=halt + BYTES_BEFORE_HLT).contains(resume_at) {
        *resume_at = halt;
    }
    mailbox.in_nmi_handler.store(false, SeqCst);
}

const BYTES_BEFORE_HLT: usize = 5;

/// Halts until an NMI handler changes `word`. An NMI just before the HLT restarts the comparison.
#[unsafe(naked)]
pub extern "C" fn halt_while_equal(word: &AtomicU64, value: u64) {
    naked_asm!(
        "2:",
        "cmp [rdi], rsi",
        "jne 3f",
        "hlt",
        "jmp 2b",
        "3:",
        "ret"
    )
}

/// In R8, asks that a #GP skip its instruction, which has two bytes, and clear R8.
pub const MAY_FAULT: u64 = 0x7ab0_fa17;

#[unsafe(naked)]
pub extern "C" fn protection_fault_entry() {
    naked_asm!(
        "cmp r8, {may_fault}",
        "je 2f",
        "ud2",
        "2:",
        "xor r8d, r8d",
        "add rsp, 8",
        "add qword ptr [rsp], 2",
        "iretq",
        may_fault = const MAY_FAULT,
    )
}

pub const TRAP_FLAG: u64 = 1 << 8;

/// Ends single-stepping, and leaves the address of the next instruction in R8.
#[unsafe(naked)]
pub extern "C" fn debug_trap_entry() {
    naked_asm!(
        "mov r8, [rsp]",
        "and qword ptr [rsp + 2 * 8], ~{trap}",
        "iretq",
        trap = const TRAP_FLAG,
    )
}

/// Notes a maskable interrupt's vector in the mailbox.
#[unsafe(naked)]
pub extern "C" fn interrupt_entry() {
    extern "C" fn handle(mailbox: &Mailbox) {
        mailbox.vector.store(apic::acknowledge().into(), SeqCst);
    }
    naked_asm!("push rax", "lea rax, [rip + {}]", "jmp {}", sym handle, sym call_and_return)
}

/// Takes any pending maskable interrupt. They are disabled at all other times.
pub fn take_interrupts() {
    // SAFETY: the handler preserves every register.
    unsafe { asm!("sti", "nop", "cli") };
}

/// Calls RAX, whose old value lies on the interrupt's frame, with the mailbox and that frame.
#[unsafe(naked)]
extern "C" fn call_and_return() {
    naked_asm!(
        ".irp register, rcx, rdx, rsi, rdi, r8, r9, r10, r11",
        "push \\register",
        ".endr",
        "mov edi, {mailbox}",
        "lea rsi, [rsp + 9 * 8]",
        "sub rsp, 512",
        "fxsave [rsp]",
        "call rax",
        "fxrstor [rsp]",
        "add rsp, 512",
        ".irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax",
        "pop \\register",
        ".endr",
        "iretq",
        mailbox = const MAILBOX,
    )
}

#[unsafe(naked)]
pub extern "C" fn hypercall_from_ring_3(number: u64) -> i64 {
    naked_asm!(
        "mov rax, rsp",
        "push {data}",
        "push rax",
        "pushfq",
        "push {code}",
        "lea rax, [rip + 2f]",
        "push rax",
        "iretq",
        "2:",
        "mov rax, rdi",
        "vmcall",
        "int {leave}",
        data = const USER_DATA_SELECTOR,
        code = const USER_CODE_SELECTOR,
        leave = const LEAVE_RING_3,
    )
}

/// Returns from [`hypercall_from_ring_3`], on the stack that it was called on.
#[unsafe(naked)]
pub extern "C" fn back_in_ring_0() {
    naked_asm!("mov rsp, [rsp + 3 * 8]", "ret")
}
