//! Reads a layer, and applies its changes to the tree.

use std::collections::HashSet;
use std::io::Read;

use tar_core::EntryType;

use super::compression::BUFFER_SIZE;
use super::disk::Disk;
use super::error::{Error, Result};
use super::tar::{self, Member};
use super::tree::{Content, Directory, Metadata, Missing, Node, NodeId, ROOT, Tree};
use super::{attributes, limits};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// A layer's changes, with clean paths. The files' data is already on the disk.
pub struct Layer<'a> {
    part: &'a str,
    whiteouts: Vec<Vec<u8>>,
    additions: Vec<(Vec<u8>, Addition)>,
}

enum Addition {
    Node(Node),
    HardLink(Vec<u8>),
}

impl<'a> Layer<'a> {
    pub fn read(part: &'a str, input: impl Read, tree: &mut Tree, disk: &mut Disk) -> Result<Self> {
        let mut layer = Self {
            part,
            whiteouts: Vec::new(),
            additions: Vec::new(),
        };
        let mut reader = tar::Reader::new(part, input);
        let mut buffer = vec![0; BUFFER_SIZE];
        while let Some(member) = reader.next()? {
            let path = tar::clean(&member.path);
            let metadata = layer.metadata(&member)?;
            tree.count_entry(path.len() + member.target.len() + metadata.attributes.len())?;
            if path.contains(&0) || member.target.contains(&0) {
                return Err(layer.bad(&path, "has a NUL byte in its name or target"));
            }
            let (directory, name) = tar::split(&path);
            // AUFS left directories of its own in old layers.
            if components(directory).any(|name| name.starts_with(WHITEOUT)) {
                continue;
            }
            if name.starts_with(WHITEOUT) {
                layer.whiteouts.push(path);
                continue;
            }
            let content = match member.kind {
                EntryType::Link => {
                    let target = tar::clean(&member.target);
                    layer.additions.push((path, Addition::HardLink(target)));
                    continue;
                }
                EntryType::Regular => layer.copy(&member, &mut reader, disk, &mut buffer)?,
                EntryType::Directory => Content::Directory(Directory::default()),
                EntryType::Symlink if member.target.is_empty() => {
                    return Err(layer.bad(&path, "is a symbolic link without a target"));
                }
                EntryType::Symlink => Content::Symlink(member.target.into()),
                EntryType::Char => Content::CharacterDevice(layer.device(&member)?),
                EntryType::Block => Content::BlockDevice(layer.device(&member)?),
                EntryType::Fifo => Content::Fifo,
                _ => return Err(layer.bad(&path, "is of an unknown type")),
            };
            let node = Node { metadata, content };
            layer.additions.push((path, Addition::Node(node)));
        }
        Ok(layer)
    }

    fn metadata(&self, member: &Member) -> Result<Metadata> {
        let id =
            |id| u32::try_from(id).map_err(|_| self.bad(&member.path, "has an impossible owner"));
        let permissions = match member.kind {
            EntryType::Symlink => 0o777,
            _ => (member.mode & 0o7777) as u16,
        };
        Ok(Metadata {
            permissions,
            uid: id(member.uid)?,
            gid: id(member.gid)?,
            seconds: member.seconds,
            nanoseconds: member.nanoseconds,
            attributes: attributes::encode(&member.attributes)?,
        })
    }

    /// Linux's 32-bit encoding, in which the major number splits the minor.
    fn device(&self, member: &Member) -> Result<u32> {
        if member.major >= 1 << 12 || member.minor >= 1 << 20 {
            return Err(self.bad(&member.path, "has an impossible device number"));
        }
        Ok(member.minor & 0xff | member.major << 8 | (member.minor & !0xff) << 12)
    }

    fn copy(
        &self,
        member: &Member,
        data: &mut impl Read,
        disk: &mut Disk,
        buffer: &mut [u8],
    ) -> Result<Content> {
        let first_block = disk.start_block()?;
        let start = disk.position();
        limits::SIZE.check(start + member.size)?;
        for extent in &member.extents {
            disk.zero_until(start + extent.offset)?;
            let mut data = data.take(extent.length);
            loop {
                match data.read(buffer) {
                    Ok(0) => break,
                    Ok(length) => disk.write(&buffer[..length])?,
                    Err(cause) => return Err(Error::reading(self.part, cause)),
                }
            }
        }
        disk.zero_until(start + member.size)?;
        Ok(Content::File {
            first_block,
            size: member.size,
        })
    }

    /// Whiteouts hide only what lower layers have, wherever they stand in this one, so they go first.
    pub fn apply(mut self, tree: &mut Tree) -> Result<()> {
        if !self.whiteouts.is_empty() {
            self.apply_whiteouts(tree)?;
        }
        for (path, addition) in std::mem::take(&mut self.additions) {
            self.add(tree, &path, addition)?;
        }
        Ok(())
    }

    fn apply_whiteouts(&mut self, tree: &mut Tree) -> Result<()> {
        // Outer ones first, because they may remove a link that an inner one would follow.
        self.whiteouts
            .sort_by_cached_key(|path| components(path).count());
        let added = self.additions.iter().map(|(path, _)| &path[..]).collect();
        for path in &self.whiteouts {
            let (directory, name) = tar::split(path);
            match lower_directory(tree, directory, &added)? {
                Some(parent) if name == OPAQUE => tree.remove_children(parent),
                Some(parent) => tree.remove(parent, &name[WHITEOUT.len()..]),
                None => {}
            }
        }
        Ok(())
    }

    fn add(&self, tree: &mut Tree, path: &[u8], addition: Addition) -> Result<()> {
        if path.is_empty() {
            return match addition {
                Addition::Node(node) if node.directory().is_some() => {
                    tree.set_metadata(ROOT, node.metadata);
                    Ok(())
                }
                _ => Err(self.bad(path, "is no directory")),
            };
        }
        let (directory, name) = tar::split(path);
        let parent = tree
            .resolve(ROOT, directory, Missing::Create)?
            .ok_or_else(|| self.bad(path, "is below something that is no directory"))?;
        match addition {
            Addition::Node(node) => tree.put(parent, name, node).map(drop),
            Addition::HardLink(target) => {
                let (target_directory, target_name) = tar::split(&target);
                let target = tree
                    .resolve(ROOT, target_directory, Missing::Stop)?
                    .and_then(|directory| tree.child(directory, target_name))
                    .filter(|&target| tree.node(target).directory().is_none())
                    .ok_or_else(|| self.bad(path, "is a hard link to no file"))?;
                tree.link(parent, name, target)
            }
        }
    }

    fn bad(&self, path: &[u8], problem: &str) -> Error {
        let path = String::from_utf8_lossy(path);
        Error::damaged(self.part, format!("/{path:.200} {problem}"))
    }
}

/// Finds the directory of the lower layers in which a whiteout acts. There is none beyond a link
/// that this layer replaces, which it does when it turns a link into an opaque directory.
fn lower_directory(tree: &mut Tree, path: &[u8], added: &HashSet<&[u8]>) -> Result<Option<NodeId>> {
    let mut current = ROOT;
    let mut start = 0;
    for name in components(path) {
        let end = start + name.len();
        start = end + 1;
        let is_link = tree
            .child(current, name)
            .is_some_and(|child| matches!(tree.node(child).content, Content::Symlink(_)));
        if is_link && added.contains(&path[..end]) {
            return Ok(None);
        }
        match tree.resolve(current, name, Missing::Stop)? {
            Some(next) => current = next,
            None => return Ok(None),
        }
    }
    Ok(Some(current))
}

fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
        .filter(|name| !name.is_empty())
}
