//! What a VMM tells an observer.

/// The guest's physical memory. The guest may change it at any moment.
pub trait Memory {
    /// Fills `bytes` from `address` on. Returns false if there is no memory there.
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool;

    /// Reads a little-endian word. Each system call takes some, so this is worth making quick.
    fn read_word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        let is_there = self.read(address, &mut bytes);
        is_there.then(|| u64::from_le_bytes(bytes))
    }
}

/// One look at a vCPU.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// Who was running. It is `None` if the vCPU was not in 64-bit mode.
    pub registers: Option<Registers>,
    /// What it was doing.
    pub activity: Activity,
}

/// The registers that tell one thread from another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    /// CR3, as it is.
    pub cr3: u64,
    /// Whether CR4 selects five levels of page tables.
    pub has_five_levels: bool,
    /// The base of the FS segment.
    pub fs_base: u64,
    /// RSP.
    pub stack_pointer: u64,
}

/// What a vCPU was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// It had just executed `SYSCALL`, and nothing since.
    Syscall {
        /// RAX.
        number: u64,
        /// RDI, RSI, RDX, R10, R8 and R9.
        arguments: [u64; 6],
    },
    /// A sample found it in ring 3.
    User,
    /// A sample found it in another ring.
    Kernel {
        /// RIP.
        address: u64,
    },
    /// A sample found it halted.
    Idle,
}
