//! Gives a KVM guest its performance counters: emulated, mediated or passed through.
