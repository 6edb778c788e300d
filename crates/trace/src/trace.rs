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
    /// The core cycles since the previous branch that the processor recorded. That branch may have
    /// been part of the tracer's own interrupt.
    pub cycles: u16,
    /// Whether the processor mispredicted it.
    pub mispredicted: bool,
    /// Whether the branch belongs to an interrupt or fault that came during a system call. That covers
    /// every branch from the handler's entry to its `IRET`.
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
    /// The code took more branches after the LBR froze and before it was read.
    Skid,
    /// Two readings of the LBR cannot be joined for certain.
    Ambiguous,
    /// The thread left its CPU, and Linux clears the LBR when that happens.
    ContextSwitch,
    /// perf paused the sampling because samples came too quickly.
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
    /// Why the branches are missing. If there were several causes, this is the first.
    pub cause: Loss,
}

/// The taken branches of one function call or system call, in order.
///
/// It displays as a line for each branch and gap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    pub(crate) scope: Scope,
    pub(crate) branches: Vec<Branch>,
    /// These are sorted by position, and no two have the same one.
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

    /// Returns whether this is the trace of a function or of a system call.
    pub fn scope(&self) -> Scope {
        self.scope
    }

    /// Returns every branch that was taken. If any may be missing, returns the first gap instead.
    pub fn complete(&self) -> Result<&[Branch], Gap> {
        match self.gaps.first() {
            None => Ok(&self.branches),
            Some(gap) => Err(*gap),
        }
    }

    /// Returns the branches that were recorded. Each directly followed the one before it, unless a
    /// gap lies between them.
    pub fn recorded(&self) -> &[Branch] {
        &self.branches
    }

    /// Returns the gaps, in order.
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }
}

impl fmt::Display for Branch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            from, to, cycles, ..
        } = *self;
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
