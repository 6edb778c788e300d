//! Shell completions and manual pages, from the command line's own description.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use tallyvm::{Error, Result};

use crate::args::Command;
use crate::destination::Destination;
use crate::streams::Blocking;

pub fn print_completions(shell: Shell) -> Result<u8> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tallyvm", &mut script);
    Blocking::new(io::stdout())
        .write_all(&script)
        .and(Ok(0))
        .map_err(|cause| Error::Config(format!("cannot print the completions: {cause}")))
}

pub fn write_pages(directory: &Path) -> Result<u8> {
    fs::create_dir_all(directory).map_err(|cause| {
        let directory = directory.display();
        Error::Config(format!(
            "cannot write to {directory}: {cause}; choose another"
        ))
    })?;
    let mut command = Command::command().disable_help_subcommand(true);
    command.build();
    write_pages_of(&command, directory)?;
    Ok(0)
}

fn write_pages_of(command: &clap::Command, directory: &Path) -> Result<()> {
    for subcommand in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        write_pages_of(subcommand, directory)?;
    }
    let page = Man::new(command.clone());
    Destination::new(&directory.join(page.get_filename()))?.write(|file| page.render(file))
}
