//! The choice of the hardware around the processors.

use serde::{Deserialize, Serialize};

/// Which of the PC's old parts a machine has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Chipset {
    /// None: ACPI's hardware-reduced platform, which boots soonest. Linux ignores the PICs on it,
    /// so it needs the APICs for interrupts and kvmclock for the time.
    #[default]
    Reduced,
    /// The PICs, the PIT, a real-time clock and ACPI's fixed registers.
    Pc,
}
