//! Files to and from a running guest.

use std::io::{self, Write};
use std::path::Path;

use tallyvm_protocol::{Kind, MAX_PAYLOAD};

use super::call::Call;
use crate::Vm;
use crate::error::{Context, Error, Result};
use crate::output::OutputFile;
use crate::program::Frames;

pub const WRITE_OUTPUT: &str = "write the output file";

/// Files. A relative path is from the guest's working directory.
impl Vm {
    /// Makes or replaces a file in the guest, and the directories above it. `mode` has its
    /// permissions, such as `0o644`. A program written this way comes without its libraries.
    pub fn write_file(&self, path: impl AsRef<Path>, contents: &[u8], mode: u32) -> Result<()> {
        let path = path.as_ref();
        let mut call = self.call_about(Kind::Put, path)?;
        call.send(Kind::File, &mode.to_le_bytes());
        for chunk in contents.chunks(MAX_PAYLOAD).chain([&[][..]]) {
            call.send(Kind::FileData, chunk);
        }
        answer(&mut call, Kind::Done, "write", path).map(drop)
    }

    /// Reads a regular file of the guest's, which may be as large as the guest's memory.
    pub fn read_file(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let (path, mut contents) = (path.as_ref(), Vec::new());
        let mut call = self.call_about(Kind::Get, path)?;
        answer(&mut call, Kind::File, "read", path)?;
        receive(&mut call, &mut contents)?.map_err(|cause| guest_file("read", path, cause))?;
        Ok(contents)
    }

    fn call_about(&self, request: Kind, path: &Path) -> Result<Call> {
        let mut frames = Frames::default();
        frames.add(request, [path]);
        let frames = (frames.finish()).map_err(|problem| Error::Config(problem.into()))?;
        let mut call = self.call()?;
        call.send_all(&frames);
        Ok(call)
    }
}

/// Takes the next file from the agent. It replaces `path` only once it is whole.
pub fn save(call: &mut Call, path: &Path) -> Result<()> {
    let mode = answer(call, Kind::File, "get", path)?;
    let mut file = create_output(path, call.word(&mode)?)?;
    receive(call, &mut file)?.file_context(WRITE_OUTPUT, path)?;
    file.commit().file_context(WRITE_OUTPUT, path)
}

fn answer(call: &mut Call, expected: Kind, action: &'static str, path: &Path) -> Result<Vec<u8>> {
    match call.receive()? {
        (kind, payload) if kind == expected => Ok(payload),
        (Kind::NoFile, number) => {
            let cause = match call.word(&number)?.cast_signed() {
                libc::EINVAL if expected == Kind::File => io::Error::other("not a regular file"),
                number => io::Error::from_raw_os_error(number),
            };
            Err(guest_file(action, path, cause))
        }
        _ => Err(call.nonsense()),
    }
}

fn guest_file(action: &'static str, path: &Path, cause: io::Error) -> Error {
    Error::GuestFile {
        action,
        path: path.into(),
        cause,
    }
}

/// The inner error is the file's, and the outer one the call's.
fn receive(call: &mut Call, to: &mut impl Write) -> Result<io::Result<()>> {
    let mut size = 0;
    loop {
        let (Kind::FileData, bytes) = call.receive()? else {
            return Err(call.nonsense());
        };
        size += bytes.len() as u64;
        let written = match size > call.guest.max_file_size {
            true => Err(io::Error::other("it is larger than the guest's memory")),
            false => to.write_all(&bytes),
        };
        if bytes.is_empty() || written.is_err() {
            return Ok(written);
        }
    }
}

/// Makes the file that will replace `path` once it is whole.
pub fn create_output(path: &Path, mode: u32) -> Result<OutputFile> {
    OutputFile::with_mode(path, mode & 0o777 | 0o600).file_context(WRITE_OUTPUT, path)
}
