//! Seeing what a vCPU does without changing the guest: its registers at an exit, and a hardware
//! breakpoint where `SYSCALL` goes.

use kvm_bindings::{
    KVM_CAP_X86_USER_SPACE_MSR, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_INJECT_DB,
    KVM_GUESTDBG_USE_HW_BP, KVM_MP_STATE_RUNNABLE, KVM_MSR_EXIT_REASON_FILTER, Msrs,
    kvm_debug_exit_arch, kvm_enable_cap, kvm_guest_debug, kvm_msr_entry, kvm_sregs,
};
use kvm_ioctls::{
    MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, SyncReg, VcpuFd, VmFd,
};
use tallyvm_observe::{Activity, Event, Memory, Registers, read_virtual};

use crate::error::{Context, Error, Result};

/// The MSR that says where `SYSCALL` goes.
const LSTAR: u32 = 0xc000_0082;
/// What `SWAPGS` will make the GS base.
const KERNEL_GS_BASE: u32 = 0xc000_0102;
const EFER_LONG_MODE_ACTIVE: u64 = 1 << 10;
const CR4_FIVE_LEVELS: u64 = 1 << 12;
/// The next instruction ignores its breakpoint.
const RFLAGS_RESUME: u64 = 1 << 16;
/// The first breakpoint is on, for execution.
const DR7_FIRST_BREAKPOINT: u64 = 0x402;
const DR6_FIRST_BREAKPOINT: u64 = 1;
/// An access to a debug register, a single step and a task switch.
const DR6_OTHER_CAUSES: u64 = 0xe000;
/// It reads 0 after a bus lock.
const DR6_NO_BUS_LOCK: u64 = 1 << 11;
const INT1: u8 = 0xf1;

/// Has the guest's writes to LSTAR come to the VMM, or stops that.
pub fn intercept_syscall_entry(vm: &VmFd, is_on: bool) -> Result<()> {
    const ACTION: &str = "follow the guest's entry for system calls";
    let exits = kvm_enable_cap {
        cap: KVM_CAP_X86_USER_SPACE_MSR,
        args: [KVM_MSR_EXIT_REASON_FILTER.into(), 0, 0, 0],
        ..Default::default()
    };
    vm.enable_cap(&exits).context(ACTION)?;
    let lstar = MsrFilterRange {
        flags: MsrFilterRangeFlags::WRITE,
        base: LSTAR,
        msr_count: 1,
        // KVM reads whole words of it.
        bitmap: &[0; 8],
    };
    let ranges = Vec::from_iter(is_on.then_some(lstar));
    vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges)
        .context(ACTION)
}

fn one_msr(index: u32, data: u64) -> Result<Msrs> {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).map_err(|error| Error::Guest(error.to_string()))
}

fn read_msr(vcpu: &VcpuFd, index: u32) -> Result<u64> {
    let mut msrs = one_msr(index, 0)?;
    vcpu.get_msrs(&mut msrs).context("read a vCPU's MSR")?;
    Ok(msrs.as_slice().first().map_or(0, |entry| entry.data))
}

pub fn kernel_gs_base(vcpu: &VcpuFd) -> Result<u64> {
    read_msr(vcpu, KERNEL_GS_BASE)
}

/// Returns whether the guest may have this address.
pub fn set_syscall_entry(vcpu: &VcpuFd, address: u64) -> Result<bool> {
    let written = vcpu.set_msrs(&one_msr(LSTAR, address)?);
    Ok(written.context("set a vCPU's entry for system calls")? == 1)
}

/// While the breakpoint is set, the guest's own hardware breakpoints have no effect.
pub fn break_on_syscalls(vcpu: &VcpuFd, is_on: bool) -> Result<()> {
    let debug = if is_on {
        breakpoint(vcpu)?
    } else {
        kvm_guest_debug::default()
    };
    vcpu.set_guest_debug(&debug)
        .context("set a breakpoint in the guest")
}

fn breakpoint(vcpu: &VcpuFd) -> Result<kvm_guest_debug> {
    let entry = read_msr(vcpu, LSTAR)?;
    let mut debug = kvm_guest_debug {
        control: KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP,
        ..Default::default()
    };
    // Until the guest sets it, it is 0, where real code may run.
    if entry != 0 {
        debug.arch.debugreg[0] = entry;
        debug.arch.debugreg[7] = DR7_FIRST_BREAKPOINT;
    }
    Ok(debug)
}

/// Has each return from `KVM_RUN` bring the general registers with it, which the functions below
/// need. The special registers would cost several times as much.
pub fn share_registers(vcpu: &mut VcpuFd, is_on: bool) {
    if is_on {
        vcpu.set_sync_valid_reg(SyncReg::Register);
    } else {
        vcpu.clear_sync_valid_reg(SyncReg::Register);
    }
}

fn special_registers(vcpu: &VcpuFd) -> Result<kvm_sregs> {
    vcpu.get_sregs().context("read a vCPU's registers")
}

fn registers_of(special: &kvm_sregs, stack_pointer: u64) -> Option<Registers> {
    (special.efer & EFER_LONG_MODE_ACTIVE != 0).then_some(Registers {
        cr3: special.cr3,
        has_five_levels: special.cr4 & CR4_FIVE_LEVELS != 0,
        fs_base: special.fs.base,
        stack_pointer,
    })
}

/// Gives `None` if the vCPU is not in 64-bit mode.
pub fn identify(vcpu: &VcpuFd, stack_pointer: u64) -> Result<Option<Registers>> {
    Ok(registers_of(&special_registers(vcpu)?, stack_pointer))
}

pub fn sample(vcpu: &mut VcpuFd) -> Result<Event> {
    let state = vcpu.get_mp_state().context("read a vCPU's state")?;
    if state.mp_state != KVM_MP_STATE_RUNNABLE {
        return Ok(Event {
            registers: None,
            activity: Activity::Idle,
        });
    }
    let special = special_registers(vcpu)?;
    let regs = &vcpu.sync_regs_mut().regs;
    Ok(Event {
        registers: registers_of(&special, regs.rsp),
        activity: match special.ss.dpl {
            3 => Activity::User,
            _ => Activity::Kernel { address: regs.rip },
        },
    })
}

/// A system call, as the general registers show it.
pub struct Syscall {
    pub activity: Activity,
    pub stack_pointer: u64,
    /// Where `SYSCALL` has gone.
    pub entry: u64,
}

/// Lets the guest go on after a debug exception. Returns the system call, if that was its cause.
pub fn finish_debug_exit(
    vcpu: &mut VcpuFd,
    memory: &dyn Memory,
    exit: &kvm_debug_exit_arch,
) -> Result<Option<Syscall>> {
    if exit.dr6 & (DR6_FIRST_BREAKPOINT | DR6_OTHER_CAUSES) != DR6_FIRST_BREAKPOINT {
        return give_back(vcpu, memory, exit).map(|()| None);
    }
    vcpu.set_sync_dirty_reg(SyncReg::Register);
    let regs = &mut vcpu.sync_regs_mut().regs;
    regs.rflags |= RFLAGS_RESUME;
    Ok(Some(Syscall {
        activity: Activity::Syscall {
            number: regs.rax,
            arguments: [regs.rdi, regs.rsi, regs.rdx, regs.r10, regs.r8, regs.r9],
        },
        stack_pointer: regs.rsp,
        entry: regs.rip,
    }))
}

/// KVM sends the guest's own debug exceptions here too, such as a debugger's single steps.
fn give_back(vcpu: &mut VcpuFd, memory: &dyn Memory, exit: &kvm_debug_exit_arch) -> Result<()> {
    const ACTION: &str = "give the guest its debug exception";
    let mut dr6 = exit.dr6 & !DR6_FIRST_BREAKPOINT;
    // KVM names no cause for INT1, which it has not stepped over, nor on Intel for a bus lock.
    if dr6 & DR6_OTHER_CAUSES == 0 {
        let mut regs = vcpu.sync_regs_mut().regs;
        let mut opcode = [0];
        let is_read = identify(vcpu, regs.rsp)?
            .is_some_and(|registers| read_virtual(memory, &registers, exit.pc, &mut opcode));
        if is_read && opcode == [INT1] {
            regs.rip = regs.rip.wrapping_add(1);
            // Not by the shared copy, whose loading would cancel the exception.
            vcpu.set_regs(&regs).context(ACTION)?;
        } else {
            dr6 &= !DR6_NO_BUS_LOCK;
        }
    }
    let mut registers = vcpu.get_debug_regs().context(ACTION)?;
    registers.dr6 = dr6;
    vcpu.set_debug_regs(&registers).context(ACTION)?;
    let mut debug = breakpoint(vcpu)?;
    debug.control |= KVM_GUESTDBG_INJECT_DB;
    vcpu.set_guest_debug(&debug).context(ACTION)
}
