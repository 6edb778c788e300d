//! A vCPU's thread.

use std::io;
use std::sync::{Arc, mpsc};

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::signal;

use super::lifecycle::{KICK, Lifecycle};
use super::placement;
use super::probe::Probe;
use super::refusals::Refusals;
use super::threads::Threads;
use crate::arch::x86::{EmulatorRefusal, Processor, VcpuState};
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::sandbox::Role;
use tallyvm_vpmu as pmu;
use tallyvm_vpmu::nmi::host::Cpus;

vmm_sys_util::ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, kvm_signal_mask);

const ENDED_FOR_ITS_LVTPC: &str = "KVM has ended the VM, as it does if the guest takes the host's \
    LVTPC out of NMI mode; do not pass the LVTPC through to this guest";

/// Answers the accesses to devices that KVM leaves to the VMM.
pub trait Bus: Send + Sync {
    fn read_port(&self, port: u16, data: &mut [u8]);
    /// Returns how the machine ends, if the write ends it.
    fn write_port(&self, port: u16, data: &[u8]) -> Result<Option<Exit>>;
    fn read_memory(&self, address: u64, data: &mut [u8]);
    fn write_memory(&self, address: u64, data: &[u8]);
}

/// A vCPU, and all that its thread needs.
pub struct VcpuRunner {
    pub vcpu: VcpuFd,
    pub bus: Arc<dyn Bus>,
    pub processor: Arc<Processor>,
    pub plan: Arc<pmu::Plan>,
    /// Takes the vCPU's state, each time that a snapshot asks for it.
    pub states: mpsc::Sender<Result<VcpuState>>,
    pub probe: Probe,
    pub refusals: Arc<Refusals>,
    /// Whether it has yet to run since its last snapshot.
    pub is_settled: bool,
}

/// Starts the thread, and returns its ID and its meter once it is on `host_cpus` and has the `saved`
/// PMU.
pub fn spawn(
    threads: &mut Threads,
    index: u8,
    runner: VcpuRunner,
    host_cpus: Option<Cpus>,
    saved: Option<pmu::Registers>,
) -> Result<(i32, Option<pmu::Meter>)> {
    let (sender, meter) = mpsc::channel();
    let thread = threads.spawn_prepared(format!("vcpu{index}"), Role::Vcpu, move || {
        host_cpus.as_ref().map_or(Ok(()), placement::confine)?;
        arm_kick(&runner.vcpu)?;
        // Before the guest's counters are restored, which would otherwise outrank it.
        _ = sender.send(runner.plan.open_meter(&runner.vcpu)?);
        saved.map_or(Ok(()), |registers| registers.write(&runner.vcpu))?;
        Ok(move |lifecycle: &Lifecycle| lifecycle.kickable(|| runner.run(lifecycle)))
    })?;
    Ok((thread.as_raw_pid(), meter.try_recv().ok().flatten()))
}

/// Unblocks the kick signal inside `KVM_RUN`, and only there. A kick then stays pending until it
/// has made that call return, whenever it was sent, and no handler is needed.
fn arm_kick(vcpu: &VcpuFd) -> Result<()> {
    #[repr(C)]
    struct Mask {
        length: u32,
        blocked: [u8; 8],
    }
    let mask = Mask {
        length: 8,
        blocked: (!(1_u64 << (KICK - 1))).to_ne_bytes(),
    };
    // SAFETY: `mask` is a `struct kvm_signal_mask` followed by as many bytes as it announces.
    if unsafe { ioctl_with_ref(vcpu, KVM_SET_SIGNAL_MASK(), &mask) } < 0 {
        return Err(io::Error::last_os_error()).context("set a vCPU's signal mask");
    }
    Ok(())
}

impl VcpuRunner {
    fn run(mut self, lifecycle: &Lifecycle) -> Result<()> {
        let mut answered = 0;
        while let Some(_working) =
            lifecycle.work_or_answer(&mut answered, || self.send_state(lifecycle))
        {
            self.is_settled = false;
            self.run_until_held_up(lifecycle)?;
            if !lifecycle.has_ended() {
                // Tells the guest's watchdogs that it was held up. Without kvmclock it has no effect.
                _ = self.vcpu.kvmclock_ctrl();
            }
        }
        Ok(())
    }

    /// A kick for a sample does not hold the guest up, but one for a pause may have merged with it.
    fn run_until_held_up(&mut self, lifecycle: &Lifecycle) -> Result<()> {
        loop {
            self.probe.follow(&mut self.vcpu);
            self.run_until_kicked(lifecycle)?;
            if lifecycle.has_ended() || !self.probe.sample(&mut self.vcpu) || lifecycle.is_paused()
            {
                return Ok(());
            }
        }
    }

    fn send_state(&mut self, lifecycle: &Lifecycle) {
        let state = self
            .settle(lifecycle)
            .and_then(|()| VcpuState::save(&self.vcpu, &self.processor, &self.plan));
        _ = self.states.send(state);
    }

    /// A PMI that KVM has yet to deliver is in no state that can be saved. An entry that a kick
    /// calls off makes it an NMI, which is. The first only wakes a vCPU that has halted.
    fn settle(&mut self, lifecycle: &Lifecycle) -> Result<()> {
        if self.is_settled {
            return Ok(());
        }
        for _ in 0..2 {
            // SAFETY: this thread keeps the signal blocked, so no handler runs.
            unsafe { libc::raise(KICK) };
            self.run_until_kicked(lifecycle)?;
        }
        self.is_settled = true;
        Ok(())
    }

    /// KVM completes a device access before it looks for a kick, so a vCPU pauses between instructions.
    fn run_until_kicked(&mut self, lifecycle: &Lifecycle) -> Result<()> {
        let Self {
            vcpu,
            bus,
            plan,
            probe,
            refusals,
            ..
        } = self;
        while !lifecycle.has_ended() {
            match vcpu.run() {
                Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => {
                    if let Some(exit) = bus.write_port(port, data)? {
                        lifecycle.end(Ok(exit));
                    }
                }
                Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
                Ok(VcpuExit::Debug(exit)) => probe.handle_debug_exit(vcpu, &exit)?,
                Ok(VcpuExit::X86Wrmsr(write)) => {
                    let address = write.data;
                    probe.move_syscall_entry(vcpu, address)?;
                }
                Ok(VcpuExit::Shutdown) => lifecycle.end(Ok(Exit::TripleFault)),
                Ok(VcpuExit::InternalError) => match EmulatorRefusal::of(vcpu) {
                    Some(refusal) => refusals.record(refusal)?,
                    None => return cannot_run(vcpu, "InternalError"),
                },
                Ok(other) => {
                    let reason = format!("{other:x?}");
                    return cannot_run(vcpu, &reason);
                }
                Err(error) if error.errno() == libc::EINTR => {
                    _ = signal::clear_signal(KICK);
                    break;
                }
                Err(error) if error.errno() == libc::EAGAIN => check_kvm_has_its_thread(vcpu)?,
                Err(error) if error.errno() == libc::EIO && plan.passes_lvtpc_through() => {
                    return Err(Error::Guest(ENDED_FOR_ITS_LVTPC.into()));
                }
                Err(error) => return Err(error).context("run a vCPU"),
            }
        }
        Ok(())
    }
}

fn cannot_run(vcpu: &VcpuFd, reason: &str) -> Result<()> {
    let rip = vcpu.get_regs().context("read a vCPU's registers")?.rip;
    Err(Error::Guest(format!(
        "KVM cannot run the guest's code at {rip:#x} ({reason}); the host's kernel log may say why"
    )))
}

/// `KVM_RUN` gives `EAGAIN` when a secondary vCPU has been woken by its start-up interrupt, and also
/// when KVM cannot start a worker in this process. Only the latter fails a run that is called off.
fn check_kvm_has_its_thread(vcpu: &mut VcpuFd) -> Result<()> {
    vcpu.set_kvm_immediate_exit(1);
    let failure = vcpu.run().err();
    vcpu.set_kvm_immediate_exit(0);
    match failure {
        Some(error) if error.errno() == libc::EAGAIN => {
            Err(error).context("start KVM's own thread")
        }
        _ => Ok(()),
    }
}
