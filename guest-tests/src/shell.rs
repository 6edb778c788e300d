//! Runs commands as a user would type them.

use std::process::Command;

/// What became of a command.
#[derive(Debug)]
pub struct Ran {
    /// The exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// Runs a shell script to its end.
pub fn sh(script: &str) -> Ran {
    Ran::of(Command::new("sh").args(["-c", script]))
}

impl Ran {
    /// Runs `command` to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// It exited with `code`, and wrote exactly this.
    #[track_caller]
    pub fn gives(&self, code: i32, stdout: &str, stderr: &str) {
        let actual = (self.code, &*self.stdout, &*self.stderr);
        assert_eq!(actual, (Some(code), stdout, stderr));
    }

    /// It succeeded, whatever it wrote to standard error. Returns its output.
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert!(self.code == Some(0), "{self:#?}");
        self.stdout
    }

    /// It succeeded without complaint. Returns its output.
    #[track_caller]
    pub fn output(self) -> String {
        assert!(self.code == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
    }

    /// One of the counts that `tallyvm run --stats` printed, summed over the vCPUs.
    #[track_caller]
    pub fn statistic(&self, name: &str) -> u64 {
        let words = self.stderr.split_whitespace();
        let counts = words.filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let sum = counts
            .map(|count| count.parse().unwrap())
            .reduce(u64::saturating_add);
        sum.unwrap_or_else(|| panic!("no {name}: {self:#?}"))
    }

    /// It exited with `code` and one message of tallyvm's, which has all of `words`.
    #[track_caller]
    pub fn says(self, code: i32, words: &[&str]) -> Self {
        assert!(
            self.code == Some(code)
                && self.stderr.starts_with("tallyvm: ")
                && self.stderr.matches("tallyvm: ").count() == 1
                && words.iter().all(|words| self.stderr.contains(words)),
            "expected {code} and {words:?}: {self:#?}"
        );
        self
    }
}
