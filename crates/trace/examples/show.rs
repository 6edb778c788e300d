//! Prints the traces on standard input, a line for each branch and gap. Fails if one has a gap.

use std::io::{self, Write};

use tallyvm_trace::Trace;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut first_gap = None;
    while let Some(trace) = Trace::read_from(io::stdin()).map_err(|error| error.to_string())? {
        writeln!(io::stdout(), "{trace}")?;
        first_gap = first_gap.or(trace.complete().err());
    }
    first_gap.map_or(Ok(()), |gap| Err(gap.to_string().into()))
}
