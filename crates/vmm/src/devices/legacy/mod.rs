//! The devices that are at fixed addresses, as on a PC.

mod console;
mod keyboard;
mod pc;
mod ports;
mod rtc;

pub use console::Console;
#[cfg(feature = "fuzzing")]
pub use keyboard::Keyboard;
pub use ports::{BootSignal, Legacy, LegacyState};
