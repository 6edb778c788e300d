//! The image's files, in memory, without their data.

use std::collections::BTreeMap;

use super::error::Result;
use super::limits;

/// A node's place in the tree. Hard links share one.
pub type NodeId = usize;
pub const ROOT: NodeId = 0;

pub struct Node {
    pub metadata: Metadata,
    pub content: Content,
}

#[derive(Default)]
pub struct Metadata {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub seconds: i64,
    pub nanoseconds: u32,
    /// As `attributes::encode` returns them.
    pub attributes: Box<[u8]>,
}

pub enum Content {
    Directory(Directory),
    File { first_block: u32, size: u64 },
    Symlink(Box<[u8]>),
    CharacterDevice(u32),
    BlockDevice(u32),
    Fifo,
}

#[derive(Default)]
pub struct Directory {
    pub children: BTreeMap<Box<[u8]>, NodeId>,
    pub parent: NodeId,
    depth: u32,
}

/// Nodes that a later layer removes stay here, but no directory names them.
pub struct Tree {
    nodes: Vec<Node>,
    entries: u64,
    metadata_size: usize,
}

impl Node {
    /// A directory that has no entry of its own.
    fn implied() -> Self {
        Self {
            metadata: Metadata {
                permissions: 0o755,
                ..Metadata::default()
            },
            content: Content::Directory(Directory::default()),
        }
    }

    pub fn directory(&self) -> Option<&Directory> {
        match &self.content {
            Content::Directory(directory) => Some(directory),
            _ => None,
        }
    }
}

impl Tree {
    pub fn new() -> Self {
        Self {
            nodes: vec![Node::implied()],
            entries: 0,
            metadata_size: 0,
        }
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }

    /// Counts an entry, and the memory that it needs, against the limits.
    pub fn count_entry(&mut self, metadata_size: usize) -> Result<()> {
        self.entries += 1;
        limits::ENTRIES.check(self.entries)?;
        self.count_metadata(metadata_size)
    }

    fn count_metadata(&mut self, size: usize) -> Result<()> {
        self.metadata_size += size;
        limits::METADATA.check(self.metadata_size)
    }

    pub fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self.node(parent).directory()?.children.get(name).copied()
    }

    /// Adds a node in place of whatever had its name. A directory keeps the old one's children.
    pub fn put(&mut self, parent: NodeId, name: &[u8], mut node: Node) -> Result<NodeId> {
        if let Content::Directory(directory) = &mut node.content {
            if let Some(old) = self.child(parent, name)
                && self.node(old).directory().is_some()
            {
                self.set_metadata(old, node.metadata);
                return Ok(old);
            }
            directory.parent = parent;
            directory.depth = self.node(parent).directory().map_or(0, |above| above.depth) + 1;
            limits::DEPTH.check(directory.depth)?;
        }
        let id = self.nodes.len();
        self.nodes.push(node);
        self.link(parent, name, id)?;
        Ok(id)
    }

    pub fn set_metadata(&mut self, id: NodeId, metadata: Metadata) {
        self.nodes[id].metadata = metadata;
    }

    /// Gives a node a name. A directory must have only one.
    pub fn link(&mut self, parent: NodeId, name: &[u8], id: NodeId) -> Result<()> {
        limits::NAME.check(name.len())?;
        if let Content::Directory(directory) = &mut self.nodes[parent].content {
            directory.children.insert(name.into(), id);
        }
        Ok(())
    }

    pub fn remove(&mut self, parent: NodeId, name: &[u8]) {
        if let Content::Directory(directory) = &mut self.nodes[parent].content {
            directory.children.remove(name);
        }
    }

    pub fn remove_children(&mut self, parent: NodeId) {
        if let Content::Directory(directory) = &mut self.nodes[parent].content {
            directory.children.clear();
        }
    }

    /// Finds a directory as the guest would, so symbolic links stay within the image. Returns
    /// `None` if something on the way is no directory, or is missing and may not be created.
    pub fn resolve(
        &mut self,
        start: NodeId,
        path: &[u8],
        missing: Missing,
    ) -> Result<Option<NodeId>> {
        self.walk(start, path, missing, &mut 0)
    }

    fn walk(
        &mut self,
        start: NodeId,
        path: &[u8],
        missing: Missing,
        links: &mut u32,
    ) -> Result<Option<NodeId>> {
        let mut current = if path.starts_with(b"/") { ROOT } else { start };
        for name in path.split(|&byte| byte == b'/') {
            let next = match name {
                b"" | b"." => continue,
                b".." => self
                    .node(current)
                    .directory()
                    .map(|directory| directory.parent),
                _ => self.enter(current, name, missing, links)?,
            };
            match next {
                Some(next) => current = next,
                None => return Ok(None),
            }
        }
        Ok(Some(current))
    }

    fn enter(
        &mut self,
        parent: NodeId,
        name: &[u8],
        missing: Missing,
        links: &mut u32,
    ) -> Result<Option<NodeId>> {
        let Some(child) = self.child(parent, name) else {
            if missing == Missing::Stop {
                return Ok(None);
            }
            self.count_entry(name.len())?;
            return self.put(parent, name, Node::implied()).map(Some);
        };
        match &self.node(child).content {
            Content::Directory(_) => Ok(Some(child)),
            Content::Symlink(target) => {
                let target = target.clone();
                *links += 1;
                limits::LINKS.check(*links)?;
                self.count_metadata(target.len())?;
                self.walk(parent, &target, missing, links)
            }
            _ => Ok(None),
        }
    }
}

/// What to do about a missing directory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Create,
    Stop,
}
