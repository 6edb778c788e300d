//! The kernel's command line.

use std::iter::successors;

use super::kernel::Kernel;
use super::{cpuid, layout};
use crate::devices::virtio::Slot;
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

/// The user's part of the command line.
#[derive(Clone, Debug, Default)]
pub struct Cmdline {
    /// In place of the built-in arguments. The machine's own follow, and override them.
    pub boot_args: Option<String>,
    /// After all other arguments for the kernel.
    pub added: String,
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
        if line.len() > kernel.max_cmdline {
            return Err(Error::Config(format!(
                "the kernel command line is too long; shorten it by {} bytes",
                line.len() - kernel.max_cmdline
            )));
        }
        Ok(line)
    }

    fn join(&self, machine: &[String], virtio_count: usize) -> String {
        let (mut parts, devices, for_init) = match &self.boot_args {
            None => (BUILT_IN.to_vec(), Vec::new(), ""),
            Some(arguments) => {
                let (for_kernel, for_init) = split_before_init(arguments);
                (vec![for_kernel], virtio_devices(virtio_count), for_init)
            }
        };
        parts.push("pci=off");
        if cpuid::host_is_qemu_tcg() {
            // Without these, a guest of QEMU's emulated SVM panics or stalls at random.
            parts.push("noxsave lapic=notscdeadline");
        }
        parts.extend(machine.iter().chain(&devices).map(String::as_str));
        parts.extend([&self.added, for_init]);
        let parts = parts.into_iter().map(str::trim_ascii);
        Vec::from_iter(parts.filter(|part| !part.is_empty())).join(" ")
    }
}

/// How a kernel without ACPI, as some that were made for Firecracker are, finds the devices.
fn virtio_devices(count: usize) -> Vec<String> {
    let size = layout::VIRTIO_SIZE >> 10;
    successors(Some(Slot::FIRST), |slot| Some(slot.next()))
        .take(count)
        .map(|Slot { address, irq }| format!("virtio_mmio.device={size}K@{address:#x}:{irq}"))
        .collect()
}

/// Linux gives init whatever follows the first word `--` that is not within quotes.
fn split_before_init(arguments: &str) -> (&str, &str) {
    let (mut offset, mut is_quoted) = (0, false);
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
    fn added_arguments_override_all_others() {
        let line = line(None, "root=/dev/vdb -- x");
        assert!(line.starts_with("console=ttyS0 "), "{line}");
        assert!(
            line.ends_with(" root=/dev/vda root=/dev/vdb -- x"),
            "{line}"
        );
    }
}
