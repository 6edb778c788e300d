//! A kernel and its arguments, a program or script, and the loader's cache.

#![cfg_attr(fuzzing, no_main)]

fn exercise(input: &[u8]) {
    tallyvm::fuzzing::kernel(input);
    tallyvm::fuzzing::program(input);
}

tallyvm_fuzz::target!(exercise);
