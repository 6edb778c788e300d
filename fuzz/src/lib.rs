//! The frame of a fuzz target. `README.md` says how to run them.

#[cfg(fuzzing)]
pub use libfuzzer_sys::fuzz_target;

/// Makes the program of a function that takes bytes. Built by `run.sh`, that is a fuzzer.
/// Otherwise it needs no libFuzzer, and calls the function with each file that it is given.
#[macro_export]
macro_rules! target {
    ($exercise:expr) => {
        #[cfg(fuzzing)]
        $crate::fuzz_target!(|input: &[u8]| $exercise(input));

        #[cfg(not(fuzzing))]
        fn main() {
            for path in std::env::args_os().skip(1) {
                $exercise(&std::fs::read(path).expect("the input can be read"));
            }
        }
    };
}
