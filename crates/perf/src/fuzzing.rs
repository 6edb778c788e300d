//! Entry points for fuzz targets, which panic on a failure. They are no part of the public API.

use std::io;

#[cfg(feature = "flame-graph")]
use crate::flame_graph::Symbols;
use crate::profile::Profile;

/// Checks that a profile can be written in every format, whatever its records are.
pub fn profile(profile: &Profile) {
    assert!(profile.write_perf_data(io::sink()).is_ok());
    profile.lost();
    #[cfg(feature = "flame-graph")]
    stacks(profile);
}

#[cfg(feature = "flame-graph")]
fn stacks(profile: &Profile) {
    // The records also stand in for the files that symbols are read from.
    let Ok(stacks) = profile.stacks::<std::convert::Infallible>(|_| Ok(profile.records.clone()));
    assert!(stacks.lines().all(|line| !line.contains(char::is_control)));
    _ = stacks.write_flame_graph("", io::sink());
}

/// Checks that any bytes can be searched for symbols, both as an ELF file and as `/proc/kallsyms`.
#[cfg(feature = "flame-graph")]
pub fn symbols(file: &[u8]) {
    for symbols in [Symbols::from_elf(file), Symbols::from_kallsyms(file)] {
        for address in (0..=u16::MAX).step_by(512) {
            symbols.name(address.into());
        }
    }
}
