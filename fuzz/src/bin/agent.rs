//! What the guest's agent says.

#![cfg_attr(fuzzing, no_main)]

tallyvm_fuzz::target!(tallyvm::fuzzing::agent);
