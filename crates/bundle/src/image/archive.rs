//! Finds the files in an image's tar archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use tar_core::EntryType;

use super::blob::Explained;
use super::compression::{self, BUFFER_SIZE, Compression};
use super::error::{Error, Result};
use super::{limits, tar};

pub struct Archive {
    file: File,
    members: HashMap<Vec<u8>, Member>,
}

enum Member {
    File {
        start: u64,
        size: u64,
    },
    /// `docker save` stores a repeated layer as a link to the first.
    Link(Vec<u8>),
}

impl Archive {
    /// The manifest may follow the layers, so a compressed archive is first decompressed into a
    /// nameless file in `cache`.
    pub fn open(path: &Path, cache: &Path) -> Result<Self> {
        let part = path.display().to_string();
        let unreadable = |cause| Error::file("read", path, cause);
        let mut file = File::open(path).map_err(unreadable)?;
        let compression = compression::detect(&part, Explained(&file, unreadable))?.0;
        file.rewind().map_err(unreadable)?;
        if compression != Compression::None {
            file = decompress(&part, Explained(&file, unreadable), cache)?;
        }
        let length = file.metadata().map_err(unreadable)?.len();

        let mut members = HashMap::new();
        let mut reader = tar::Reader::new(&part, &file);
        for count in 1_u64.. {
            let member = match reader.next() {
                Ok(Some(member)) => member,
                Ok(None) => break,
                Err(Error::Damaged { .. }) if count == 1 => break,
                Err(error) => return Err(error),
            };
            limits::MEMBERS.check(count)?;
            let start = reader.seek_past_data().map_err(unreadable)?;
            let size = member.extents.iter().map(|extent| extent.length).sum();
            if start + size > length {
                return Err(Error::damaged(&part, "it is truncated"));
            }
            let name = tar::clean(&member.path);
            let found = match member.kind {
                EntryType::Regular => Member::File { start, size },
                EntryType::Symlink if !member.target.starts_with(b"/") => {
                    let target = [tar::split(&name).0, &member.target].join(&b'/');
                    Member::Link(tar::clean(&target))
                }
                EntryType::Symlink | EntryType::Link => Member::Link(tar::clean(&member.target)),
                _ => continue,
            };
            members.insert(name, found);
        }
        Ok(Self { file, members })
    }

    /// Returns a reader of the member, whose limit is the member's size.
    pub fn member(&self, name: &str) -> io::Result<io::Take<&File>> {
        let mut name = &tar::clean(name.as_bytes());
        for _ in 0..=limits::LINKS.most {
            match self.members.get(name) {
                Some(Member::Link(target)) => name = target,
                Some(&Member::File { start, size }) => {
                    let mut file = &self.file;
                    file.seek(SeekFrom::Start(start))?;
                    return Ok(file.take(size));
                }
                None => break,
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }
}

fn decompress(part: &str, input: impl Read, cache: &Path) -> Result<File> {
    let unwritable = |cause| Error::writing(cache, cause);
    let mut output = tempfile::tempfile_in(cache).map_err(unwritable)?;
    let mut input = compression::decompress(part, input)?;
    let mut buffer = vec![0; BUFFER_SIZE];
    let mut size = 0;
    loop {
        let read = input.read(&mut buffer);
        let length = read.map_err(|cause| Error::reading(part, cause))?;
        if length == 0 {
            output.rewind().map_err(unwritable)?;
            return Ok(output);
        }
        size += length;
        limits::SIZE.check(size)?;
        output.write_all(&buffer[..length]).map_err(unwritable)?;
    }
}
