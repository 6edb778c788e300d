//! Says why a guest has stopped answering, from what its console shows.

use tallyvm_protocol::CONSOLE_PREFIX;

use crate::error::OUT_OF_MEMORY;
use crate::exit::Exit;

const PANIC: &str = "Kernel panic - not syncing: ";

/// How far a call had got.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Unanswered,
    Request,
    Program,
}

/// What is known of the machine.
pub struct Symptoms<'a> {
    pub stage: Stage,
    pub exit: Option<Exit>,
    pub is_paused: bool,
    pub console: &'a str,
}

impl Symptoms<'_> {
    /// The rest of a sentence that has begun with what the guest did.
    pub fn explain(&self) -> String {
        let when = match self.stage {
            Stage::Unanswered => "before its agent answered",
            Stage::Request => "before its agent had finished",
            Stage::Program => "before the program had finished",
        };
        if self.is_paused {
            return format!("{when}: it is paused; resume it first");
        }
        if let Some(complaint) = self.agents_complaint() {
            return format!("{when}: {complaint}");
        }
        let cause = match self.panic_reason() {
            Some(reason) if reason.contains("memory") => return format!("{when}: {OUT_OF_MEMORY}"),
            Some(reason) if reason.contains("root fs") || reason.contains("No working init") => {
                format!(": {reason}; to run a program, the kernel needs CONFIG_BLK_DEV_INITRD")
            }
            Some(reason) => format!(": {reason}"),
            None if self.may_lack_options() => {
                "; if the kernel is new to you, check that it has CONFIG_ACPI, CONFIG_KVM_GUEST \
                 and CONFIG_SERIAL_8250_CONSOLE, without which it cannot say what is wrong"
                    .into()
            }
            None => String::new(),
        };
        match self.console {
            "" => format!("{when}{cause}"),
            lines => format!("{when}{cause}. The console's last lines:\n{lines}"),
        }
    }

    /// An agent that fails at boot powers off, and the kernel then has the last word.
    fn agents_complaint(&self) -> Option<&str> {
        let recent = match self.stage {
            Stage::Unanswered if self.exit == Some(Exit::PowerOff) => usize::MAX,
            _ => 1,
        };
        let mut lines = self.console.lines().rev().take(recent);
        lines.find_map(|line| Some(line.split_once(CONSOLE_PREFIX)?.1))
    }

    fn panic_reason(&self) -> Option<&str> {
        let mut lines = self.console.lines();
        lines.find_map(|line| Some(line.split_once(PANIC)?.1.trim_end_matches('.')))
    }

    fn may_lack_options(&self) -> bool {
        self.stage == Stage::Unanswered
            && self.exit != Some(Exit::Stopped)
            && self.console.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_boot(exit: Option<Exit>, is_paused: bool, console: &str) -> String {
        let symptoms = Symptoms {
            stage: Stage::Unanswered,
            exit,
            is_paused,
            console,
        };
        let text = symptoms.explain();
        text.strip_prefix("before its agent answered")
            .unwrap()
            .into()
    }

    #[test]
    fn the_real_cause_comes_first_and_the_kernels_options_only_when_they_fit() {
        let complaint = "tallyvm-agent: cannot mount the root disk\n[0.1] reboot: Power down";
        assert_eq!(
            at_boot(Some(Exit::PowerOff), false, complaint),
            ": cannot mount the root disk"
        );
        let panic = |reason| at_boot(Some(Exit::Panic), false, &format!("[0.1] {PANIC}{reason}"));
        assert_eq!(
            panic("System is deadlocked on memory"),
            format!(": {OUT_OF_MEMORY}")
        );
        assert!(panic("Fatal exception").starts_with(": Fatal exception. The console's last"));
        assert!(panic("VFS: Unable to mount root fs").contains("CONFIG_BLK_DEV_INITRD"));
        assert_eq!(at_boot(None, true, ""), ": it is paused; resume it first");
        assert_eq!(at_boot(Some(Exit::Stopped), false, ""), "");
        assert!(at_boot(None, false, "").contains("CONFIG_ACPI"));
    }
}
