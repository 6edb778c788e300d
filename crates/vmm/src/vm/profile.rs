//! Names a profile's functions from the guest's files.

use tallyvm_perf::Stacks;

use super::machine::Vm;
use crate::client::Profile;
use crate::error::{Error, Result};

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
        self.0.stacks(|path| match vm.read_file(path) {
            Err(Error::GuestFile { .. }) => Ok(Vec::new()),
            result => result,
        })
    }
}
