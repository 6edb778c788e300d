//! On-demand passthrough for the length of a scope.

use core::arch::asm;
use core::fmt;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use crate::cpuid;
use crate::hypercall::{START, STOP};

static GUARDS: Holders = Holders(AtomicUsize::new(0));

/// Keeps on-demand NMI passthrough on, for every vCPU, until it is dropped.
///
/// A program's guards may nest and overlap, on any threads. Passthrough ends when the last one is
/// dropped.
///
/// The whole VM has only one switch. Another program, or a forked child, can therefore turn
/// passthrough off early, and a program that dies while it holds a guard leaves it on. No PMI is
/// lost in either case.
///
/// With [`Policy::Always`](crate::Policy::Always), starting a guard succeeds and has no effect.
#[derive(Debug)]
#[must_use = "passthrough ends when the guard is dropped"]
pub struct Guard(());

/// Why [`Guard::start`] failed. Sampling still works, but each PMI costs a VM exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unavailable {
    /// The program runs on bare metal, or under another hypervisor.
    NoKvm,
    /// The program runs in a KVM guest that was not given NMI passthrough.
    NotEnabled,
}

impl Guard {
    /// Turns passthrough on. This works in user and kernel mode, takes no lock, and costs a few VM
    /// exits.
    pub fn start() -> Result<Self, Unavailable> {
        if !cpuid::is_kvm_guest() {
            return Err(Unavailable::NoKvm);
        }
        // On AMD, KVM would try to rewrite the VMCALL in read-only text. Under TDX it raises #VE.
        if !cpuid::is_intel() || cpuid::is_tdx_guest() {
            return Err(Unavailable::NotEnabled);
        }
        GUARDS.0.fetch_add(1, SeqCst);
        let guard = Self(());
        if guard.switch(true) {
            Ok(guard)
        } else {
            Err(Unavailable::NotEnabled)
        }
    }

    /// Returns whether KVM agreed.
    fn switch(&self, on: bool) -> bool {
        let result: u64;
        // SAFETY: a guard exists only in an ordinary KVM guest on Intel, where VMCALL does not
        // fault. These two calls take no arguments, and change only RAX.
        unsafe {
            asm!("vmcall", inout("rax") if on { START } else { STOP } => result, options(nostack));
        }
        result == 0
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        GUARDS.leave(|on| _ = self.switch(on));
    }
}

/// The number of live guards. Each adds itself to the count before it turns passthrough on.
struct Holders(AtomicUsize);

impl Holders {
    /// The last guard to be dropped turns passthrough off, and can race with a new guard that has
    /// just turned it on. A lock could deadlock in a signal handler, so this checks the count again
    /// afterwards and corrects the switch.
    fn leave(&self, mut switch: impl FnMut(bool)) {
        self.0.fetch_sub(1, SeqCst);
        let mut is_on = true;
        while is_on != (self.0.load(SeqCst) > 0) {
            is_on = !is_on;
            switch(is_on);
        }
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self {
            Self::NoKvm => "this is not a KVM guest",
            Self::NotEnabled => "this VM was not given NMI passthrough",
        };
        write!(
            formatter,
            "{cause}; run the program with `tallyvm run --nmi-passthrough=on-demand`"
        )
    }
}

impl core::error::Error for Unavailable {}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Plays `script` against one holder's leaving. Before each of its hypercalls takes effect,
    /// other holders come (`+`) and go (`-`) as the next word says. Returns the switch's last state.
    fn leave_among(script: &str) -> bool {
        let holders = Holders(AtomicUsize::new(1));
        let is_on = Cell::new(true);
        let mut words = script.split(' ');
        holders.leave(|on| {
            for step in words.next().unwrap_or_default().chars() {
                if step == '+' {
                    holders.0.fetch_add(1, SeqCst);
                    is_on.set(true);
                } else {
                    holders.leave(|on| is_on.set(on));
                }
            }
            is_on.set(on);
        });
        assert_eq!(words.next(), None, "{script}");
        is_on.get()
    }

    #[test]
    fn the_switch_ends_up_on_only_if_a_holder_remains() {
        for script in ["", "+-", "+ -", "++ --", "+ - + -"] {
            assert!(!leave_among(script), "{script}");
        }
        for script in ["+", "++-", "++ -", "+ -+", "+ - +"] {
            assert!(leave_among(script), "{script}");
        }
    }
}
