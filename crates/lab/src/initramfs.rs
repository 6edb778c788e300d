//! The simulated host's root file system: a cpio archive, uncompressed because every instruction
//! that unpacks it is simulated.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;
use libc::{S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG};

use crate::tool::Tool;

/// A file's type and permissions, and its content.
type Node = (u32, Vec<u8>);

/// A root file system in the making. Directories come into being with what they hold.
#[derive(Default)]
pub struct Initramfs {
    /// In this order every directory comes before its content.
    nodes: BTreeMap<PathBuf, Node>,
}

impl Initramfs {
    pub fn directory(&mut self, path: &str, permissions: u32) {
        self.insert(Path::new(path), (S_IFDIR | permissions, Vec::new()));
    }

    pub fn data(&mut self, path: &str, content: Vec<u8>) {
        self.insert(Path::new(path), (S_IFREG | 0o644, content));
    }

    pub fn symlink(&mut self, path: &Path, target: &Path) {
        self.insert(
            path,
            (
                S_IFLNK | 0o777,
                target.as_os_str().as_encoded_bytes().into(),
            ),
        );
    }

    /// Copies in a file of this machine, and if it is a program, its shared libraries.
    pub fn copy(&mut self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        let node = read(from)?;
        if node.0 & 0o111 != 0 && node.1.starts_with(b"\x7fELF") {
            // ldd fails on a static program, and then lists nothing.
            let listing = Command::new("ldd")
                .arg(from.canonicalize()?)
                .finish()?
                .stdout;
            for line in String::from_utf8_lossy(&listing).lines() {
                let library = line.rsplit("=> ").next().unwrap_or(line).trim();
                ensure!(
                    library != "not found",
                    "{} lacks a library: {}",
                    from.display(),
                    line.trim()
                );
                if let Some((path, _address)) = library.rsplit_once(" (")
                    && path.starts_with('/')
                    && !self.nodes.contains_key(Path::new(path))
                {
                    self.insert(Path::new(path), read(Path::new(path))?);
                }
            }
        }
        self.insert(to.as_ref(), node);
        Ok(())
    }

    fn insert(&mut self, path: &Path, node: Node) {
        for directory in path.ancestors().skip(1) {
            self.nodes
                .entry(directory.to_owned())
                .or_insert((S_IFDIR | 0o755, Vec::new()));
        }
        self.nodes.insert(path.to_owned(), node);
    }

    pub fn write(&self, archive: impl Write) -> Result<()> {
        let mut archive = BufWriter::new(archive);
        for (path, (mode, content)) in &self.nodes {
            let name = path
                .to_str()
                .with_context(|| format!("the name {path:?} is not UTF-8; rename the file"))?;
            let mut writer = NewcBuilder::new(name)
                .mode(*mode)
                .write(&mut archive, content.len().try_into()?);
            writer.write_all(content)?;
            writer.finish()?;
        }
        // Init starts without a console, and Rust's runtime then wants /dev/null in its place.
        NewcBuilder::new("/dev")
            .mode(S_IFDIR | 0o755)
            .write(&mut archive, 0)
            .finish()?;
        let null = NewcBuilder::new("/dev/null")
            .mode(S_IFCHR | 0o666)
            .rdev_major(1)
            .rdev_minor(3);
        null.write(&mut archive, 0).finish()?;
        Ok(cpio::newc::trailer(archive)?.flush()?)
    }
}

/// Fails unless `path` is a regular file, and returns its size.
pub fn size_of_file(path: &Path) -> Result<u64> {
    let status = path
        .metadata()
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        status.is_file(),
        "{} is not a regular file; name each file by itself",
        path.display()
    );
    Ok(status.len())
}

fn read(path: &Path) -> Result<Node> {
    let node = fs::read(path).and_then(|content| Ok((path.metadata()?.mode(), content)));
    node.with_context(|| format!("cannot read {}", path.display()))
}
