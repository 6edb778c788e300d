//! A running machine.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::VmFd;
use tallyvm_vpmu as pmu;

use super::snapshotter::Snapshotter;
use crate::arch::x86::{self, EmulatorRefusal};
use crate::client::AgentClient;
use crate::config::Machine;
use crate::devices::DeviceManager;
use crate::error::{Error, Result};
use crate::exit::Exit;
use crate::memory::GuestRam;
use crate::runtime::{Observation, Refusals, Threads};
use crate::sys::lock;

/// A running machine. Dropping it stops the guest and frees all that it held.
///
/// Every method takes `&self`, so one thread can stop a machine that another waits for.
pub struct Vm {
    // Fields drop in this order: nothing may run the guest once its memory is unmapped.
    pub(super) threads: Threads,
    pub(super) vcpus: Vec<Vcpu>,
    pub(super) devices: DeviceManager,
    pub(super) agent: Option<AgentClient>,
    pub(super) machine: Mutex<Machine>,
    pub(super) snapshotter: Mutex<Snapshotter>,
    pub(super) observation: Arc<Observation>,
    pub(super) refusals: Arc<Refusals>,
    /// The totals of the snapshot that it is a clone of.
    pub(super) metered_before: pmu::Metered,
    pub(super) plan: Arc<pmu::Plan>,
    pub(super) fd: VmFd,
    pub(super) memory: GuestRam,
}

/// One of a machine's processors.
#[derive(Debug)]
pub struct Vcpu {
    pub(super) thread_id: i32,
    pub(super) statistics: pmu::Statistics,
    pub(super) meter: Option<pmu::Meter>,
}

impl Vm {
    /// The machine's settings, with the changes made since the start.
    pub fn machine(&self) -> Machine {
        lock(&self.machine).clone()
    }

    /// Waits for the machine to end.
    pub fn wait(&self) -> Result<Exit> {
        self.threads.lifecycle.wait()
    }

    /// Waits for the machine to end. Gives `None` if it still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>> {
        self.threads.lifecycle.wait_timeout(timeout)
    }

    /// Ends the machine at once, without letting the guest shut down.
    pub fn stop(&self) {
        self.threads.lifecycle.end(Ok(Exit::Stopped));
    }

    /// Sends a non-maskable interrupt to the vCPU with this index, whether it is running or idle,
    /// and does not wait for the guest to take it.
    pub fn inject_nmi(&self, vcpu: usize) -> Result<()> {
        match u8::try_from(vcpu) {
            Ok(apic_id) if vcpu < self.vcpus.len() => x86::inject_nmi(&self.fd, apic_id),
            _ => Err(Error::Config(format!(
                "this VM has no vCPU {vcpu}; choose one below {}",
                self.vcpus.len()
            ))),
        }
    }

    /// Presses Ctrl-Alt-Del on the machine's [keyboard](crate::ConfigBuilder::keyboard), and does
    /// not wait for the guest. Most take it as a request to shut down and reboot.
    pub fn send_ctrl_alt_del(&self) -> Result<()> {
        self.devices.legacy().send_ctrl_alt_del()
    }

    /// The last lines that the guest wrote to its console, without control characters.
    pub fn console_tail(&self) -> String {
        self.devices.legacy().console.tail()
    }

    /// How the guest gets its PMU. Show its notice, if it has one, to the user.
    pub fn pmu_plan(&self) -> &pmu::Plan {
        &self.plan
    }

    /// What the [emulator filter](crate::EmulatorFilter) has refused, or would have: the first of each
    /// instruction in each context, up to 32. The statistic `emulator_refusals` counts them all.
    pub fn emulator_refusals(&self) -> Vec<EmulatorRefusal> {
        self.refusals.list()
    }

    /// The machine's processors, in the guest's order.
    pub fn vcpus(&self) -> &[Vcpu] {
        &self.vcpus
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Vm")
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
