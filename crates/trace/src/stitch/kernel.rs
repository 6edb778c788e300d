//! Joins windows of kernel branches, which do not overlap.
//!
//! Linux restarts the LBR and the counter well before its interrupt handler ends, so the handler's own
//! branches fill the LBR. What is new in a window is what follows the `IRET` back to the previous
//! sample's address. The counter must then have counted just those branches, and the handler's.

use super::piece::Piece;
use crate::sample::{DEPTH, Sample, is_kernel};
use crate::trace::{Branch, Loss};

/// The kernel never runs through this many bytes of code without taking a branch.
const LONGEST_RUN: u64 = 1 << 14;

/// What this kernel's handler of sampling interrupts looks like.
#[derive(Clone, Debug)]
pub struct Handler {
    /// The addresses of the `IRET`s that end it.
    pub irets: Vec<u64>,
    /// How many of the handler's branches are counted between two samples. The first number holds
    /// after it has interrupted user mode, and the second after kernel mode.
    pub overheads: [i64; 2],
    /// How many more it takes when it interrupts one address twice in a row, which Linux checks for.
    pub repeat: i64,
}

impl Handler {
    fn overhead(&self, previous: &Sample, sample: &Sample) -> i64 {
        let repeat = if sample.ip == previous.ip {
            self.repeat
        } else {
            0
        };
        self.overheads[usize::from(is_kernel(previous.ip))] + repeat
    }
}

/// Returns the records of `sample` since the handler returned to `previous`, if the window goes back
/// that far.
pub fn resumed<'a>(irets: &[u64], previous: &Sample, sample: &'a Sample) -> Option<&'a [Branch]> {
    let is_return = |branch: &Branch| irets.contains(&branch.from) && branch.to == previous.ip;
    let iret = sample.window.iter().position(is_return)?;
    sample
        .disturbance
        .is_none()
        .then(|| &sample.window[iret + 1..])
}

/// Returns how many branches were counted between two samples but are not among the `new` records.
/// Returns `None` if the code cannot have run straight from the last record to the second sample.
pub fn overhead(irets: &[u64], previous: &Sample, sample: &Sample, new: &[Branch]) -> Option<i64> {
    let is_near =
        |it: &&Branch| is_kernel(it.from) == is_kernel(it.to) && !irets.contains(&it.from);
    let near = new.iter().filter(is_near).count() as u64;
    let last = new.last().map_or(previous.ip, |branch| branch.to);
    // Linux's test for a nested NMI takes one more branch for code that lies below the NMI's own.
    let is_below = is_kernel(sample.ip) && irets.iter().any(|&iret| sample.ip < iret);
    let known = near + u64::from(is_below);
    let overhead = sample.count.checked_sub(previous.count + known)?;
    runs_into(last, sample.ip).then_some(overhead.cast_signed())
}

fn runs_into(start: u64, end: u64) -> bool {
    end.wrapping_sub(start) < LONGEST_RUN
}

/// Whether code at `start` can take these branches and no others between them.
fn is_a_path(start: u64, branches: &[Branch]) -> bool {
    let follow = |at, branch: &Branch| runs_into(at, branch.from).then_some(branch.to);
    branches.iter().try_fold(start, follow).is_some()
}

pub fn stitch(samples: &[Sample], handler: &Handler) -> Vec<Piece> {
    let mut pieces = Vec::from_iter(samples.first().map(|first| Piece::Seen(first.ip)));
    // An interrupt of kernel code is recorded like a near branch but not counted, so it could hide the
    // loss of one. Its `IRET` gives that away, by matching no interrupt that was noticed.
    let mut interrupts = Vec::new();
    for [previous, sample] in samples.array_windows() {
        let Some(new) = resumed(&handler.irets, previous, sample) else {
            pieces.push(Piece::Gap(sample.disturbance.unwrap_or(Loss::Wrapped)));
            pieces.push(Piece::Seen(sample.ip));
            continue;
        };
        // The `IRET` may be an older one to the same address, if the LBR froze within the handler.
        if !is_a_path(previous.ip, new) {
            pieces.extend([Piece::Gap(Loss::Ambiguous), Piece::Seen(sample.ip)]);
            continue;
        }
        let usual = handler.overhead(previous, sample);
        let loss = match overhead(&handler.irets, previous, sample, new) {
            // This is the trampoline. If the window has the system call's end, the gap is cut off.
            _ if !is_kernel(sample.ip) => Some(Loss::Skid),
            Some(overhead) if overhead == usual => None,
            Some(overhead) if overhead + 1 == usual => {
                interrupts.push(pieces.len());
                None
            }
            Some(overhead) if overhead < usual => Some(Loss::Ambiguous),
            _ => Some(Loss::Skid),
        };

        for &branch in new {
            let ends_interrupt = handler.irets.contains(&branch.from) && is_kernel(branch.to);
            if ends_interrupt && interrupts.is_empty() {
                pieces.push(Piece::Gap(Loss::Ambiguous));
            }
            pieces.push(Piece::Branch(branch));
            if ends_interrupt {
                end_interrupt(&mut pieces, &mut interrupts, branch.to);
            }
        }
        pieces.extend(loss.map(Piece::Gap));
        pieces.push(Piece::Seen(sample.ip));
    }
    pieces
}

/// Marks the branches of the interrupt that has just returned to `address`. `interrupts` says where in
/// `pieces` the windows start in which one began.
fn end_interrupt(pieces: &mut [Piece], interrupts: &mut Vec<usize>, address: u64) {
    let is_entry = |piece: &Piece| matches!(piece, Piece::Branch(it) if it.from == address && !it.in_interrupt);
    let found = interrupts
        .iter()
        .enumerate()
        .rev()
        .find_map(|(index, &start)| {
            let window = &pieces[start..pieces.len().min(start + DEPTH)];
            Some((index, start + window.iter().rposition(is_entry)?))
        });
    let Some((index, entry)) = found else {
        // A fault may return to its fix-up code instead.
        interrupts.pop();
        return;
    };
    interrupts.remove(index);
    for piece in &mut pieces[entry..] {
        if let Piece::Branch(branch) = piece {
            branch.in_interrupt = true;
        }
    }
}
