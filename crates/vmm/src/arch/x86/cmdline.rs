//! The kernel's command line.

use super::kernel::Kernel;
use super::slot::MmioSlot;
use super::{cpuid, layout};
use crate::config::Chipset;
use crate::error::{Error, Result};

/// The kernel arguments that Firecracker uses when it is given none. They leave the guest without
/// a serial port.
pub const DEFAULT_BOOT_ARGS: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 \
    i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

const BUILT_IN: [&str; 3] = [
    // Each byte on the console costs exits, and drivers call absent hardware an error.
    "console=ttyS0 quiet loglevel=3",
    // A panic resets the machine at once, in a way that can be told from a reboot.
    "panic=-1 reboot=panic_warm",
    // Skip what this machine does not have, and self-tests.
    "8250.nr_uarts=1 pty.legacy_count=0 swiotlb=noforce cryptomgr.notests",
];

/// Arguments with which Linux does without the I/O APIC, or without the local APIC's timer.
const WITHOUT_APICS: [&str; 8] = [
    "noapic",
    "nolapic",
    "nosmp",
    "maxcpus=0",
    "acpi=noirq",
    "pci=noacpi",
    "noapictimer",
    "nolapic_timer",
];
/// Arguments with which it does without kvmclock.
const WITHOUT_KVMCLOCK: [&str; 2] = ["no_kvmclock", "nopv"];

/// The user's part of the command line.
#[derive(Clone, Debug, Default)]
pub struct Cmdline {
    /// In place of the built-in arguments. The machine's own follow, and override them.
    pub boot_args: Option<String>,
    /// After all other arguments for the kernel.
    pub added: String,
    /// The steps of its boot that the built-in arguments have Linux skip.
    pub skipped_initcalls: Vec<&'static str>,
}

impl Cmdline {
    /// The whole line. `machine` has the arguments that other settings call for.
    pub fn build(
        &self,
        kernel: &Kernel,
        machine: &[String],
        virtio_count: usize,
    ) -> Result<String> {
        let line = self.join(machine, virtio_count);
        if line.contains('\0') {
            return Err(Error::Config(
                "the kernel command line holds a NUL byte; remove it".into(),
            ));
        }
        let length = with_tsc_rate(&line, Some(u32::MAX)).len();
        if length > kernel.max_cmdline {
            return Err(Error::Config(format!(
                "the kernel command line is too long; shorten it by {} bytes",
                length - kernel.max_cmdline
            )));
        }
        Ok(line)
    }

    /// The least hardware on which Linux boots with these arguments.
    pub fn chipset(&self) -> Chipset {
        let parts = [self.boot_args.as_deref().unwrap_or_default(), &self.added];
        let needs_pc = |part| has_any(part, &WITHOUT_APICS) || has_any(part, &WITHOUT_KVMCLOCK);
        if parts.into_iter().any(needs_pc) {
            Chipset::Pc
        } else {
            Chipset::Reduced
        }
    }

    /// Linux adds such lists up, so the user's own can override this one only by taking its place.
    fn initcall_blacklist(&self) -> String {
        if self.skipped_initcalls.is_empty() || has_any(&self.added, &["initcall_blacklist"]) {
            return String::new();
        }
        format!("initcall_blacklist={}", self.skipped_initcalls.join(","))
    }

    fn join(&self, machine: &[String], virtio_count: usize) -> String {
        let blacklist = self.initcall_blacklist();
        let (mut parts, devices, for_init) = match &self.boot_args {
            None => ([&BUILT_IN[..], &[&blacklist]].concat(), Vec::new(), ""),
            Some(arguments) => {
                let (for_kernel, for_init) = split_before_init(arguments);
                let devices = virtio_devices(virtio_count, self.chipset());
                (vec![for_kernel], devices, for_init)
            }
        };
        parts.push("pci=off");
        if cpuid::host_is_qemu_tcg() {
            // Without these, a guest of QEMU's emulated SVM panics or stalls at random.
            parts.push("noxsave lapic=notscdeadline");
        }
        if parts
            .iter()
            .chain([&&*self.added])
            .any(|it| has_any(it, &["nolapic"]))
        {
            // KVM ends an asynchronous page fault through the local APIC. While it cannot, it wakes
            // the vCPU from every halt, which keeps a host CPU busy.
            parts.push("no-kvmapf");
        }
        parts.extend(machine.iter().chain(&devices).map(String::as_str));
        parts.extend([&self.added, for_init]);
        let parts = parts.into_iter().map(str::trim_ascii);
        Vec::from_iter(parts.filter(|part| !part.is_empty())).join(" ")
    }
}

/// Tells a kernel without kvmclock what that would have. It could measure the TSC against the PIT,
/// and test the PIT's interrupt, but either fails if the host keeps the vCPU waiting meanwhile.
///
/// These arguments come first, so that the user's override them.
pub fn with_tsc_rate(line: &str, tsc_khz: Option<u32>) -> String {
    match tsc_khz {
        Some(rate) if has_any(line, &WITHOUT_KVMCLOCK) => {
            format!("tsc_early_khz={rate} no_timer_check {line}")
        }
        _ => line.into(),
    }
}

/// Whether one of `wanted` is among the kernel's own arguments. Linux takes `-` for `_` in a name,
/// and a switch is on whatever value it is given.
fn has_any(arguments: &str, wanted: &[&str]) -> bool {
    let (for_kernel, _) = split_before_init(arguments);
    for_kernel.split_ascii_whitespace().any(|word| {
        let word = word.replace('"', "").replace('-', "_");
        let name = word.split('=').next().unwrap_or_default();
        wanted.contains(&name) || wanted.contains(&word.as_str())
    })
}

/// How a kernel without ACPI, as some that were made for Firecracker are, finds the devices.
fn virtio_devices(count: usize, chipset: Chipset) -> Vec<String> {
    let size = layout::VIRTIO_SIZE >> 10;
    let slots = (0..).take(count).map(|index| MmioSlot::new(index, chipset));
    slots
        .map(|slot| {
            format!(
                "virtio_mmio.device={size}K@{:#x}:{}",
                slot.address, slot.irq
            )
        })
        .collect()
}

/// Linux gives init whatever follows the first word `--` that is not within quotes.
fn split_before_init(arguments: &str) -> (&str, &str) {
    let mut offset = 0;
    let mut is_quoted = false;
    for word in arguments.split(|c: char| c.is_ascii_whitespace()) {
        if word == "--" && !is_quoted {
            return arguments.split_at(offset);
        }
        is_quoted ^= word.matches('"').count() % 2 == 1;
        offset += word.len() + 1;
    }
    (arguments, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(boot_args: Option<&str>, added: &str) -> String {
        let cmdline = Cmdline {
            boot_args: boot_args.map(Into::into),
            added: added.into(),
            skipped_initcalls: vec!["slow", "idle"],
        };
        let line = cmdline.join(&["root=/dev/vda".into()], 2);
        line.replace(" noxsave lapic=notscdeadline", "")
    }

    #[test]
    fn boot_args_replace_the_built_in_ones_and_keep_those_for_init_last() {
        let machine = "pci=off root=/dev/vda \
            virtio_mmio.device=4K@0xd0000000:5 virtio_mmio.device=4K@0xd0001000:6";
        for (boot_args, expected) in [
            ("", "M"),
            (" a  é\r\n", "a  é M"),
            ("a -- b -- c", "a M -- b -- c"),
            ("-- b", "M -- b"),
            ("a\t--", "a M --"),
            ("a--b --c", "a--b --c M"),
            (r#"a="b -- c" -- d"#, r#"a="b -- c" M -- d"#),
        ] {
            assert_eq!(line(Some(boot_args), "").replace(machine, "M"), expected);
        }
        assert_eq!(line(Some("a -- b"), "c"), format!("a {machine} c -- b"));
    }

    #[test]
    fn only_a_kernel_that_needs_them_gets_the_old_chips_and_the_tscs_rate() {
        for (arguments, chipset, is_told_rate) in [
            ("", Chipset::Reduced, false),
            ("nopvspin no-kvmclock-vsyscall", Chipset::Reduced, false),
            ("maxcpus=1 a=noapic -- noapic nopv", Chipset::Reduced, false),
            ("quiet noapic", Chipset::Pc, false),
            ("maxcpus=0", Chipset::Pc, false),
            ("no-kvmclock", Chipset::Pc, true),
            ("a\t\"no_kvmclock\"", Chipset::Pc, true),
            ("nopv=1 -- a", Chipset::Pc, true),
        ] {
            for (boot_args, added) in [(Some(arguments.into()), ""), (None, arguments)] {
                let added = added.into();
                let cmdline = Cmdline {
                    boot_args,
                    added,
                    skipped_initcalls: vec!["slow", "idle"],
                };
                assert_eq!(cmdline.chipset(), chipset, "{arguments}");
                let line = with_tsc_rate(&cmdline.join(&[], 0), Some(7));
                assert_eq!(line.starts_with("tsc_early_khz=7 "), is_told_rate, "{line}");
            }
        }
    }

    #[test]
    fn the_users_list_of_initcalls_takes_the_place_of_the_built_in_one() {
        assert!(line(None, "quiet").contains(" initcall_blacklist=slow,idle "));
        assert!(!line(None, "initcall_blacklist=").contains("slow"));
        assert!(!line(Some("quiet"), "").contains("slow"));
    }

    #[test]
    fn added_arguments_override_all_others() {
        let line = line(None, "root=/dev/vdb -- x");
        assert!(line.starts_with("console=ttyS0 "), "{line}");
        assert!(
            line.ends_with(" root=/dev/vda root=/dev/vdb -- x"),
            "{line}"
        );
    }
}
