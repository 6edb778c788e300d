//! A client's bytes or a config file: HTTP, the routes, JSON, and the rules for the values.

#![cfg_attr(fuzzing, no_main)]

#[allow(dead_code, reason = "only the API's wording is used")]
#[path = "../../../crates/vmm/src/bin/tallyvm/remedy.rs"]
mod remedy;
#[allow(dead_code, reason = "only the part that opens no file is used")]
#[path = "../../../crates/vmm/src/bin/tallyvm/firecracker/translate.rs"]
mod translate;

use tallyvm_api::fuzzing::{config_file, connection};

fn exercise(input: &[u8]) {
    let requested = connection(input);
    _ = translate::builder(&config_file(input).unwrap_or(requested));
}

tallyvm_fuzz::target!(exercise);
