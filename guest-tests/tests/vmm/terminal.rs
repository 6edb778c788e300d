//! The user's terminal is lent to the guest, and comes back as it was.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios;
use tallyvm_guest_tests::on_host;

use crate::amd;
use crate::shell::make_initrd;

struct Session {
    keyboard_and_screen: File,
    terminal: OwnedFd,
    settings: String,
    tallyvm: Child,
}

fn settings(terminal: &OwnedFd) -> String {
    format!("{:?}", termios::tcgetattr(terminal).unwrap())
}

impl Session {
    fn start(arguments: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let controller = pty::openpt(flags).unwrap();
        pty::unlockpt(&controller).unwrap();
        let terminal = pty::ioctl_tiocgptpeer(&controller, flags).unwrap();
        let stream = || terminal.try_clone().unwrap();
        let mut command = Command::new("tallyvm");
        command.args(["run", "--initrd", "initrd"]).args(arguments);
        command.stdin(stream()).stdout(stream()).stderr(stream());
        let take_terminal = || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(std::io::stdin())?)
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(take_terminal) };
        Self {
            keyboard_and_screen: controller.into(),
            settings: settings(&terminal),
            tallyvm: command.spawn().unwrap(),
            terminal,
        }
    }

    fn connected(arguments: &[&str]) -> Self {
        let mut session = Self::start(arguments);
        session.expect("Ctrl-] quits");
        assert_ne!(settings(&session.terminal), session.settings);
        session
    }

    fn expect(&mut self, text: &str) {
        let (mut screen, mut byte) = (Vec::new(), [0]);
        while !screen.ends_with(text.as_bytes()) {
            self.keyboard_and_screen.read_exact(&mut byte).unwrap();
            screen.extend(byte);
        }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard_and_screen.write_all(keys.as_bytes()).unwrap();
    }

    fn end(mut self) -> ExitStatus {
        let status = self.tallyvm.wait().unwrap();
        assert_eq!(settings(&self.terminal), self.settings);
        status
    }
}

#[test]
fn the_terminal_is_restored_however_tallyvm_ends() {
    on_host(amd(), || {
        make_initrd();
        let mut session = Session::connected(&[]);
        session.expect("# ");
        // Ctrl-C is the guest's: it makes the shell drop the line.
        session.press("exit\x03");
        session.expect("# ");
        session.press("poweroff -f\r");
        assert_eq!(session.end().code(), Some(0));

        let mut session = Session::connected(&[]);
        session.press("\x1d");
        assert_eq!(session.end().signal(), Some(libc::SIGINT));

        for signal in [
            Signal::TERM,
            Signal::HUP,
            Signal::QUIT,
            Signal::ABORT,
            Signal::USR1,
        ] {
            let session = Session::connected(&[]);
            rustix::process::kill_process(Pid::from_child(&session.tallyvm), signal).unwrap();
            assert_eq!(session.end().signal(), Some(signal.as_raw()));
        }

        let mut session = Session::connected(&["--cmdline", "rdinit=/absent"]);
        session.expect("kernel panicked");
        assert_eq!(session.end().code(), Some(125));
        assert_eq!(
            Session::connected(&["--timeout", "1"]).end().code(),
            Some(124)
        );
        assert_eq!(Session::start(&["--pmu"]).end().code(), Some(125));
    });
}
