//! A vCPU's thread.

use std::io;
use std::sync::Arc;

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::signal::{self, SIGRTMIN};

use crate::devices::Bus;
use crate::error::{Context, Error, Result};
use crate::lifecycle::{Exit, Lifecycle, Threads};
use crate::placement;
use crate::pmu::nmi::host::Cpus;
use crate::sandbox::Role;

vmm_sys_util::ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, kvm_signal_mask);

/// Starts the thread, and returns its ID once it is on `host_cpus`.
pub fn spawn(
    threads: &mut Threads,
    index: u8,
    vcpu: VcpuFd,
    host_cpus: Option<Cpus>,
    bus: Arc<Bus>,
) -> Result<i32> {
    let thread = threads.spawn_prepared(format!("vcpu{index}"), Role::Vcpu, move || {
        host_cpus.as_ref().map_or(Ok(()), placement::confine)?;
        arm_kick(&vcpu)?;
        Ok(move |lifecycle: &Lifecycle| lifecycle.kickable(|| run(vcpu, &bus, lifecycle)))
    })?;
    Ok(thread.as_raw_pid())
}

/// Blocks the kick signal everywhere but inside `KVM_RUN`. A kick then stays pending until it has
/// made that call return, whenever it was sent, and no handler is needed.
fn arm_kick(vcpu: &VcpuFd) -> Result<()> {
    #[repr(C)]
    struct Mask {
        length: u32,
        blocked: [u8; 8],
    }
    // Its one failure for a valid signal is that the thread has inherited it blocked.
    _ = signal::block_signal(SIGRTMIN());
    let mask = Mask {
        length: 8,
        blocked: (!(1_u64 << (SIGRTMIN() - 1))).to_ne_bytes(),
    };
    // SAFETY: `mask` is a `struct kvm_signal_mask` followed by as many bytes as it announces.
    if unsafe { ioctl_with_ref(vcpu, KVM_SET_SIGNAL_MASK(), &mask) } < 0 {
        return Err(io::Error::last_os_error()).context("set a vCPU's signal mask");
    }
    Ok(())
}

fn run(mut vcpu: VcpuFd, bus: &Bus, lifecycle: &Lifecycle) -> Result<()> {
    while let Some(_working) = lifecycle.work() {
        run_until_kicked(&mut vcpu, bus, lifecycle)?;
        if !lifecycle.has_ended() {
            // Tells the guest's watchdogs that it was held up. Without kvmclock it has no effect.
            _ = vcpu.kvmclock_ctrl();
        }
    }
    Ok(())
}

/// KVM completes a device access before it looks for a kick, so a vCPU pauses between instructions.
fn run_until_kicked(vcpu: &mut VcpuFd, bus: &Bus, lifecycle: &Lifecycle) -> Result<()> {
    while !lifecycle.has_ended() {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.legacy.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(exit) = bus.legacy.write_port(port, data)? {
                    lifecycle.end(Ok(exit));
                }
            }
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
            Ok(VcpuExit::Shutdown) => lifecycle.end(Ok(Exit::TripleFault)),
            Ok(other) => {
                let reason = format!("{other:x?}");
                let rip = vcpu.get_regs().context("read a vCPU's registers")?.rip;
                return Err(Error::Guest(format!(
                    "KVM cannot run the guest's code at {rip:#x} ({reason}); \
                     the host's kernel log may say why"
                )));
            }
            Err(error) if error.errno() == libc::EINTR => {
                _ = signal::clear_signal(SIGRTMIN());
                break;
            }
            // A secondary vCPU has been woken by its start-up interrupt.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => return Err(error).context("run a vCPU"),
        }
    }
    Ok(())
}
