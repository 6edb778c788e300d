//! The simulated host's root file system: a cpio archive, uncompressed because every instruction
//! that unpacks it is simulated.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cpio::NewcBuilder;
use libc::{S_IFCHR, S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use tallyvm_lab_init::Mtime;
use walkdir::WalkDir;

use crate::progress::progress;
use crate::tool::Tool;

/// How many files one ldd gets, so that their paths fit its command line.
const LDD_BATCH: usize = 256;

/// A file's type and permissions, and its content.
type Node = (u32, Vec<u8>);

/// A root file system in the making. Directories come into being with what they hold.
#[derive(Default)]
pub struct Initramfs {
    /// In this order every directory comes before its content.
    nodes: BTreeMap<PathBuf, Node>,
    mtimes: Vec<Mtime>,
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

    /// Copies in a file or a directory tree of this machine, with the shared libraries that it needs.
    pub fn copy(&mut self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        if from.is_dir() {
            return self.copy_tree(from, to.as_ref());
        }
        let node = read(from)?;
        if may_need_libraries(from, &node) {
            let missing = self.copy_libraries(&[from.canonicalize()?])?;
            ensure!(
                missing.is_empty(),
                "{} lacks a library: {missing}",
                from.display()
            );
        }
        self.insert(to.as_ref(), node);
        Ok(())
    }

    fn copy_tree(&mut self, from: &Path, to: &Path) -> Result<()> {
        let root = from.canonicalize()?;
        let mut programs = Vec::new();
        for entry in WalkDir::new(&root) {
            let entry = entry?;
            let status = entry.metadata()?;
            let mut path = to.to_owned();
            path.extend(entry.path().strip_prefix(&root)?);
            if status.is_symlink() {
                self.symlink(&path, &fs::read_link(entry.path())?);
            } else if status.is_dir() {
                self.insert(&path, (status.mode(), Vec::new()));
            } else {
                let node = read(entry.path())?;
                if may_need_libraries(entry.path(), &node) {
                    programs.push(entry.into_path());
                }
                self.insert(&path, node);
            }
            self.mtimes.push(Mtime {
                path,
                seconds: status.mtime(),
                nanoseconds: status.mtime_nsec(),
            });
        }
        for batch in programs.chunks(LDD_BATCH) {
            let missing = self.copy_libraries(batch)?;
            // A tree often has a plug-in that nobody loads, or another system's programs.
            if !missing.is_empty() {
                progress(format_args!(
                    "files in {} need {missing}, which this machine lacks",
                    from.display()
                ));
            }
        }
        Ok(())
    }

    /// Copies in the libraries of `programs`, and returns a list of those that were not found.
    fn copy_libraries(&mut self, programs: &[PathBuf]) -> Result<String> {
        // ldd fails on a static program, lists nothing for it, and goes on to the next.
        let listing = Command::new("ldd").args(programs).finish()?.stdout;
        let listing = String::from_utf8_lossy(&listing);
        let mut missing = BTreeSet::new();
        for line in listing.lines().filter_map(|line| line.strip_prefix('\t')) {
            let library = line.rsplit("=> ").next().unwrap_or(line);
            if let Some(name) = line.strip_suffix(" => not found") {
                missing.insert(name);
            } else if let Some((path, _address)) = library.rsplit_once(" (")
                && path.starts_with('/')
            {
                self.copy_library(Path::new(path))?;
            }
        }
        Ok(Vec::from_iter(missing).join(", "))
    }

    fn copy_library(&mut self, path: &Path) -> Result<()> {
        // A link that came with a tree may lead out of it, to nothing.
        let is_file = |(mode, _): &Node| mode & S_IFMT == S_IFREG;
        if !self.nodes.get(path).is_some_and(is_file) {
            self.insert(path, read(path)?);
        }
        Ok(())
    }

    /// The times that init must set, since the lab's kernels ignore those in an archive.
    pub fn mtimes(&self) -> Vec<Mtime> {
        self.mtimes.clone()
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

/// The size of a file or of a directory tree. It fails if there is something that cannot be copied.
pub fn size_of_copy(path: &Path) -> Result<u64> {
    let cannot_read = || format!("cannot read {}", path.display());
    let mut size = 0;
    for entry in WalkDir::new(path.canonicalize().with_context(cannot_read)?) {
        let entry = entry.with_context(cannot_read)?;
        let status = entry.metadata().with_context(cannot_read)?;
        ensure!(
            status.is_file() || status.is_dir() || status.is_symlink(),
            "{} is not a regular file, a directory or a symbolic link; leave it out",
            entry.path().display()
        );
        size += status.len();
    }
    Ok(size)
}

/// Whether it is an ELF program or shared library. Debian's libraries are not executable.
fn may_need_libraries(path: &Path, (mode, content): &Node) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_library = name.split('.').skip(1).any(|part| part == "so");
    (mode & 0o111 != 0 || is_library) && content.starts_with(b"\x7fELF")
}

fn read(path: &Path) -> Result<Node> {
    let node = fs::read(path).and_then(|content| Ok((path.metadata()?.mode(), content)));
    node.with_context(|| format!("cannot read {}", path.display()))
}
