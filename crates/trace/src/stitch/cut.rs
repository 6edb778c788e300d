//! Cuts the target's trace out of a whole run.

use super::piece::Piece;
use crate::trace::{Branch, Loss, Scope, Trace};
use crate::trampoline::Landmarks;

/// Keeps the target's pieces and drops the trampoline's. `ending` is the loss, if any, that followed
/// the last sample.
pub fn cut(
    scope: Scope,
    pieces: &[Piece],
    landmarks: &Landmarks,
    ending: Option<Loss>,
    capacity: usize,
) -> Trace {
    let Landmarks { lead_in, lead_out } = landmarks;
    let is_in_lead_in = |piece: &Piece| piece.address().is_some_and(|at| lead_in.contains(&at));
    let is_entry = |piece: &Piece| matches!(piece, Piece::Branch(it) if it.from == lead_in.end);
    let first_loss = |pieces: &[Piece]| {
        pieces.iter().find_map(|piece| match piece {
            Piece::Gap(cause) => Some(*cause),
            _ => None,
        })
    };

    let mut trace = Trace::new(scope);
    let own = if let Some(entry) = pieces.iter().position(is_entry) {
        &pieces[entry..]
    } else {
        let after = pieces.iter().rposition(is_in_lead_in);
        let rest = after.map_or(&[][..], |last| &pieces[last + 1..]);
        trace.push_gap(first_loss(rest).or(ending).unwrap_or(Loss::Wrapped));
        rest
    };
    for piece in own {
        match *piece {
            Piece::Gap(cause) => trace.push_gap(cause),
            Piece::Seen(at) | Piece::Branch(Branch { from: at, .. }) if lead_out.contains(&at) => {
                // The return is missing. If its loss was noticed, that cause stands.
                trace.push_gap(Loss::Ambiguous);
                return trace;
            }
            Piece::Seen(_) => {}
            Piece::Branch(_) if trace.branches.len() == capacity => {
                trace.push_gap(Loss::BufferFull);
                return trace;
            }
            Piece::Branch(branch) => {
                trace.branches.push(branch);
                if branch.to == lead_out.start {
                    return trace;
                }
            }
        }
    }
    trace.push_gap(ending.unwrap_or(Loss::Wrapped));
    trace
}
