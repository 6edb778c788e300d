//! The x86-64 machine: its address map, processors, firmware tables and boot protocol.

mod acpi;
mod amx;
mod boot;
mod chipset;
mod cmdline;
mod compatibility;
mod cpuid;
mod emulator;
mod kernel;
mod kvm;
pub mod layout;
mod mp_table;
mod nmi;
mod optional_series;
mod registers;
mod slot;
mod state;
#[cfg(test)]
mod tests;
mod vcpus;
pub mod watch;
pub mod watch_ring;
mod xsave;

pub use boot::{BootImage, load};
pub use chipset::create_chipset;
pub use cmdline::{Cmdline, DEFAULT_BOOT_ARGS};
pub use emulator::{EmulatorContext, EmulatorRefusal};
pub use kernel::Kernel;
pub use kvm::open_kvm;
pub use nmi::inject_nmi;
pub use optional_series::{set_emulator_filter, set_spin_boost};
pub use slot::MmioSlot;
pub use state::{ChipState, Processor, VcpuState};
pub use vcpus::{create_vcpus, features, prepare_boot};
