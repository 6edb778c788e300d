//! Reading the simulated host's kernel log for signs of trouble.

use anyhow::{Result, bail};

const PANIC: &str = "Kernel panic";
const COMPLAINTS: &[&str] = &[
    "WARNING:",
    "BUG:",
    "kernel BUG at",
    "Oops",
    PANIC,
    "unchecked MSR access",
    "NMI received for unknown reason",
    "hard LOCKUP",
    "detected stall",
    "Initramfs unpacking failed",
    // Lockdep gives up, and would miss whatever comes later.
    "trying to register non-static key",
    "turning off the locking correctness validator",
    "Disabling lock debugging",
];

/// Whether the kernel panicked.
pub fn has_panic(log: &str) -> bool {
    log.contains(PANIC)
}

/// Fails if the kernel complained in a line that has none of the `expected` texts.
pub fn check_no_other_complaint(log: &str, expected: &[String]) -> Result<()> {
    let is_unexpected = |line: &&str| {
        COMPLAINTS.iter().any(|complaint| line.contains(complaint))
            && !expected.iter().any(|text| line.contains(text))
    };
    let report: Vec<_> = log
        .lines()
        .skip_while(|line| !is_unexpected(line))
        .take(40)
        .collect();
    if !report.is_empty() {
        bail!("the host's kernel complained:\n{}", report.join("\n"));
    }
    Ok(())
}

/// Fails unless the kernel said each of the `expected` texts.
pub fn check_all_said(log: &str, expected: &[String]) -> Result<()> {
    let said = || log.lines().filter(|line| !line.contains("ommand line:"));
    match expected
        .iter()
        .find(|text| !said().any(|line| line.contains(*text)))
    {
        Some(text) => bail!("the host's kernel was expected to say {text:?}, and did not"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WARNING: &str = "[ 1.0] WARNING: arch/x86/kvm/pmu.c:1 at one+0x1/0x2, CPU#0: a/1\n";
    const MSR: &str = "[ 2.0] unchecked MSR access error: WRMSR to 0x38f\n";

    #[test]
    fn expecting_one_complaint_excuses_no_other() {
        let expected = ["at one+".to_owned()];
        check_no_other_complaint(WARNING, &expected).unwrap();
        let error = check_no_other_complaint(&[WARNING, MSR].concat(), &expected).unwrap_err();
        assert!(error.to_string().ends_with(MSR.trim_end()));
    }

    #[test]
    fn reports_of_the_debug_checks_are_complaints() {
        for line in [
            "WARNING: possible circular locking dependency detected",
            "WARNING: suspicious RCU usage",
            "[ BUG: Invalid wait context ]",
            "BUG: sleeping function called from invalid context at mm/slub.c:1",
            "BUG: using smp_processor_id() in preemptible [00000000] code: vcpu0/1",
            "INFO: trying to register non-static key.",
            "Disabling lock debugging due to kernel taint",
        ] {
            check_no_other_complaint(line, &[]).unwrap_err();
        }
    }

    #[test]
    fn expected_text_must_appear_outside_the_command_line() {
        let expected = ["pmu.c".to_owned()];
        check_all_said(WARNING, &expected).unwrap();
        check_all_said("[ 0.0] Kernel command line: pmu.c\n", &expected).unwrap_err();
    }
}
