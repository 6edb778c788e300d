//! A program, checked and ready to be sent to a guest.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tallyvm_agent::protocol::{self, Kind};

use super::archive::Archive;
use super::bundle::Bundle;
use super::{Program, cannot_run, root_disk};
use crate::error::{Context, Result};
use crate::{Drive, Interface};

/// A frame's kind, and the fields of its payload.
pub type Frame = (Kind, Vec<OsString>);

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
    pub fn prepare(program: Program, drives: &[Drive], interfaces: &[Interface]) -> Result<Self> {
        let host_directory = env::current_dir().context("find the working directory")?;
        let mut bundle = Bundle::new(&host_directory);
        for path in &program.files {
            bundle.add_to_working_directory(path)?;
        }
        let (mut frames, executable) = match drives.iter().find(|drive| drive.root) {
            Some(root) => root_disk::prepare(&mut bundle, &program.name, root)?,
            None => {
                let executable = bundle.add_program(&program.name)?;
                (
                    file_frames(&bundle, Path::to_owned, bundle.environment()),
                    executable,
                )
            }
        };
        frames.extend(device_frames(drives, interfaces));

        let outputs: Vec<_> = (program.outputs.iter())
            .map(|path| host_directory.join(path))
            .collect();
        for path in &outputs {
            super::session::create_output(path, 0)?;
        }
        Ok(Self {
            request: request(&program, &frames, &executable)?,
            name: program.name.into(),
            archive: bundle.archive,
            outputs,
        })
    }
}

/// Sets the working directory, the links and the variables up. `place` says where a path of the
/// archive's is to be found.
pub fn file_frames(
    bundle: &Bundle,
    place: impl Fn(&Path) -> PathBuf,
    environment: Vec<(&str, OsString)>,
) -> Vec<Frame> {
    let place = |path| place(path).into_os_string();
    let mut frames = vec![(Kind::Directory, vec![place(&bundle.directory)])];
    for (name, target) in &bundle.links {
        frames.push((Kind::Link, vec![place(name), place(target)]));
    }
    frames.extend(
        environment
            .into_iter()
            .map(|(name, value)| (Kind::Variable, vec![name.into(), value])),
    );
    frames
}

fn device_frames(drives: &[Drive], interfaces: &[Interface]) -> Vec<Frame> {
    let mut frames = Vec::new();
    if !drives.is_empty() {
        frames.push((Kind::SettleDisks, vec![]));
    }
    if !interfaces.is_empty() {
        frames.push((Kind::Interface, vec!["lo".into()]));
    }
    for (index, interface) in interfaces.iter().enumerate() {
        let addresses = interface
            .ipv4
            .iter()
            .flat_map(|ip| [ip.address, ip.mask()].into_iter().chain(ip.gateway));
        let addresses = Vec::from_iter(addresses.map(|address| address.to_string())).join(" ");
        frames.push((
            Kind::Interface,
            vec![format!("eth{index}").into(), addresses.into()],
        ));
    }
    frames
}

fn request(program: &Program, frames: &[Frame], executable: &Path) -> Result<Vec<u8>> {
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
    for (kind, fields) in frames {
        add(*kind, &Vec::from_iter(fields.iter().map(AsRef::as_ref)))?;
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
