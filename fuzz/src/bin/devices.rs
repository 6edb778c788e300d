//! A guest's driver, and the host's side, of the device that the first byte chooses.

#![cfg_attr(fuzzing, no_main)]

use tallyvm::fuzzing::{balloon, block, entropy, keyboard, net, vsock};

const DEVICES: [fn(&[u8]); 6] = [balloon, block, entropy, keyboard, net, vsock];

fn exercise(input: &[u8]) {
    if let [choice, script @ ..] = input {
        DEVICES[usize::from(*choice) % DEVICES.len()](script);
    }
}

tallyvm_fuzz::target!(exercise);
