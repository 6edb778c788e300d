//! A program, checked and ready to be sent to a guest.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tallyvm_agent::protocol::{self, Kind};

use super::archive::Archive;
use super::bundle::Bundle;
use super::{Program, cannot_run};
use crate::error::{Context, Result};

#[derive(Clone, Debug)]
pub struct Job {
    pub name: PathBuf,
    pub archive: Archive,
    /// The frames that describe the job to the agent.
    pub request: Vec<u8>,
    /// Where on the host each output file goes.
    pub outputs: Vec<PathBuf>,
}

impl Job {
    pub fn prepare(program: Program) -> Result<Self> {
        let host_directory = env::current_dir().context("find the working directory")?;
        let mut bundle = Bundle::new(&host_directory);
        for path in &program.files {
            bundle.add_to_working_directory(path)?;
        }
        let executable = bundle.add_program(&program.name)?;

        let outputs: Vec<_> = (program.outputs.iter())
            .map(|path| host_directory.join(path))
            .collect();
        for path in &outputs {
            super::session::create_output(path, 0)?;
        }
        Ok(Self {
            request: request(&program, &bundle, &executable)?,
            name: program.name.into(),
            archive: bundle.archive,
            outputs,
        })
    }
}

fn request(program: &Program, bundle: &Bundle, executable: &Path) -> Result<Vec<u8>> {
    let mut request = Vec::new();
    let mut add = |kind, fields: &[&OsStr]| {
        let fields: Vec<_> = fields.iter().map(|field| field.as_bytes()).collect();
        let payload = fields.join(&0);
        if payload.len() >= protocol::MAX_PAYLOAD || fields.iter().any(|f| f.contains(&0)) {
            let problem = "an argument or a path holds a NUL byte, or is 128 KiB or longer";
            return Err(cannot_run(&program.name, problem));
        }
        protocol::send(&mut request, kind, &payload).context("describe the program")
    };
    add(Kind::Directory, &[bundle.directory.as_ref()])?;
    for (name, target) in &bundle.links {
        add(Kind::Link, &[name.as_ref(), target.as_ref()])?;
    }
    for (name, value) in bundle.environment() {
        add(Kind::Variable, &[name.as_ref(), &value])?;
    }
    for argument in [&program.name].into_iter().chain(&program.arguments) {
        add(Kind::Argument, &[argument])?;
    }
    for path in &program.outputs {
        add(Kind::Output, &[path.as_ref()])?;
    }
    if program.merge_stderr {
        add(Kind::MergeStderr, &[])?;
    }
    if may_use_perf_data(program) {
        add(Kind::UseSockets, &[])?;
    }
    add(Kind::Run, &[executable.as_ref()])?;
    Ok(request)
}

/// perf takes a pipe on its standard input or output to stand for `perf.data`. A socket avoids
/// that, but cannot be opened as `/dev/stdout`, so every other program keeps its pipes.
fn may_use_perf_data(program: &Program) -> bool {
    let is_perf = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.split(['.', '_', '-']).next() == Some("perf")
    };
    let only_counts = program.arguments.first().is_some_and(|word| word == "stat");
    let mut files = program.files.iter().chain(&program.outputs);
    is_perf(program.name.as_ref()) && !only_counts || files.any(|path| is_perf(path))
}
