//! Shell completions and manual pages, from the command line's own description.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use tallyvm::{Error, Result};

use crate::args::Command;

pub fn print_completions(shell: Shell) -> Result<u8> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tallyvm", &mut script);
    (io::stdout().write_all(&script).and(Ok(0)))
        .map_err(|cause| Error::Config(format!("cannot print the completions: {cause}")))
}

pub fn write_pages(directory: &Path) -> Result<u8> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Command::command(), directory))
        .and(Ok(0))
        .map_err(|cause| {
            let directory = directory.display();
            Error::Config(format!(
                "cannot write to {directory}: {cause}; choose another"
            ))
        })
}
