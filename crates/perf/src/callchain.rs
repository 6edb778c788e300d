//! The frames of a sample's call chain.

use linux_perf_event_reader::RawDataU64;
use perf_event_open_sys::bindings as perf;

/// A list of addresses, with markers that say in which context the following ones ran.
#[derive(Clone, Copy)]
pub struct Callchain<'a>(pub RawDataU64<'a>);

#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    Kernel,
    User,
    Other,
}

#[cfg_attr(not(feature = "flame-graph"), allow(dead_code))]
pub struct Frame {
    pub context: Context,
    /// For a caller this is one less than the return address, so that it lies within the call.
    pub address: u64,
}

impl Callchain<'_> {
    /// Returns the frames, innermost first.
    pub fn frames(self) -> impl Iterator<Item = Frame> {
        let mut context = Context::Other;
        let mut is_caller = false;
        (0..self.0.len()).filter_map(move |index| {
            let entry = self.0.get(index)?;
            // No marker follows the user's frames, but a wrong frame pointer can look like one.
            if entry >= perf::PERF_CONTEXT_MAX && context != Context::User {
                context = match entry {
                    perf::PERF_CONTEXT_KERNEL => Context::Kernel,
                    perf::PERF_CONTEXT_USER => Context::User,
                    _ => Context::Other,
                };
                is_caller = false;
                return None;
            }
            let address = entry.saturating_sub(is_caller.into());
            is_caller = true;
            Some(Frame { context, address })
        })
    }
}
