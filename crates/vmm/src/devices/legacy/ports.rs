//! What is at fixed addresses on every machine: the I/O ports, and the boot signal.

use std::io::Write;
use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use super::console::{Console, ConsoleState};
use super::keyboard::{Keyboard, KeyboardState};
use super::pc::PcPorts;
use crate::arch::x86::layout;
use crate::config::{Chipset, Machine};
use crate::devices::event;
use crate::error::{Error, Result};
use crate::exit::Exit;
use crate::memory::GuestRam;
use crate::sys::lock;

const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF_COMMAND: u8 = layout::SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;

/// No error bits, for Linux would blame every stray NMI on them and never hand one to its host.
/// The bit that is set says that the absent timer 2 has run out, so that nobody waits for it.
const NMI_STATUS: u8 = 1 << 5;

/// Where Linux tells the BIOS that a reset is warm. `reboot=panic_warm` makes only a panic's so.
const RESET_FLAG: GuestAddress = GuestAddress(0x472);
const WARM_RESET: u16 = 0x1234;

const BOOTED: u8 = 123;

pub type BootSignal = Box<dyn Fn() + Send + Sync>;

pub struct Legacy {
    pub console: Arc<Console>,
    keyboard: Option<Mutex<Keyboard>>,
    pc: Option<Mutex<PcPorts>>,
    on_boot_signal: BootSignal,
    memory: GuestRam,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct LegacyState {
    console: ConsoleState,
    keyboard: Option<KeyboardState>,
    #[serde(default)]
    pc: Option<PcPorts>,
}

impl Legacy {
    pub fn new(
        vm: &VmFd,
        memory: &GuestRam,
        machine: &Machine,
        state: &LegacyState,
        console_output: Box<dyn Write + Send>,
        on_boot_signal: BootSignal,
    ) -> Result<Self> {
        let console = Console::new(
            event::irqfd(vm, layout::SERIAL_IRQ)?,
            console_output,
            &state.console,
        )?;
        let keyboard_interrupt = machine
            .has_keyboard
            .then(|| event::irqfd(vm, layout::KEYBOARD_IRQ));
        let mut keyboard = keyboard_interrupt.transpose()?.map(Keyboard::new);
        if let (Some(keyboard), Some(state)) = (&mut keyboard, &state.keyboard) {
            keyboard.restore(state);
        }
        let pc = (machine.chipset == Chipset::Pc).then(|| state.pc.unwrap_or_default());
        Ok(Self {
            console: Arc::new(console),
            keyboard: keyboard.map(Mutex::new),
            pc: pc.map(Mutex::new),
            on_boot_signal,
            memory: memory.clone(),
        })
    }

    pub fn save(&self) -> LegacyState {
        LegacyState {
            console: self.console.save(),
            keyboard: self.keyboard.as_ref().map(|it| lock(it).save()),
            pc: self.pc.as_ref().map(|it| *lock(it)),
        }
    }

    pub fn send_ctrl_alt_del(&self) -> Result<()> {
        let keyboard = self.keyboard.as_ref().ok_or_else(|| {
            Error::Config("this VM has no keyboard; configure one for a new VM".into())
        })?;
        lock(keyboard).press_ctrl_alt_del();
        Ok(())
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        if let Some(register) = serial_register(port) {
            return data.fill_with(|| self.console.read(register));
        }
        if let Some(pc) = &self.pc
            && lock(pc).read(port, data)
        {
            return;
        }
        data.fill(match (port, &self.keyboard) {
            (layout::KEYBOARD_DATA_PORT, Some(keyboard)) => lock(keyboard).read_data(),
            (layout::KEYBOARD_COMMAND_PORT, Some(keyboard)) => lock(keyboard).read_status(),
            // Ready for a command, and not asleep.
            (layout::RESET_PORT | layout::SLEEP_PORT, _) => 0,
            (layout::NMI_STATUS_PORT, _) => NMI_STATUS,
            _ => 0xff,
        });
    }

    /// Returns how the machine ends, if the write ends it.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Result<Option<Exit>> {
        if let Some(register) = serial_register(port) {
            for &byte in data {
                self.console.write(register, byte)?;
            }
        }
        match (port, data, &self.keyboard) {
            (layout::SLEEP_PORT, [POWER_OFF_COMMAND], _) => return Ok(Some(Exit::PowerOff)),
            (layout::RESET_PORT, [layout::RESET_COMMAND], _) => return Ok(Some(self.reset())),
            (layout::KEYBOARD_DATA_PORT, &[byte], Some(keyboard)) => {
                lock(keyboard).write_data(byte);
            }
            (layout::KEYBOARD_COMMAND_PORT, &[byte], Some(keyboard)) => {
                lock(keyboard).write_command(byte);
            }
            _ => {}
        }
        Ok(self.pc.as_ref().and_then(|pc| lock(pc).write(port, data)))
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if address == layout::BOOT_SIGNAL && data == [BOOTED] {
            (self.on_boot_signal)();
        }
    }

    fn reset(&self) -> Exit {
        match self.memory.read_obj(RESET_FLAG) {
            Ok(WARM_RESET) => Exit::Panic,
            _ => Exit::Reboot,
        }
    }
}

fn serial_register(port: u16) -> Option<u8> {
    let offset = u8::try_from(port.checked_sub(layout::SERIAL_PORT)?).ok()?;
    (offset < layout::SERIAL_PORTS).then_some(offset)
}
