//! What a trace holds.

use std::fmt;

/// The most branches that a trace can hold.
pub const MAX_BRANCHES: usize = 1 << 20;

/// A taken branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Branch {
    /// The address of the branch instruction.
    pub from: u64,
    /// The address at which execution went on.
    pub to: u64,
    /// Core cycles since the processor's previous record, which may be of the tracer's own interrupt.
    pub cycles: u16,
    /// Whether the processor mispredicted it.
    pub mispredicted: bool,
    /// Whether it belongs to an interrupt or fault that came during a system call, from the entry to the
    /// `IRET`.
    pub in_interrupt: bool,
}

/// What was traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// A function's branches in user mode, from the call to the return.
    Call,
    /// A system call's branches, from `SYSCALL` to the return to user mode.
    Syscall,
}

/// Why branches are, or may be, missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// The LBR wrapped before it was read.
    Wrapped,
    /// Branches were taken between the LBR's freezing and its being read.
    Skid,
    /// Two readings of the LBR cannot be joined for certain.
    Ambiguous,
    /// The thread left its CPU, at which Linux clears the LBR.
    ContextSwitch,
    /// perf paused the sampling, for being too frequent.
    Throttled,
    /// The tracer's buffer was full.
    BufferFull,
}

/// A place in a trace at which branches are, or may be, missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// How many of the trace's branches come before it.
    pub position: usize,
    /// The first cause, if there were several.
    pub cause: Loss,
}

/// The taken branches of one function call or system call, in order.
///
/// It displays as a line for each branch and gap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    pub(crate) scope: Scope,
    pub(crate) branches: Vec<Branch>,
    /// By position, with no two at the same one.
    pub(crate) gaps: Vec<Gap>,
}

impl Trace {
    pub(crate) fn new(scope: Scope) -> Self {
        Self {
            scope,
            branches: Vec::new(),
            gaps: Vec::new(),
        }
    }

    /// Notes a loss after the branches so far.
    pub(crate) fn push_gap(&mut self, cause: Loss) {
        let position = self.branches.len();
        if self.gaps.last().is_none_or(|gap| gap.position < position) {
            self.gaps.push(Gap { position, cause });
        }
    }

    /// What was traced.
    pub fn scope(&self) -> Scope {
        self.scope
    }

    /// Every branch that was taken, or else the first gap.
    pub fn complete(&self) -> Result<&[Branch], Gap> {
        match self.gaps.first() {
            None => Ok(&self.branches),
            Some(gap) => Err(*gap),
        }
    }

    /// The branches that were not lost. Neighbours are consecutive unless a gap lies between them.
    pub fn recorded(&self) -> &[Branch] {
        &self.branches
    }

    /// The gaps, in order.
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }
}

impl fmt::Display for Branch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (from, to, cycles) = (self.from, self.to, self.cycles);
        write!(out, "{from:#x} -> {to:#x} cycles={cycles}")?;
        if self.mispredicted {
            out.write_str(" mispredicted")?;
        }
        if self.in_interrupt {
            out.write_str(" in-interrupt")?;
        }
        Ok(())
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Wrapped => "the LBR wrapped before its interrupt arrived",
            Self::Skid => "the code ran on while the LBR was frozen",
            Self::Ambiguous => "two readings of the LBR cannot be joined for certain",
            Self::ContextSwitch => "the thread left its CPU; trace again, or give it a CPU alone",
            Self::Throttled => "perf throttled sampling; raise kernel.perf_event_max_sample_rate",
            Self::BufferFull => "the buffer was full; give the tracer more capacity",
        })
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { position, cause } = self;
        write!(out, "records lost after {position} branches: {cause}")
    }
}

impl std::error::Error for Gap {}

impl fmt::Display for Trace {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut gaps = self.gaps.iter().peekable();
        for (position, branch) in self.branches.iter().enumerate() {
            if let Some(gap) = gaps.next_if(|gap| gap.position == position) {
                writeln!(out, "{gap}")?;
            }
            writeln!(out, "{branch}")?;
        }
        gaps.try_for_each(|gap| writeln!(out, "{gap}"))
    }
}
