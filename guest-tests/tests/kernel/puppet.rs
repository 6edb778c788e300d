//! A VM with no OS that runs closures, one at a time and on the caller's own thread.
//!
//! The closures obey the rules of a [`BareVm`](crate::bare_vm::BareVm)'s routine. Between two of them
//! the vCPU is off its CPU, which the test is free to use for the host or for another VM.

use std::thread;
use std::time::Duration;

use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use tallyvm_guest_tests::pmu::msr::one_msr;
use tallyvm_vpmu::{Counts, Plan, Request, Statistics};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use crate::guest::{Mailbox, Routine, VMM_PORT, call_kvm, call_vmm};
use crate::machine::{CALL, Machine, mailbox};
use crate::{Outcome, ensure};

/// Longer than KVM ever keeps an idle PMU armed.
const IDLE_TIME: Duration = Duration::from_millis(35);

#[repr(C)]
struct Call<F, T> {
    perform: Routine,
    work: F,
    result: T,
}

extern "C" fn perform<F: Fn(&Mailbox) -> T, T>(mailbox: &Mailbox) {
    // SAFETY: `Puppet::run` has put such a call there, and waits for the vCPU.
    let call = unsafe { &mut *(CALL as *mut Call<F, T>) };
    call.result = (call.work)(mailbox);
}

extern "C" fn serve(mailbox: &Mailbox) {
    loop {
        // SAFETY: every call starts with its routine.
        let perform = unsafe { (CALL as *const Routine).read_volatile() };
        perform(mailbox);
        call_vmm();
    }
}

pub struct Puppet {
    statistics: Statistics,
    machine: Machine,
}

impl Puppet {
    pub fn new(request: &Request) -> Self {
        Self::adjusted(request, |_| ())
    }

    /// See [`Machine::new`].
    pub fn adjusted(request: &Request, adjust: impl FnOnce(&VmFd)) -> Self {
        let machine = Machine::new(request, serve, adjust);
        Self {
            statistics: Statistics::open(&machine.vcpu).unwrap(),
            machine,
        }
    }

    /// Runs `work` in the guest. It must not call the VMM, and fails if a check of its mailbox does.
    pub fn run<F, T>(&mut self, work: F) -> Result<T, String>
    where
        F: Fn(&Mailbox) -> T + Copy + 'static,
        T: Copy + Default,
    {
        const { assert!(size_of::<Call<F, T>>() <= 4096) };
        let page = self.machine.memory.get_host_address(GuestAddress(CALL));
        let call = page.unwrap().cast::<Call<F, T>>();
        // SAFETY: the page is aligned and large enough, and the guest is not running.
        unsafe {
            call.write(Call {
                perform: perform::<F, T>,
                work,
                result: T::default(),
            });
        }
        let end = match self.machine.vcpu.run() {
            Ok(VcpuExit::IoOut(VMM_PORT, _)) => Ok(()),
            exit => Err(format!("the guest crashed: {exit:?}")),
        };
        self.mailbox().verdict().and(end)?;
        // SAFETY: as above.
        Ok(unsafe { (*call).result })
    }

    /// Lets enough time pass, and enough exits, for KVM to disarm whatever the guest has turned off.
    pub fn idle(&mut self) -> Outcome {
        thread::sleep(IDLE_TIME);
        self.run(|_| call_kvm())
    }

    pub fn vcpu(&self) -> &VcpuFd {
        &self.machine.vcpu
    }

    pub fn vm(&self) -> &VmFd {
        &self.machine.vm
    }

    pub fn plan(&self) -> &Plan {
        &self.machine.plan
    }

    pub fn mailbox(&self) -> &Mailbox {
        mailbox(&self.machine.memory)
    }

    pub fn counts(&self) -> Counts {
        self.statistics.read().unwrap()
    }

    /// Reads an MSR as a VMM that saves the vCPU does.
    pub fn save(&self, index: u32) -> u64 {
        let mut msrs = one_msr(index, 0);
        assert_eq!(self.machine.vcpu.get_msrs(&mut msrs), Ok(1), "{index:#x}");
        msrs.as_slice()[0].data
    }

    /// Writes an MSR as a VMM that restores the vCPU does.
    pub fn restore(&self, index: u32, data: u64) -> Outcome {
        ensure(
            self.machine.vcpu.set_msrs(&one_msr(index, data)) == Ok(1),
            format!("KVM refuses to restore {data:#x} to MSR {index:#x}"),
        )
    }
}
