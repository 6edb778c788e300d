//! The ports that only [`Chipset::Pc`](crate::config::Chipset::Pc) has, beside those that KVM serves:
//! the real-time clock's, and ACPI's PM1 registers.

use serde::{Deserialize, Serialize};

use super::rtc::Rtc;
use crate::arch::x86::layout::{
    PM1_CONTROL_PORT, PM1_ENABLE_PORT, PM1_STATUS_PORT, RTC_DATA_PORT, RTC_INDEX_PORT,
    SLEEP_TYPE_OFF,
};
use crate::exit::Exit;

// The bits of PM1's control register.
const SCI_ENABLED: u16 = 1 << 0;
const SLEEP_TYPE_SHIFT: u16 = 10;
const SLEEP_ENABLE: u16 = 1 << 13;
const SLEEP_BITS: u16 = 0b111 << SLEEP_TYPE_SHIFT | SLEEP_ENABLE;
const POWER_OFF: u16 = (SLEEP_TYPE_OFF as u16) << SLEEP_TYPE_SHIFT | SLEEP_ENABLE;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct PcPorts {
    rtc: Rtc,
    /// No such event ever happens, but Linux checks that it can enable them.
    enabled_events: u16,
}

impl PcPorts {
    /// Returns whether this is one of the registers.
    pub fn read(&self, port: u16, data: &mut [u8]) -> bool {
        match (port, data.len()) {
            (RTC_DATA_PORT, 1) => data.fill(self.rtc.read()),
            (PM1_STATUS_PORT, 2) => data.fill(0),
            (PM1_ENABLE_PORT, 2) => data.copy_from_slice(&self.enabled_events.to_le_bytes()),
            (PM1_CONTROL_PORT, 2) => data.copy_from_slice(&SCI_ENABLED.to_le_bytes()),
            _ => return false,
        }
        true
    }

    /// Returns how the machine ends, if the write ends it.
    pub fn write(&mut self, port: u16, data: &[u8]) -> Option<Exit> {
        match (port, data) {
            (RTC_INDEX_PORT, &[index]) => self.rtc.select(index),
            (PM1_ENABLE_PORT, &[low, high]) => {
                self.enabled_events = u16::from_le_bytes([low, high]);
            }
            (PM1_CONTROL_PORT, &[low, high]) => {
                let control = u16::from_le_bytes([low, high]);
                return (control & SLEEP_BITS == POWER_OFF).then_some(Exit::PowerOff);
            }
            _ => {}
        }
        None
    }
}
