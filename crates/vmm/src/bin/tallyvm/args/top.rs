//! The flags of `tallyvm top`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};

use super::run::duration;

#[derive(Args)]
pub struct Top {
    /// The API socket of the VM to watch
    #[arg(long, value_name = "PATH")]
    pub api_sock: PathBuf,
    /// The time between two updates
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    pub delay: Duration,
    /// Stop after this many updates [default: never on a terminal, and otherwise 1]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub iterations: Option<u64>,
    /// Print each update as one line of JSON, with totals since the watching began
    #[arg(long)]
    pub json: bool,
    /// Only take samples, which costs the guest next to nothing. System calls are not traced
    #[arg(long)]
    pub no_syscalls: bool,
    /// At the end, write a flame graph of the guest's processes and its kernel to this SVG file
    #[arg(long, value_name = "PATH")]
    pub flamegraph: Option<PathBuf>,
}
