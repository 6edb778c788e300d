//! Copies a command's output files and directories back to the host.
//!
//! The guest chooses the names and links in a directory. So no link in one is followed, and no output
//! may lie where the guest could put one. Otherwise it could have any of the host's files overwritten.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tallyvm_protocol::Kind;

use super::connection::Connection;
use super::files;
use crate::error::{Context, Error, Result};
use crate::output::{OutputFile, Replacement, Route};

const WRITE: &str = "write the output file";
const MAX_ENTRIES: usize = 100_000;
const MAX_DEPTH: usize = 100;
const MAX_MISSING: usize = 100;
const NAME_MAX: usize = 255;

/// Where one output goes.
pub struct Destination {
    path: PathBuf,
}

/// The copying of one output.
struct Transfer<'a> {
    connection: &'a mut Connection,
    /// How many more bytes it may have.
    room: u64,
    entries: usize,
    /// The files that the guest could not send.
    missing: Vec<Error>,
}

impl Destination {
    /// Fails if one of `paths` could not be written, or if the guest could redirect it.
    pub fn all(paths: &[PathBuf], writable_shares: &[PathBuf]) -> Result<Vec<Self>> {
        let route = |path: &PathBuf| Route::of(path).file_context(WRITE, path);
        let routes: Vec<_> = paths.iter().map(route).collect::<Result<_>>()?;
        for (path, route) in paths.iter().zip(&routes) {
            let leads_through = |it: &&PathBuf| route.steps_inside(it).next().is_some();
            let problem = if let Some(share) = writable_shares.iter().find(leads_through) {
                format!(
                    "the share {}, to which the program can write",
                    share.display()
                )
            } else if let Some(other) = routes.iter().map(|it| &it.end).find(leads_through) {
                format!("{}, which is copied back whole", other.display())
            } else {
                continue;
            };
            let cause = io::Error::other(format!("it is in {problem}; leave it out"));
            return Err(cause).file_context(WRITE, path);
        }
        paths.iter().map(|path| Self::new(path)).collect()
    }

    fn new(path: &Path) -> Result<Self> {
        let absolute = path::absolute(path).file_context(WRITE, path)?;
        // This drops a slash at the end.
        let path = PathBuf::from_iter(absolute.components());
        if path.is_dir() {
            rustix::fs::access(&path, rustix::fs::Access::WRITE_OK).file_context(WRITE, &path)?;
        } else {
            OutputFile::create(&path).file_context(WRITE, &path)?;
        }
        Ok(Self { path })
    }

    /// Takes the next output from the agent. Each file appears only once it is whole. Returns an
    /// error for each one that the guest could not send.
    pub fn receive(&self, connection: &mut Connection) -> Result<Vec<Error>> {
        let mut transfer = Transfer {
            room: connection.guest.max_file_size,
            connection,
            entries: 0,
            missing: Vec::new(),
        };
        transfer.at_users_path(&self.path)?;
        Ok(transfer.missing)
    }
}

impl Transfer<'_> {
    /// The path is the user's, so it may be a link, a device or a pipe.
    fn at_users_path(&mut self, path: &Path) -> Result<()> {
        match self.connection.receive()? {
            (Kind::File, mode) => {
                let file = OutputFile::with_mode(path, self.permissions(&mode, 0o600)?);
                let mut file = file.file_context(WRITE, path)?;
                files::receive(self.connection, &mut file, &mut self.room)?
                    .and_then(|()| file.commit())
                    .file_context(WRITE, path)
            }
            (Kind::Tree, mode) => {
                let mode = self.permissions(&mode, 0o700)?;
                let directory = make_directory(CWD, path.as_os_str(), mode, OFlags::empty());
                self.entries_of(&directory.file_context(WRITE, path)?, path, 0)
            }
            (kind, payload) => self.note_missing(kind, &payload, path),
        }
    }

    /// Takes a file or a directory called `name`. `path` is only for messages.
    fn entry(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        path: &Path,
        depth: usize,
    ) -> Result<()> {
        match self.connection.receive()? {
            (Kind::File, mode) => {
                let place = Path::new("/proc/self/fd").join(parent.as_raw_fd().to_string());
                let file = Replacement::new(&place.join(name), self.permissions(&mode, 0o600)?);
                let file = file.file_context(WRITE, path)?;
                files::receive(self.connection, &mut file.file(), &mut self.room)?
                    .and_then(|()| file.publish().map(drop))
                    .file_context(WRITE, path)
            }
            (Kind::Tree, mode) => {
                let mode = self.permissions(&mode, 0o700)?;
                let directory = make_directory(parent, name, mode, OFlags::NOFOLLOW);
                self.entries_of(&directory.file_context(WRITE, path)?, path, depth + 1)
            }
            (kind, payload) => self.note_missing(kind, &payload, path),
        }
    }

    fn entries_of(&mut self, directory: &OwnedFd, path: &Path, depth: usize) -> Result<()> {
        loop {
            let payload = match self.connection.receive()? {
                (Kind::Done, _) => return Ok(()),
                (Kind::Entry, payload) => payload,
                _ => return Err(self.connection.protocol_error()),
            };
            self.entries += 1;
            if self.entries > MAX_ENTRIES || depth > MAX_DEPTH {
                let cause = io::Error::other(format!(
                    "an output has at most {MAX_ENTRIES} files, {MAX_DEPTH} directories deep; \
                     share the directory instead"
                ));
                return Err(cause).file_context(WRITE, path);
            }
            let mut fields = payload.split(|&byte| byte == 0).map(OsStr::from_bytes);
            let name = fields.next().unwrap_or_default();
            if name.len() > NAME_MAX || Path::new(name).file_name() != Some(name) {
                return Err(self.connection.protocol_error());
            }
            let shown = path.join(name.to_string_lossy().replace(char::is_control, "?"));
            match fields.next() {
                Some(target) => make_link(directory, name, target).file_context(WRITE, &shown)?,
                None => self.entry(directory.as_fd(), name, &shown, depth)?,
            }
        }
    }

    fn note_missing(&mut self, kind: Kind, payload: &[u8], path: &Path) -> Result<()> {
        if kind != Kind::NoFile {
            return Err(self.connection.protocol_error());
        }
        let error = files::refusal(self.connection, payload, "get", path)?;
        if self.missing.len() == MAX_MISSING {
            return Err(error);
        }
        self.missing.push(error);
        Ok(())
    }

    /// The guest's mode without its set-ID bits, and with those that the owner needs.
    fn permissions(&self, payload: &[u8], least: u32) -> Result<u32> {
        Ok(self.connection.parse_u32(payload)? & 0o777 | least)
    }
}

/// Opens the directory, which it makes if need be.
fn make_directory(
    parent: BorrowedFd<'_>,
    name: &OsStr,
    mode: u32,
    flags: OFlags,
) -> rustix::io::Result<OwnedFd> {
    match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error),
    }
    let flags = flags | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

fn make_link(directory: &OwnedFd, name: &OsStr, target: &OsStr) -> rustix::io::Result<()> {
    _ = rustix::fs::unlinkat(directory, name, AtFlags::empty());
    rustix::fs::symlinkat(target, directory, name)
}
