//! The MMIO transport (virtio 1.2, section 4.2).
//!
//! vCPUs only touch registers. The queues are served by the device's own thread, which the guest
//! wakes through an ioeventfd and which answers through an irqfd. That thread holds the device
//! while it waits for the host's disk, so what a running driver reads is kept outside it.

mod saved;

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};
use std::{io, thread};

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use virtio_bindings::virtio_mmio::*;
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::EventFd;

pub use saved::TransportState;

use super::interrupt::Interrupt;
use super::registers::{Change, Registers};
use super::{Device, DriverFault, Next, Slot, used};
use crate::devices::{borrow, event};
use crate::error::{Context, Result};
use crate::lifecycle::{Lifecycle, lock};
use crate::x86::memory::GuestMemoryMmap;

/// What woke the thread.
const HOST_SIDE: u64 = 1;
const OTHER: u64 = 0;
/// A longer timeout would need a newer system call.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub struct Transport<D: ?Sized = dyn Device> {
    pub slot: Slot,
    memory: GuestMemoryMmap,
    /// Edge-triggered, so that no event has to be read.
    epoll: OwnedFd,
    notification: EventFd,
    interrupt: Interrupt,
    config: Mutex<ConfigSpace>,
    /// Held while waiting for `state`, which a busy device's thread would always win back.
    turnstile: Mutex<()>,
    state: Mutex<State<D>>,
}

struct State<D: ?Sized> {
    registers: Registers,
    /// For each queue, the end of the used buffers that the guest has been told of.
    announced: Vec<u16>,
    host_ready: bool,
    device: D,
}

struct ConfigSpace {
    bytes: Vec<u8>,
    generation: u32,
}

impl<D: Device> Transport<D> {
    pub fn new(slot: Slot, device: D, memory: GuestMemoryMmap, interrupt: EventFd) -> Result<Self> {
        let transport = Self {
            slot,
            memory,
            epoll: epoll::create(CreateFlags::CLOEXEC).context("create an epoll instance")?,
            notification: event()?,
            interrupt: Interrupt::new(interrupt)?,
            config: Mutex::new(ConfigSpace {
                bytes: device.config_space(),
                generation: 0,
            }),
            turnstile: Mutex::new(()),
            state: Mutex::new(State {
                registers: Registers::new(&device)?,
                announced: vec![0; device.queue_count()],
                host_ready: false,
                device,
            }),
        };
        transport.watch(borrow(&transport.notification), OTHER)?;
        if let Some(host_side) = transport.state().device.host_side() {
            transport.watch(host_side, HOST_SIDE)?;
        }
        Ok(transport)
    }
}

impl<D: Device + ?Sized> Transport<D> {
    /// Has the guest's notifications, and the machine's end, wake the device's thread.
    pub fn connect(&self, vm: &VmFd, lifecycle: &Lifecycle) -> Result<()> {
        for (register, event) in [
            (VIRTIO_MMIO_QUEUE_NOTIFY, &self.notification),
            (VIRTIO_MMIO_INTERRUPT_ACK, &self.interrupt.acknowledgement),
        ] {
            let address = IoEventAddress::Mmio((self.slot.address + register).into());
            (vm.register_ioevent(event, &address, NoDatamatch))
                .context("connect a device's notifications")?;
        }
        self.watch(lifecycle.ended_event(), OTHER)
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&D) -> T) -> T {
        look(&self.state().device)
    }

    /// Changes the device between two turns of its thread, which then takes another.
    /// The guest is told if its configuration space has changed.
    pub fn update<T>(&self, change: impl FnOnce(&mut D) -> T) -> T {
        self.apply(&mut self.state(), change)
    }

    /// As `update`, but gives up if the device's turn outlasts `patience`.
    pub fn update_within<T>(
        &self,
        patience: Duration,
        change: impl FnOnce(&mut D) -> T,
    ) -> Option<T> {
        let deadline = Instant::now() + patience;
        let next_in_line = lock_by(&self.turnstile, deadline)?;
        let mut state = lock_by(&self.state, deadline)?;
        drop(next_in_line);
        Some(self.apply(&mut state, change))
    }

    /// Has the device's thread take a turn.
    pub fn wake(&self) {
        _ = self.notification.write(1);
    }

    fn apply<T>(&self, state: &mut State<D>, change: impl FnOnce(&mut D) -> T) -> T {
        let result = change(&mut state.device);
        if self.publish_config(&state.device) && state.registers.is_running() {
            self.interrupt.raise(VIRTIO_MMIO_INT_CONFIG);
        }
        self.wake();
        result
    }

    pub fn read(&self, offset: u32, data: &mut [u8]) {
        data.fill(0);
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = lock(&self.config);
            for (to, from) in (data.iter_mut()).zip(config.bytes.iter().skip(offset as usize)) {
                *to = *from;
            }
        } else if let Ok(data) = <&mut [u8; 4]>::try_from(data) {
            *data = u32::to_le_bytes(match offset {
                VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt.status(),
                VIRTIO_MMIO_CONFIG_GENERATION => lock(&self.config).generation,
                _ => self.state().registers.read(offset),
            });
        }
    }

    pub fn write(&self, offset: u32, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let mut state = self.state();
            state.device.write_config(offset as usize, data);
            self.publish_config(&state.device);
        } else if let Ok(value) = data.try_into() {
            match offset {
                VIRTIO_MMIO_QUEUE_NOTIFY => _ = self.notification.write(1),
                VIRTIO_MMIO_INTERRUPT_ACK => _ = self.interrupt.acknowledgement.write(1),
                _ => self.set_up(offset, u32::from_le_bytes(value)),
            }
        }
    }

    fn set_up(&self, offset: u32, value: u32) {
        let mut state = self.state();
        match state.registers.write(offset, value) {
            Some(Change::Activate { features }) => match state.device.activate(features) {
                Ok(()) => _ = self.notification.write(1),
                Err(DriverFault) => self.stop(&mut state),
            },
            Some(Change::Reset) => {
                state.device.reset();
                state.announced.fill(0);
                self.interrupt.reset();
                self.publish_config(&state.device);
            }
            None => {}
        }
    }

    /// The body of the device's thread.
    pub fn serve(&self, lifecycle: &Lifecycle) -> Result<()> {
        let result = self.work_until_end(lifecycle);
        self.state().device.close();
        result
    }

    fn work_until_end(&self, lifecycle: &Lifecycle) -> Result<()> {
        let mut next = Next::Idle;
        loop {
            let host_ready = self.wait(next).context("wait for a device's work")?;
            let Some(_working) = lifecycle.work() else {
                return Ok(());
            };
            next = self.process(host_ready);
        }
    }

    /// Lets the device work once.
    pub fn process(&self, host_ready: bool) -> Next {
        let mut state = self.state();
        state.host_ready |= host_ready;
        if !state.registers.is_running() {
            return Next::Idle;
        }
        let Ok((next, wants_interrupt)) = state.process(&self.memory) else {
            self.stop(&mut state);
            return Next::Idle;
        };
        if wants_interrupt {
            self.interrupt.raise(VIRTIO_MMIO_INT_VRING);
        }
        next
    }

    fn stop(&self, state: &mut State<D>) {
        state.device.reset();
        state.registers.ask_for_reset();
        // Buffers may have been used before the fault.
        (self.interrupt).raise(VIRTIO_MMIO_INT_CONFIG | VIRTIO_MMIO_INT_VRING);
    }

    /// Returns whether it has changed.
    fn publish_config(&self, device: &D) -> bool {
        let (mut config, bytes) = (lock(&self.config), device.config_space());
        let has_changed = config.bytes != bytes;
        config.generation = config.generation.wrapping_add(has_changed.into());
        config.bytes = bytes;
        has_changed
    }

    fn state(&self) -> MutexGuard<'_, State<D>> {
        let _next_in_line = lock(&self.turnstile);
        lock(&self.state)
    }

    fn watch(&self, fd: BorrowedFd<'_>, source: u64) -> Result<()> {
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&self.epoll, fd, EventData::new_u64(source), flags)
            .context("watch for a device's work")
    }

    /// Returns whether the host's side has stirred.
    fn wait(&self, next: Next) -> io::Result<bool> {
        let timeout = match next {
            Next::Now => Some(Duration::ZERO),
            Next::At(time) => Some(time.saturating_duration_since(Instant::now())),
            Next::Idle => None,
        };
        let timeout = timeout.and_then(|time| Timespec::try_from(time.min(LONGEST_SLEEP)).ok());
        let mut events = [MaybeUninit::uninit(); 3];
        match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            Ok((events, _)) => Ok(events.iter().any(|event| { event.data }.u64() == HOST_SIDE)),
            Err(Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

impl<D: Device + ?Sized> State<D> {
    /// Also returns whether the guest wants an interrupt for the buffers used.
    fn process(&mut self, memory: &GuestMemoryMmap) -> Result<(Next, bool), DriverFault> {
        let (queues, host_ready) = (&mut self.registers.queues, self.host_ready);
        self.host_ready = false;
        let next = self.device.process(queues, memory, host_ready)?;
        let mut wants_interrupt = false;
        for (queue, announced) in queues.iter().zip(&mut self.announced) {
            if queue.next_used() != *announced {
                wants_interrupt |= used::wants_interrupt(queue, memory, *announced)?;
                *announced = queue.next_used();
            }
        }
        Ok((next, wants_interrupt))
    }
}

/// The standard mutex has no timeout.
fn lock_by<T: ?Sized>(mutex: &Mutex<T>, deadline: Instant) -> Option<MutexGuard<'_, T>> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
            Err(TryLockError::WouldBlock) => thread::park_timeout(Duration::from_millis(5)),
        }
    }
}
