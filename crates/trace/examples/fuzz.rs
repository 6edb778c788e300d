//! Finds the one input that opens an uninstrumented lock, steered by branch traces. The same mutations
//! without that feedback do not find it.
//!
//! It reports on standard error, and writes the winning input's trace to standard output. Its one
//! argument is a seed.

use std::collections::HashSet;
use std::error::Error;
use std::hint::black_box;
use std::process::ExitCode;
use std::{env, io};

use fastrand::Rng;
use tallyvm_trace::{CallTracer, Trace};

/// One of 26⁶, or 309 million.
type Input = [u8; 6];

const FIRST_INPUT: Input = *b"aaaaaa";
/// The inputs that each search may try.
const BUDGET: usize = 5000;

/// The target. `black_box` keeps the compiler from merging the comparisons into one.
#[inline(never)]
fn opens(input: &Input) -> bool {
    black_box(input[0]) == b'b'
        && black_box(input[1]) == b'r'
        && black_box(input[2]) == b'o'
        && black_box(input[3]) == b'k'
        && black_box(input[4]) == b'e'
        && black_box(input[5]) == b'n'
}

fn mutate(mut input: Input, rng: &mut Rng) -> Input {
    input[rng.usize(..input.len())] = rng.u8(b'a'..=b'z');
    input
}

/// Mutates the last input that took a new branch. Returns the number of tries, the input and its trace.
fn guided(mut rng: Rng) -> Result<(usize, Input, Trace), Box<dyn Error>> {
    let mut tracer = CallTracer::new(100)?;
    let mut seen = HashSet::new();
    let mut best = FIRST_INPUT;
    let mut input = best;
    for tries in 1..=BUDGET {
        let (is_open, trace) = tracer.run(|| opens(&input))?;
        let branches = match trace.complete() {
            Ok(branches) => branches,
            Err(gap) => {
                // The missing branch may be the new one, so this input gets another try.
                eprintln!("try {tries}: {gap}");
                continue;
            }
        };
        if is_open {
            return Ok((tries, input, trace));
        }
        let known = seen.len();
        seen.extend(branches.iter().map(|branch| (branch.from, branch.to)));
        if seen.len() > known {
            eprintln!("try {tries}: {} takes a new branch", input.escape_ascii());
            best = input;
        }
        input = mutate(best, &mut rng);
    }
    Err(format!("guided: still shut after {BUDGET} tries").into())
}

/// With nothing to choose by, it keeps every mutation.
fn blind(mut rng: Rng) -> Option<usize> {
    let mut input = FIRST_INPUT;
    (1..=BUDGET).find(|_| {
        input = mutate(input, &mut rng);
        opens(&input)
    })
}

fn search() -> Result<(), Box<dyn Error>> {
    let seed = env::args().nth(1).map_or(Ok(1), |seed| seed.parse());
    let seed = seed.map_err(|_| "the seed must be a number")?;
    match blind(Rng::with_seed(seed)) {
        Some(tries) => eprintln!("blind: open after {tries} tries"),
        None => eprintln!("blind: still shut after {BUDGET} tries"),
    }
    let (tries, input, trace) = guided(Rng::with_seed(seed))?;
    eprintln!(
        "guided: open after {tries} tries, with {}",
        input.escape_ascii()
    );
    Ok(trace.write_to(io::stdout())?)
}

fn main() -> ExitCode {
    let failed = search().inspect_err(|error| eprintln!("{error}")).is_err();
    ExitCode::from(u8::from(failed))
}
