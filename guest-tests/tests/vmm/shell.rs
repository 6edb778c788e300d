//! Runs commands as a user would type them.

use std::process::Command;

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn sh(script: &str) -> Ran {
    Ran::of(Command::new("sh").args(["-c", script]))
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    #[track_caller]
    pub fn gives(&self, code: i32, stdout: &str, stderr: &str) {
        let actual = (self.code, &*self.stdout, &*self.stderr);
        assert_eq!(actual, (Some(code), stdout, stderr));
    }

    /// It succeeded without complaint. Returns its output.
    #[track_caller]
    pub fn output(self) -> String {
        assert!(self.code == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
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

/// Makes `initrd`, a gzipped BusyBox whose init says "guest is up" and then runs a shell.
pub fn make_initrd() {
    sh(r#"set -e
        mkdir -p root/bin root/proc
        cp "$(which busybox)" root/bin
        for tool in sh mount poweroff reboot; do ln -s busybox root/bin/$tool; done
        printf '#!/bin/sh\nmount -t proc proc /proc\necho guest is up\nexec sh\n' > root/init
        chmod +x root/init
        cd root
        find . | busybox cpio -o -H newc 2> /dev/null | gzip -1 > ../initrd"#)
    .output();
}
