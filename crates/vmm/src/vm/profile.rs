//! Names a profile's functions from the guest's files.

use std::io::{self, Write};

use super::machine::Vm;
use crate::client::Profile;
use crate::error::{Error, Result};

/// A profile's call stacks, by the names of their functions. [`Profile::stacks`] makes them.
#[derive(Clone, Debug, Default)]
pub struct Stacks(tallyvm_perf::Stacks);

impl Profile {
    /// Names the functions, from the files of the guest that was sampled, which must still run.
    /// A function without a symbol gets its file's name in brackets, and a stack that was cut
    /// starts with `[truncated]`.
    ///
    /// ```no_run
    /// # use tallyvm::{Command, Sampling};
    /// # fn example(vm: &tallyvm::Vm) -> Result<(), Box<dyn std::error::Error>> {
    /// let output = vm.run(&Command::new("work").sample(Sampling::new("cycles")))?;
    /// let stacks = output.profile.ok_or("no profile")?.stacks(vm)?;
    /// stacks.write_flame_graph("work", std::fs::File::create("work.svg")?)?;
    /// # Ok(()) }
    /// ```
    pub fn stacks(&self, vm: &Vm) -> Result<Stacks> {
        let stacks = self.0.stacks(|path| match vm.read_file(path) {
            Err(Error::GuestFile { .. }) => Ok(Vec::new()),
            result => result,
        });
        stacks.map(Stacks)
    }
}

impl Stacks {
    /// Each stack, from the program's name to the innermost function, with the events counted there.
    pub fn iter(&self) -> impl Iterator<Item = (Vec<&str>, u64)> {
        self.0.iter()
    }

    /// Writes a line for each stack, in the folded form that speedscope and flame graph tools read.
    pub fn write_folded(&self, to: impl Write) -> io::Result<()> {
        self.0.write_folded(to)
    }

    /// Writes a flame graph as an SVG file, which can be zoomed and searched in a browser.
    /// If samples are missing, its subtitle says so. It fails if there is no stack.
    pub fn write_flame_graph(&self, title: &str, to: impl Write) -> io::Result<()> {
        self.0.write_flame_graph(title, to)
    }
}
