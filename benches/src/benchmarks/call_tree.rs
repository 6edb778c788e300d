//! The thesis' tables 4.4 and 4.5.

use std::arch::naked_asm;
use std::process;

use anyhow::{Context, Result};

use super::Benchmark;
use super::published::{Published, THESIS, THESIS_MODES};
use crate::figure::{Figure, Quantity, Sample};
use crate::gauge::Gauge;
use crate::recording::{ADDED, Comparison, Recording, WHOLE};
use crate::tools::Program;

const SHARES: &str = "Each function's share, with its callees";
const PROFILED: &str = "perf record -g";
/// A tenth of the workload's iterations, as in the thesis.
const UNIT: u64 = 100_000_000;
/// Some 20 samples, so that one more or less moves a share by half a point.
const LAB_UNIT: u64 = 9_000_000;
const FUNCTIONS: [(&str, &str); 6] = [
    ("tree_a", "a (30%)"),
    ("tree_aa", "aa (10%)"),
    ("tree_b", "b (40%)"),
    ("tree_bb", "bb (30%)"),
    ("tree_bbb", "bbb (10%)"),
    ("tree_c", "c (30%)"),
];

pub const BENCHMARK: Benchmark = Benchmark {
    title: "perf record -g on a call tree",
    method: "Six functions that only loop and call each other, for 10^9 iterations in all, or 9×10^7 in \
        the lab. perf samples user-mode cycles in its default frequency mode, at 4 kHz. The rows of \
        shares name the expected ones.",
    programs: &[Program::Perf],
    published: &[
        Published {
            table: SHARES,
            authors: THESIS,
            source: "table 4.4",
            quantity: Quantity::Percent,
            modes: THESIS_MODES,
            rows: &[
                (FUNCTIONS[0].1, &[29.58, 31.82, 31.26]),
                (FUNCTIONS[1].1, &[9.72, 9.72, 9.82]),
                (FUNCTIONS[2].1, &[39.59, 39.02, 39.29]),
                (FUNCTIONS[3].1, &[29.14, 29.27, 29.47]),
                (FUNCTIONS[4].1, &[9.71, 9.76, 9.81]),
                (FUNCTIONS[5].1, &[30.82, 29.15, 29.44]),
            ],
        },
        Published {
            table: ADDED,
            authors: THESIS,
            source: "table 4.5",
            quantity: Quantity::Percent,
            modes: THESIS_MODES,
            rows: &[(PROFILED, &[7.3, 20.3, 7.6])],
        },
        Published {
            table: WHOLE,
            authors: THESIS,
            source: "table 4.5",
            quantity: Quantity::Nanoseconds,
            modes: THESIS_MODES,
            rows: &[
                ("not profiled", &[1.92e9, 2.36e9, 2.36e9]),
                (PROFILED, &[2.06e9, 2.84e9, 2.54e9]),
            ],
        },
    ],
    ..Benchmark::new("call-tree", measure)
};

/// A function that loops for so many units, then calls others. It is in assembly so that it has a
/// frame pointer and two instructions an iteration, whatever the compiler's options.
macro_rules! function {
    ($name:ident, $units:literal $(, $callee:ident)*) => {
        // SAFETY: It follows the C ABI, and changes only RAX and the flags. No other symbol has its name.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name(unit: u64) {
            naked_asm!(
                "push rbp", "mov rbp, rsp", concat!("imul rax, rdi, ", $units),
                "2:", "dec rax", "jg 2b",
                $(concat!("call {} # ", stringify!($callee)),)*
                "pop rbp", "ret",
                $(sym $callee,)*
            )
        }
    };
}

function!(tree_aa, 1);
function!(tree_a, 2, tree_aa);
function!(tree_bbb, 1);
function!(tree_bb, 2, tree_bbb);
function!(tree_b, 1, tree_bb);
function!(tree_c, 3);
function!(tree_main, 0, tree_a, tree_b, tree_c);

fn measure(gauge: &Gauge) -> Result<Vec<Figure>> {
    let unit = gauge.scaled(UNIT, LAB_UNIT);
    let run = || Ok(gauge.once(|| tree_main(unit)));
    let mut comparison = Comparison::new(gauge, run)?;
    let mut recording = Recording::start(&format!("-g -e cycles:u -t {}", process::id()))?;
    comparison.add(PROFILED, gauge, &mut recording, run)?;
    let samples = recording.finish("period,ip,sym")?;

    let whole = cycles_under("tree_main", &samples).context("perf found no call chain")?;
    let shares = FUNCTIONS.map(|(function, row)| {
        let share = 100.0 * cycles_under(function, &samples).unwrap_or(0.0) / whole;
        Figure::new(
            SHARES,
            row,
            [Sample::default().with(Quantity::Percent, share)],
        )
    });
    Ok([shares.into(), comparison.figures()].concat())
}

/// The periods of the samples that have `function` in their call chain, if any do.
fn cycles_under(function: &str, samples: &str) -> Option<f64> {
    let period = |sample: &str| {
        let mut words = sample.split_whitespace();
        let period = words.next()?.parse::<f64>().ok()?;
        words.any(|word| word == function).then_some(period)
    };
    let periods = samples.split("\n\n").filter_map(period);
    periods.reduce(|sum, period| sum + period)
}
