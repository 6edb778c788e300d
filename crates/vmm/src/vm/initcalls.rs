//! The steps of a distribution kernel's boot that a guest can do without.
//!
//! Linux ignores a name that it does not have, so one list serves every version.

use std::path::Path;

use tallyvm_bundle::is_named_like_perf;

use crate::config::ConfigBuilder;

const NEVER_NEEDED: [&str; 4] = [
    // It looks up each traceable function's name, to hide a few stubs from ftrace's list.
    "ftrace_check_for_weak_functions",
    // These fill /sys/kernel/slab. The second is the older name.
    "slab_late_init",
    "slab_sysfs_init",
    // A self-test that ignores `cryptomgr.notests`.
    "crypto_kdf108_init",
];

/// It loads the keys for modules' signatures. Without them no signature is computed.
const KEYS: &str = "load_system_certificate_list";
/// Parts of the kernel arguments that can make signatures compulsory.
const ASKING_FOR_KEYS: [&str; 4] = ["sig_enforce", "sig-enforce", "lockdown", "ima_"];

/// It puts the values of enums in the formats of tracepoints, by which perf prints their fields.
const TRACEPOINT_FORMATS: &str = "trace_eval_init";

/// Those that some guest of a kernel can skip.
pub fn spare(needs_keys: bool) -> Vec<&'static str> {
    let mut names = NEVER_NEEDED.to_vec();
    names.push(TRACEPOINT_FORMATS);
    names.extend((!needs_keys).then_some(KEYS));
    names
}

/// Those that this guest skips.
pub fn skipped(config: &ConfigBuilder) -> Vec<&'static str> {
    let is_needed = |name| match name {
        KEYS => ASKING_FOR_KEYS.iter().any(|it| config.cmdline.contains(it)),
        TRACEPOINT_FORMATS => may_have_perf(config),
        _ => false,
    };
    let spare = config.spare_initcalls.iter().copied();
    spare.filter(|&name| !is_needed(name)).collect()
}

fn may_have_perf(config: &ConfigBuilder) -> bool {
    let has_unknown_files = config.initrd.is_some() || !config.machine.drives.is_empty();
    let mut programs = config.programs.iter().map(Path::new);
    has_unknown_files
        || programs.any(is_named_like_perf)
        || config.files.iter().any(|path| is_named_like_perf(path))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Drive;

    fn guest(needs_keys: bool) -> ConfigBuilder {
        let mut config = ConfigBuilder::new("vmlinux".into()).program("true");
        config.spare_initcalls = spare(needs_keys);
        config
    }

    #[test]
    fn a_guest_that_may_have_perf_keeps_the_formats_of_tracepoints() {
        assert!(skipped(&guest(true)).contains(&TRACEPOINT_FORMATS));
        for config in [
            guest(true).program("perf"),
            guest(true).file("/usr/bin/perf_6.1"),
            guest(true).initrd("initrd"),
            guest(true).drive(Drive::new("a", "a")),
        ] {
            assert_eq!(skipped(&config), NEVER_NEEDED);
        }
    }

    #[test]
    fn a_guest_that_may_enforce_signatures_keeps_its_keys() {
        assert!(skipped(&guest(false)).contains(&KEYS));
        for config in [
            guest(true),
            guest(false).cmdline("module.sig_enforce=1"),
            guest(false).cmdline("quiet lockdown=integrity"),
        ] {
            assert!(!skipped(&config).contains(&KEYS));
        }
    }
}
