//! A kernel and its arguments, a program or script, the loader's cache, KVM's statistics, and a
//! snapshot's state.

#![cfg_attr(fuzzing, no_main)]

fn exercise(input: &[u8]) {
    tallyvm::fuzzing::kernel(input);
    tallyvm::fuzzing::program(input);
    tallyvm::fuzzing::statistics(input);
    tallyvm::fuzzing::snapshot(input);
}

tallyvm_fuzz::target!(exercise);
