//! Adds up a profile's samples by call stack.

use std::collections::BTreeMap;
use std::path::Path;

use super::processes::Processes;
use super::stacks::Stacks;
use super::symbolizer::{KALLSYMS, Symbolizer};
use crate::callchain::{Context, Frame};
use crate::profile::Profile;
use crate::records::RecordKind;

const UNKNOWN: &str = "[unknown]";
/// Stands for the callers that the kernel has left out.
const TRUNCATED: &str = "[truncated]";
/// The longest name that Linux gives a process, in bytes.
const TASK_COMM_LEN: usize = 16;
/// Keeps a flame graph's sums from overflowing. A real profile stays far below it.
const MAX_TOTAL_WEIGHT: u64 = 1 << 56;

impl Profile {
    /// Looks up the names of the sampled functions, and adds up the samples by call stack.
    ///
    /// `read_file` returns the contents of a file on the machine that was sampled: a program, a
    /// library or `/proc/kallsyms`. Its first error ends this call. To go on without a file's symbols,
    /// return no bytes instead.
    ///
    /// A function without a symbol is shown as its file's name in brackets. A stack that was cut has
    /// `[truncated]` in place of its outermost callers.
    pub fn stacks<E>(
        &self,
        mut read_file: impl FnMut(&Path) -> Result<Vec<u8>, E>,
    ) -> Result<Stacks, E> {
        let mut processes = Processes::default();
        let mut symbolizer = Symbolizer::default();
        let mut weights = BTreeMap::new();
        let mut weight_left = MAX_TOTAL_WEIGHT;
        for record in self.sorted_records() {
            processes.update(&record.kind);
            let RecordKind::Sample {
                pid,
                period,
                callchain,
            } = record.kind
            else {
                continue;
            };
            let mut frames = Vec::new();
            for Frame { context, address } in callchain.frames() {
                let location = match context {
                    Context::Kernel => Some((KALLSYMS, address)),
                    Context::User => processes.locate(pid, address),
                    Context::Other => None,
                };
                frames.push(match location {
                    Some((file, address)) => symbolizer.resolve(file, address, &mut read_file)?,
                    None => symbolizer.intern(UNKNOWN),
                });
            }
            if self.is_cut(callchain) {
                frames.push(symbolizer.intern(TRUNCATED));
            }
            let name = processes.name(pid).unwrap_or(UNKNOWN.as_bytes());
            let name = &name[..name.len().min(TASK_COMM_LEN)];
            frames.push(symbolizer.intern(&String::from_utf8_lossy(name)));
            frames.reverse();

            let weight = period.min(weight_left);
            weight_left -= weight;
            *weights.entry(frames).or_default() += weight;
        }
        Ok(Stacks {
            weights,
            warning: warning(self),
        })
    }
}

/// Says what the profile lacks. A flame graph shows this itself, because it is passed around without
/// the messages that came with it.
fn warning(profile: &Profile) -> Option<String> {
    let mut gaps = Vec::new();
    let lost = profile.lost();
    if lost > 0 {
        gaps.push(format!("{lost} samples were lost"));
    }
    if profile.throttles() > 0 {
        gaps.push("sampling was throttled".into());
    }
    let cut = profile.cut_stacks();
    if cut > 0 {
        gaps.push(format!("{cut} stacks were cut"));
    }
    if profile.is_truncated() {
        gaps.push("the recording was cut short".into());
    }
    if gaps.is_empty() {
        return None;
    }
    Some(format!("Incomplete: {}", gaps.join(", ")))
}
