//! An i8042 controller with no mouse, and a PS/2 keyboard that types only Ctrl-Alt-Del.
//!
//! Each of a driver's probes is answered at once, so that none waits for its timeout.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use vmm_sys_util::eventfd::EventFd;

/// Linux takes a controller that has more to say for a missing one.
const CAPACITY: usize = 16;

const STATUS_OUTPUT_FULL: u8 = 1 << 0;
const STATUS_UNLOCKED: u8 = 1 << 4;

const CONTROL_INTERRUPT: u8 = 1 << 0;
const CONTROL_TESTED: u8 = 1 << 2;
const CONTROL_TRANSLATE: u8 = 1 << 6;

// The controller's commands.
const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const TEST_MOUSE_PORT: u8 = 0xa9;
const TEST_CONTROLLER: u8 = 0xaa;
const TEST_KEYBOARD_PORT: u8 = 0xab;
const READ_OUTPUT_PORT: u8 = 0xd0;
const WRITE_OUTPUT_PORT: u8 = 0xd1;
const ECHO_AS_KEYBOARD: u8 = 0xd2;
const ECHO_AS_MOUSE: u8 = 0xd3;
const WRITE_TO_MOUSE: u8 = 0xd4;

// Its answers.
const CONTROLLER_WORKS: u8 = 0x55;
const PORT_WORKS: u8 = 0;
const PORT_IS_STUCK: u8 = 1;
const RUNNING_WITH_A20: u8 = 0b11;

// The keyboard's commands and answers.
const IDENTIFY: u8 = 0xf2;
const RESET: u8 = 0xff;
const ACKNOWLEDGE: u8 = 0xfa;
const IDENTITY: [u8; 3] = [ACKNOWLEDGE, 0xab, 0x83];
const KEYBOARD_WORKS: [u8; 2] = [ACKNOWLEDGE, 0xaa];

/// The three keys go down and come up again, in scan code set 2.
const CTRL_ALT_DEL: [u8; 11] = [
    0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14,
];

pub struct Keyboard {
    interrupt: EventFd,
    control: u8,
    /// The controller's command whose parameter is the next byte of data.
    pending: Option<u8>,
    output: VecDeque<u8>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct KeyboardState {
    control: u8,
    pending: Option<u8>,
    output: VecDeque<u8>,
}

impl Keyboard {
    pub fn new(interrupt: EventFd) -> Self {
        Self {
            interrupt,
            control: CONTROL_INTERRUPT | CONTROL_TESTED,
            pending: None,
            output: VecDeque::new(),
        }
    }

    pub fn save(&self) -> KeyboardState {
        KeyboardState {
            control: self.control,
            pending: self.pending,
            output: self.output.clone(),
        }
    }

    pub fn restore(&mut self, state: &KeyboardState) {
        (self.control, self.pending) = (state.control, state.pending);
        self.output = state.output.iter().copied().take(CAPACITY).collect();
        self.announce();
    }

    /// Does nothing while the guest has yet to read most of the last press.
    pub fn press_ctrl_alt_del(&mut self) {
        if self.output.len() + CTRL_ALT_DEL.len() <= CAPACITY {
            self.output.extend(CTRL_ALT_DEL);
            self.announce();
        }
    }

    pub fn read_status(&self) -> u8 {
        if self.output.is_empty() {
            STATUS_UNLOCKED
        } else {
            STATUS_UNLOCKED | STATUS_OUTPUT_FULL
        }
    }

    pub fn read_data(&mut self) -> u8 {
        let byte = self.output.pop_front();
        self.announce();
        byte.unwrap_or(0)
    }

    pub fn write_command(&mut self, command: u8) {
        self.pending = None;
        match command {
            READ_CONTROL => self.answer(&[self.control]),
            TEST_MOUSE_PORT => self.answer(&[PORT_IS_STUCK]),
            TEST_CONTROLLER => self.answer(&[CONTROLLER_WORKS]),
            TEST_KEYBOARD_PORT => self.answer(&[PORT_WORKS]),
            READ_OUTPUT_PORT => self.answer(&[RUNNING_WITH_A20]),
            WRITE_CONTROL | WRITE_OUTPUT_PORT..=WRITE_TO_MOUSE => self.pending = Some(command),
            _ => {}
        }
    }

    pub fn write_data(&mut self, byte: u8) {
        match (self.pending.take(), byte) {
            (Some(WRITE_CONTROL), _) => {
                // A driver that reads the bit back thus knows to expect set 2.
                self.control = byte & !CONTROL_TRANSLATE;
                self.announce();
            }
            // The status never says that a byte is the mouse's, so that echo fails its test.
            (Some(ECHO_AS_KEYBOARD | ECHO_AS_MOUSE), _) => self.answer(&[byte]),
            (Some(_), _) => {}
            (None, IDENTIFY) => self.answer(&IDENTITY),
            (None, RESET) => self.answer(&KEYBOARD_WORKS),
            (None, _) => self.answer(&[ACKNOWLEDGE]),
        }
    }

    fn answer(&mut self, bytes: &[u8]) {
        self.output.clear();
        self.output.extend(bytes);
        self.announce();
    }

    fn announce(&self) {
        if !self.output.is_empty() && self.control & CONTROL_INTERRUPT != 0 {
            // It fails only if that many interrupts are pending already.
            _ = self.interrupt.write(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    fn keyboard() -> Keyboard {
        Keyboard::new(crate::devices::event::new().unwrap())
    }

    /// Reads a byte for each interrupt, as a driver does.
    fn received(keyboard: &mut Keyboard) -> Vec<u8> {
        from_fn(|| keyboard.interrupt.read().ok().map(|_| keyboard.read_data())).collect()
    }

    #[test]
    fn keys_wait_until_the_driver_enables_the_interrupt() {
        let mut keyboard = keyboard();
        let set_control = |keyboard: &mut Keyboard, bits| {
            keyboard.write_command(WRITE_CONTROL);
            keyboard.write_data(bits);
        };
        set_control(&mut keyboard, 0);
        keyboard.press_ctrl_alt_del();
        assert!(received(&mut keyboard).is_empty());
        set_control(&mut keyboard, CONTROL_INTERRUPT);
        assert_eq!(received(&mut keyboard), CTRL_ALT_DEL);
        assert_eq!(keyboard.read_status() & STATUS_OUTPUT_FULL, 0);
    }

    #[test]
    fn no_sequence_of_accesses_overfills_it_or_leaves_it_deaf() {
        let mut keyboard = keyboard();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            match random.u8(..4) {
                0 => keyboard.press_ctrl_alt_del(),
                1 => keyboard.write_command(random.u8(..)),
                2 => keyboard.write_data(random.u8(..)),
                _ => _ = keyboard.read_data(),
            }
            assert!(keyboard.output.len() <= CAPACITY);
        }
        keyboard.write_command(WRITE_CONTROL);
        keyboard.write_data(CONTROL_INTERRUPT);
        keyboard.write_data(IDENTIFY);
        assert_eq!(received(&mut keyboard), IDENTITY);
    }
}
