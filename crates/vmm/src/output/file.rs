//! A result's file, at any path that a user may give.

use std::fmt;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::event::{PollFd, PollFlags};

use super::{FileId, Replacement, Target, Writer};

/// A file that appears whole or not at all. Nothing at its path changes until
/// [`commit`](Self::commit), and nothing is left behind if it is dropped or the process is killed.
///
/// A file that is there already keeps its owner and permissions, and a symbolic link is followed.
/// A device, a FIFO or `/dev/stdout` is sent all the bytes at the end. A file that cannot be
/// replaced, such as a bind mount, is overwritten then, once the disk has found room.
///
/// ```no_run
/// # fn example(profile: &tallyvm::Profile) -> std::io::Result<()> {
/// let mut file = tallyvm::OutputFile::create("perf.data")?;
/// profile.write_perf_data(&mut file)?;
/// file.commit()
/// # }
/// ```
pub struct OutputFile {
    target: Target,
    mode: u32,
    draft: Draft,
}

/// Where the bytes wait.
enum Draft {
    Unnamed(BufWriter<File>),
    Memory(Vec<u8>),
}

impl OutputFile {
    /// Fails if `path` could not be written. It does not wait for a FIFO's reader.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::with_mode(path.as_ref(), 0o666)
    }

    /// If `mode` is a program's, a file that is there already becomes executable too.
    pub(crate) fn with_mode(path: &Path, mode: u32) -> io::Result<Self> {
        let mut output = Self {
            target: Target::find(path)?,
            mode,
            draft: Draft::Memory(Vec::new()),
        };
        if output.standard_stream().is_some() {
            return Ok(output);
        }
        if output.is_device_or_fifo() {
            rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?;
        } else if let Writer::Replacement(replacement) = output.open()?
            && let Some(file) = replacement.into_unnamed()
        {
            output.draft = Draft::Unnamed(BufWriter::new(file));
        }
        Ok(output)
    }

    /// Puts what was written at the path.
    pub fn commit(self) -> io::Result<()> {
        let bytes = match self.draft {
            Draft::Unnamed(file) => {
                let file = file.into_inner()?;
                return Replacement::unnamed(file, self.target.entry).commit();
            }
            Draft::Memory(ref bytes) => bytes,
        };
        if let Some(stream) = self.standard_stream() {
            send(&stream, bytes)
        } else if self.is_device_or_fifo() {
            let stream = File::options().write(true).open(&self.target.entry)?;
            send(&stream, bytes)
        } else {
            self.open()?.put(bytes)
        }
    }

    fn is_device_or_fifo(&self) -> bool {
        let kind = self.target.existing.as_ref().map(Metadata::file_type);
        kind.is_some_and(|it| it.is_char_device() || it.is_block_device() || it.is_fifo())
    }

    /// Opening one anew would lose its place in a file, and fail for a socket.
    fn standard_stream(&self) -> Option<File> {
        if !self.target.is_descriptor {
            return None;
        }
        let wanted = FileId::of(self.target.existing.as_ref()?);
        [io::stdout().as_fd(), io::stderr().as_fd()]
            .into_iter()
            .filter_map(|stream| stream.try_clone_to_owned().ok())
            .map(File::from)
            .find(|stream| stream.metadata().is_ok_and(|it| FileId::of(&it) == wanted))
    }

    fn open(&self) -> io::Result<Writer> {
        let Some(existing) = &self.target.existing else {
            return Writer::open(&self.target, self.mode);
        };
        let writer = Writer::open(&self.target, 0o600)?;
        if let Writer::Replacement(replacement) = &writer {
            let file = replacement.file();
            let mut mode = existing.mode() & 0o777;
            // Whoever may read it may run it.
            mode |= self.mode & 0o111 & (mode >> 2);
            if file.metadata()?.gid() != existing.gid() {
                mode &= !0o070;
            }
            // Some file systems have no permissions to set.
            _ = file.set_permissions(Permissions::from_mode(mode));
        }
        Ok(writer)
    }
}

/// The stream may have been handed to us in non-blocking mode.
fn send(mut stream: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(length) => bytes = &bytes[length..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let mut fds = [PollFd::new(stream, PollFlags::OUT)];
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, None))?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.draft {
            Draft::Unnamed(file) => file.write(bytes),
            Draft::Memory(kept) => {
                kept.try_reserve(bytes.len())?;
                kept.write(bytes)
            }
        }
    }

    /// It does nothing: only [`commit`](Self::commit) makes the bytes appear.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for OutputFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("OutputFile")
            .field("path", &self.target.entry)
            .finish_non_exhaustive()
    }
}
