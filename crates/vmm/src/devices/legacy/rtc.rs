//! An MC146818 real-time clock that tells the host's time, in UTC. Linux reads it once, at boot, if
//! it has no kvmclock. It cannot be set, and raises no interrupt.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::arch::x86::layout::RTC_CENTURY as CENTURY;

const SECOND: u8 = 0;
const MINUTE: u8 = 2;
const HOUR: u8 = 4;
const WEEKDAY: u8 = 6;
const DAY: u8 = 7;
const MONTH: u8 = 8;
const YEAR: u8 = 9;
const STATUS_A: u8 = 0xa;
const STATUS_B: u8 = 0xb;
const STATUS_D: u8 = 0xd;

/// The usual time base and rate, with no update in progress.
const RUNNING: u8 = 0x26;
const HOURS_TO_24_IN_BCD: u8 = 1 << 1;
const BATTERY_IS_GOOD: u8 = 1 << 7;
/// The index port's top bit is a PC's mask for NMIs.
const INDEX_MASK: u8 = 0x7f;

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Rtc {
    index: u8,
}

impl Rtc {
    pub fn select(&mut self, index: u8) {
        self.index = index & INDEX_MASK;
    }

    pub fn read(self) -> u8 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        register(self.index, now.as_secs())
    }
}

fn register(index: u8, unix_time: u64) -> u8 {
    let days = unix_time / SECONDS_PER_DAY;
    let date = Date::after_epoch(days);
    match index {
        SECOND => bcd(unix_time % 60),
        MINUTE => bcd(unix_time / 60 % 60),
        HOUR => bcd(unix_time / 3600 % 24),
        // Sunday is 1, and the epoch was a Thursday.
        WEEKDAY => bcd((days + 4) % 7 + 1),
        DAY => bcd(date.day),
        MONTH => bcd(date.month),
        YEAR => bcd(date.year),
        CENTURY => bcd(date.year / 100),
        STATUS_A => RUNNING,
        STATUS_B => HOURS_TO_24_IN_BCD,
        STATUS_D => BATTERY_IS_GOOD,
        _ => 0,
    }
}

/// The last two decimal digits, a nibble each.
fn bcd(number: u64) -> u8 {
    let digits = (number % 100) as u8;
    digits / 10 * 16 + digits % 10
}

struct Date {
    year: u64,
    month: u64,
    day: u64,
}

impl Date {
    /// `gmtime_r` would open the time zone's file, which a vCPU's thread may not.
    fn after_epoch(mut days: u64) -> Self {
        let mut year = 1970;
        let mut month = 1;
        while days >= days_in(year, month) {
            days -= days_in(year, month);
            year += month / 12;
            month = month % 12 + 1;
        }
        Self {
            year,
            month,
            day: days + 1,
        }
    }
}

fn days_in(year: u64, month: u64) -> u64 {
    let is_leap = year.is_multiple_of(4) && !year.is_multiple_of(100) || year.is_multiple_of(400);
    match month {
        2 if is_leap => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_tells_the_date_across_leap_days_and_years() {
        let indices = [CENTURY, YEAR, MONTH, DAY, HOUR, MINUTE, SECOND, WEEKDAY];
        for (unix_time, expected) in [
            (0, [0x19, 0x70, 0x01, 0x01, 0, 0, 0, 5]),
            (951_827_696, [0x20, 0x00, 0x02, 0x29, 0x12, 0x34, 0x56, 3]),
            (1_798_761_599, [0x20, 0x26, 0x12, 0x31, 0x23, 0x59, 0x59, 5]),
            (4_107_542_400, [0x21, 0x00, 0x03, 0x01, 0, 0, 0, 2]),
        ] {
            assert_eq!(indices.map(|index| register(index, unix_time)), expected);
        }
    }
}
