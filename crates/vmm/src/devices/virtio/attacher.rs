//! Gives a new device its transport, its slot and its thread.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use kvm_ioctls::VmFd;

use super::core::VirtioCore;
use super::device::Device;
use super::mmio::{MmioInterrupt, MmioTransport, connect_backend};
use crate::arch::x86::MmioSlot;
use crate::config::Chipset;
use crate::devices::event;
use crate::error::Result;
use crate::memory::GuestRam;
use crate::runtime::Threads;
use crate::sandbox::Role;

/// What the machine's owner uses to reach each device, by the device's name.
pub type Handles = BTreeMap<String, Box<dyn Any + Send + Sync>>;

pub struct Attacher<'a> {
    vm: &'a VmFd,
    memory: &'a GuestRam,
    threads: &'a mut Threads,
    chipset: Chipset,
    /// Where a clone's guest already knows its devices to be.
    saved_slots: BTreeMap<String, u32>,
    next_slot: u32,
    transports: Vec<MmioTransport>,
    handles: Handles,
}

impl<'a> Attacher<'a> {
    pub fn new(
        vm: &'a VmFd,
        memory: &'a GuestRam,
        threads: &'a mut Threads,
        chipset: Chipset,
        saved_slots: BTreeMap<String, u32>,
    ) -> Self {
        Self {
            vm,
            memory,
            threads,
            chipset,
            saved_slots,
            next_slot: 0,
            transports: Vec::new(),
            handles: Handles::new(),
        }
    }

    /// `name` is the device's name in snapshots, and so must never change. The result is also
    /// registered as its handle.
    pub fn add<D: Device + 'static>(
        &mut self,
        name: &str,
        thread_name: &str,
        role: Role,
        device: D,
    ) -> Result<Arc<VirtioCore<D>>> {
        let index = self.saved_slots.get(name).copied();
        let slot = MmioSlot::new(index.unwrap_or(self.next_slot), self.chipset);
        self.next_slot += 1;

        let line = event::irqfd(self.vm, slot.irq)?;
        let mut interrupt = MmioInterrupt::new(line)?;
        let has_backend = device.backend_events().is_some();
        if let Some(events) = device.backend_events() {
            connect_backend(self.vm, slot, events)?;
            interrupt.assume_used_buffers();
        }
        let interrupt = Arc::new(interrupt);
        let core = VirtioCore::new(device, self.memory.clone(), interrupt.clone())?;
        let core = Arc::new(core);
        let transport = MmioTransport::new(name.into(), slot, core.clone(), interrupt);
        transport.connect(self.vm, has_backend)?;
        core.wake_at_end(&self.threads.lifecycle)?;
        let served = Arc::clone(&transport.core);
        self.threads
            .spawn(thread_name.into(), role, move |it| served.serve(it))?;

        self.transports.push(transport);
        self.set_handle(name, Arc::clone(&core));
        Ok(core)
    }

    /// For a device that needs a further thread.
    pub fn threads(&mut self) -> &mut Threads {
        self.threads
    }

    pub fn set_handle(&mut self, name: &str, handle: impl Any + Send + Sync) {
        self.handles.insert(name.into(), Box::new(handle));
    }

    /// The transports are in the order of their slots.
    pub fn finish(mut self) -> (Vec<MmioTransport>, Handles) {
        self.transports.sort_by_key(|it| it.slot.index);
        (self.transports, self.handles)
    }
}
