//! Serves a virtio device, whatever its transport.
//!
//! vCPUs only set the device up. The queues are served by the device's own thread, which the guest
//! wakes through an eventfd. That thread holds the device while it waits for the host's disk, so
//! what a running driver reads is kept outside it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ciborium::Value;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use virtio_queue::{Queue, QueueT};
use vmm_sys_util::eventfd::EventFd;

use super::chain::Chain;
use super::device::{Device, DriverFault, Next};
use super::negotiation::{Change, Negotiation, NegotiationState};
use super::used;
use crate::devices::event;
use crate::error::{Context, Result};
use crate::memory::GuestRam;
use crate::runtime::Lifecycle;
use crate::sys::{lock, lock_by};

/// What woke the thread.
const HOST_SIDE: u64 = 1;
const OTHER: u64 = 0;
/// A longer timeout would need a newer system call.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// How a transport interrupts the guest.
pub trait Interrupt: Send + Sync {
    fn signal_used_buffers(&self);
    fn signal_config_change(&self);
    /// Forgets the interrupts that the driver has yet to take.
    fn reset(&self);
}

pub struct VirtioCore<D: ?Sized = dyn Device> {
    memory: GuestRam,
    /// Edge-triggered, so that no event has to be read.
    epoll: OwnedFd,
    /// Wakes the device's thread. The transport has the guest signal it.
    pub notification: EventFd,
    interrupt: Arc<dyn Interrupt>,
    config: Mutex<ConfigSpace>,
    /// Held while waiting for `state`, which a busy device's thread would always win back.
    turnstile: Mutex<()>,
    state: Mutex<State<D>>,
}

struct State<D: ?Sized> {
    negotiation: Negotiation,
    /// For each queue, the end of the used buffers that the guest has been told of.
    announced: Vec<u16>,
    host_ready: bool,
    device: D,
}

struct ConfigSpace {
    bytes: Vec<u8>,
    generation: u32,
}

/// A device in a snapshot.
#[derive(Debug, Deserialize, Serialize)]
pub struct CoreState {
    pub negotiation: NegotiationState,
    pub config: Vec<u8>,
    pub config_generation: u32,
    /// What [`Device::save`] gave.
    pub device: Option<Value>,
}

impl<D: Device> VirtioCore<D> {
    pub fn new(device: D, memory: GuestRam, interrupt: Arc<dyn Interrupt>) -> Result<Self> {
        let core = Self {
            memory,
            epoll: epoll::create(CreateFlags::CLOEXEC).context("create an epoll instance")?,
            notification: event::new()?,
            interrupt,
            config: Mutex::new(ConfigSpace {
                bytes: device.config_space(),
                generation: 0,
            }),
            turnstile: Mutex::new(()),
            state: Mutex::new(State {
                negotiation: Negotiation::new(&device)?,
                announced: vec![0; device.queue_count()],
                host_ready: false,
                device,
            }),
        };
        core.watch(event::borrow(&core.notification), OTHER)?;
        if let Some(host_side) = core.state().device.host_side() {
            core.watch(host_side, HOST_SIDE)?;
        }
        Ok(core)
    }
}

impl<D: Device + ?Sized> VirtioCore<D> {
    /// Has the machine's end wake the device's thread.
    pub fn wake_at_end(&self, lifecycle: &Lifecycle) -> Result<()> {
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
        if self.publish_config(&state.device) && state.negotiation.is_running() {
            self.interrupt.signal_config_change();
        }
        self.wake();
        result
    }

    /// Lets a transport read and change what the driver sets up.
    pub fn negotiate<T>(&self, access: impl FnOnce(&mut Negotiation) -> T) -> T {
        access(&mut self.state().negotiation)
    }

    pub fn set_status(&self, status: u32) {
        let mut state = self.state();
        match state.negotiation.set_status(status) {
            Some(Change::Activate { features }) => match state.device.activate(features) {
                Ok(()) => self.wake(),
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

    /// Past the end of the configuration space, `data` is left as it is.
    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        let config = lock(&self.config);
        for (to, from) in data.iter_mut().zip(config.bytes.iter().skip(offset)) {
            *to = *from;
        }
    }

    pub fn write_config(&self, offset: usize, data: &[u8]) {
        let mut state = self.state();
        state.device.write_config(offset, data);
        self.publish_config(&state.device);
    }

    pub fn config_generation(&self) -> u32 {
        lock(&self.config).generation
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
        if !state.negotiation.is_running() {
            return Next::Idle;
        }
        let Ok((next, wants_interrupt)) = state.process(&self.memory) else {
            self.stop(&mut state);
            return Next::Idle;
        };
        if wants_interrupt {
            self.interrupt.signal_used_buffers();
        }
        next
    }

    fn stop(&self, state: &mut State<D>) {
        state.device.reset();
        state.negotiation.ask_for_reset();
        // Buffers may have been used before the fault.
        self.interrupt.signal_used_buffers();
        self.interrupt.signal_config_change();
    }

    /// Returns whether it has changed.
    fn publish_config(&self, device: &D) -> bool {
        let mut config = lock(&self.config);
        let bytes = device.config_space();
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

/// The machine must be paused for each of these.
impl<D: Device + ?Sized> VirtioCore<D> {
    pub fn flush(&self) -> io::Result<()> {
        self.state().device.flush()
    }

    pub fn save(&self) -> io::Result<CoreState> {
        let state = self.state();
        let config = lock(&self.config);
        Ok(CoreState {
            negotiation: state.negotiation.save(),
            config: config.bytes.clone(),
            config_generation: config.generation,
            device: state.device.save()?,
        })
    }

    pub fn restore(&self, saved: &CoreState) -> Result<(), DriverFault> {
        let mut state = self.state();
        let features = state.negotiation.restore(&saved.negotiation)?;
        state.announced = state
            .negotiation
            .queues
            .iter()
            .map(Queue::next_used)
            .collect();
        for (index, word) in saved.config.chunks(4).enumerate() {
            state.device.write_config(4 * index, word);
        }
        if let Some(own) = &saved.device {
            state.device.restore(own)?;
        }
        *lock(&self.config) = ConfigSpace {
            bytes: saved.config.clone(),
            generation: saved.config_generation,
        };
        // A disk may have another size by now.
        let has_changed = self.publish_config(&state.device);
        if let Some(features) = features {
            if has_changed {
                self.interrupt.signal_config_change();
            }
            state.device.activate(features)?;
            state.host_ready = true;
            self.wake();
        }
        Ok(())
    }

    /// A buffer is marked when it is taken, so one that is held through a snapshot needs it again.
    pub fn mark_held_buffers_dirty(&self) {
        for queue in &self.state().negotiation.queues {
            let Ok(mut rewound) = Queue::try_from(queue.state()) else {
                continue;
            };
            rewound.set_next_avail(queue.next_used());
            for _ in 0..queue.next_avail().wrapping_sub(queue.next_used()) {
                _ = Chain::default().pop(&mut rewound, &self.memory);
            }
        }
    }
}

impl<D: Device + ?Sized> State<D> {
    /// Also returns whether the guest wants an interrupt for the buffers used.
    fn process(&mut self, memory: &GuestRam) -> Result<(Next, bool), DriverFault> {
        let queues = &mut self.negotiation.queues;
        let host_ready = self.host_ready;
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
