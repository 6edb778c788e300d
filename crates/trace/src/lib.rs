//! Traces every taken branch of a function or system call with Intel's last branch records (LBR).
//!
//! Take a trace in a guest that `tallyvm run --pmu-passthrough --pmu-lbr` started. A stock guest
//! kernel will do.
//!
//! ```no_run
//! let mut tracer = tallyvm_trace::CallTracer::new(10_000)?;
//! let (_, trace) = tracer.run(|| std::hint::black_box("1234").parse::<u32>())?;
//! trace.write_to(std::io::stdout())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Read it on the host, which need not trust the guest.
//!
//! ```no_run
//! while let Some(trace) = tallyvm_trace::Trace::read_from(std::io::stdin())? {
//!     match trace.complete() {
//!         Ok(branches) => println!("{} branches", branches.len()),
//!         Err(gap) => println!("{gap}"),
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod calibration;
mod error;
mod event;
mod format;
mod ring;
mod sample;
mod stitch;
mod trace;
mod tracer;
mod trampoline;

pub use error::{Error, FormatError};
// The benchmarks read their samples with this. It is no part of the public API.
#[doc(hidden)]
pub use ring::Ring;
pub use trace::{Branch, Gap, Loss, MAX_BRANCHES, Scope, Trace};
pub use tracer::{CallTracer, SyscallTracer};
