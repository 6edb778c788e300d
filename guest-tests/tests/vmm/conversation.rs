//! Talking with a guest whose program is a shell.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;
use std::thread;

use tallyvm::{Command, Vm};

pub struct Shell(PipeWriter, BufReader<PipeReader>);

impl Shell {
    /// Runs the machine's `sh` for as long as `talk` does.
    pub fn talk(vm: &Vm, talk: impl FnOnce(&mut Self)) {
        let (input, keyboard) = io::pipe().unwrap();
        let (screen, output) = io::pipe().unwrap();
        let sh = Command::new("sh").merge_stderr(true);
        thread::scope(|scope| {
            let running = scope.spawn(|| vm.stream(&sh, Some(input.as_fd()), output, io::sink()));
            let mut shell = Self(keyboard, BufReader::new(screen));
            talk(&mut shell);
            writeln!(shell.0, "exit 3").unwrap();
            assert_eq!(running.join().unwrap().unwrap().status.code(), Some(3));
        });
    }

    /// Runs a command that prints one line.
    pub fn ask(&mut self, command: &str) -> String {
        println!("$ {command}");
        writeln!(self.0, "{command}").unwrap();
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        line.trim().into()
    }
}
