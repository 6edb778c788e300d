//! A running machine.

mod builder;
mod devices;
mod small_devices;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::VmFd;

pub use builder::VmBuilder;
pub use small_devices::SmallDevices;

use crate::agent::Agent;
use crate::devices::Bus;
use crate::error::{Error, Result};
use crate::lifecycle::{Exit, Threads, lock};
use crate::snapshot::Camera;
use crate::x86::memory::GuestMemoryMmap;
use crate::{Machine, pmu, x86};
use devices::Devices;

/// A running machine. Dropping it stops the guest and frees all that it held.
///
/// Every method takes `&self`, so one thread can stop a machine that another waits for.
pub struct Vm {
    // Fields drop in this order: nothing may run the guest once its memory is unmapped.
    pub(crate) threads: Threads,
    vcpus: Vec<Vcpu>,
    pub(crate) bus: Arc<Bus>,
    pub(crate) devices: Devices,
    pub(crate) small_devices: SmallDevices,
    pub(crate) agent: Option<Agent>,
    machine: Mutex<Machine>,
    pub(crate) camera: Mutex<Camera>,
    plan: Arc<pmu::Plan>,
    pub(crate) vm: VmFd,
    pub(crate) memory: GuestMemoryMmap,
}

/// One of a machine's processors.
#[derive(Debug)]
pub struct Vcpu {
    thread_id: i32,
    statistics: pmu::Statistics,
}

impl Vm {
    /// The machine's settings, with the changes made since the start.
    pub fn machine(&self) -> Machine {
        let mut machine = lock(&self.machine).clone();
        machine.balloon = self.balloon().ok();
        machine
    }

    /// Waits for the machine to end.
    pub fn wait(&self) -> Result<Exit> {
        self.threads.lifecycle.wait()
    }

    /// Waits for the machine to end. Gives `None` if it still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>> {
        self.threads.lifecycle.wait_timeout(timeout)
    }

    /// Ends the machine at once, as pulling its plug would.
    pub fn stop(&self) {
        self.threads.lifecycle.end(Ok(Exit::Stopped));
    }

    /// Sends a non-maskable interrupt to the vCPU with this index, whether it is running or idle,
    /// and does not wait for the guest to take it.
    pub fn inject_nmi(&self, vcpu: usize) -> Result<()> {
        match u8::try_from(vcpu) {
            Ok(apic_id) if vcpu < self.vcpus.len() => x86::inject_nmi(&self.vm, apic_id),
            _ => Err(Error::Config(format!(
                "this VM has no vCPU {vcpu}; choose one below {}",
                self.vcpus.len()
            ))),
        }
    }

    /// Presses Ctrl-Alt-Del on the machine's [keyboard](crate::ConfigBuilder::keyboard), and does
    /// not wait for the guest. Most take it as a request to shut down and reboot.
    pub fn send_ctrl_alt_del(&self) -> Result<()> {
        self.bus.legacy.send_ctrl_alt_del()
    }

    /// The last lines that the guest wrote to its console, without control characters.
    pub fn console_tail(&self) -> String {
        self.bus.legacy.console.tail()
    }

    /// How the guest gets its PMU. Show its notice, if it has one, to the user.
    pub fn pmu_plan(&self) -> &pmu::Plan {
        &self.plan
    }

    /// The machine's processors, in the guest's order.
    pub fn vcpus(&self) -> &[Vcpu] {
        &self.vcpus
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Vm"))
            .field("vcpus", &self.vcpus)
            .finish_non_exhaustive()
    }
}

impl Vcpu {
    /// The ID of its thread, for `sched_setaffinity` and the like, until the machine ends.
    /// The threads are named `vcpu0`, `vcpu1` and so on.
    pub fn thread_id(&self) -> i32 {
        self.thread_id
    }

    /// KVM's statistics for this vCPU. They stay readable after the machine has ended.
    pub fn statistics(&self) -> &pmu::Statistics {
        &self.statistics
    }
}
