//! Ends a disk of file data with the metadata that makes it an EROFS file system.
//!
//! The format is defined in Linux's `fs/erofs/erofs_fs.h`. Only what Linux 5.4 knows is used:
//! uncompressed files in consecutive blocks, 64-byte inodes, and attributes next to their inode.
//! The disk has the superblock, the files' data, the long directories and links, and the inodes.

use std::borrow::Cow;

use super::attributes;
use super::disk::{BLOCK_SIZE, Disk};
use super::error::Result;
use super::tree::{Content, Directory, Node, NodeId, ROOT, Tree};

const SUPERBLOCK_OFFSET: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// Says that an inode's time is its time of modification. Older kernels may ignore it.
const FEATURE_COMPAT_MTIME: u32 = 2;
const INODE_SIZE: usize = 64;
/// An inode's number, its nid, is its offset in the metadata in these units.
const SLOT_SIZE: usize = 32;
/// The root comes first, but not at 0, because `readdir` takes that number for a deleted file.
const ROOT_NID: u16 = 2;
const DIRENT_SIZE: usize = 12;
const FORMAT_EXTENDED: u16 = 1;
const FORMAT_INLINE: u16 = 2 << 1;

#[derive(Clone, Copy, Default)]
struct Inode {
    offset: usize,
    links: u32,
    /// Whether a directory's entries or a link's target follow the inode, within its block.
    is_inline: bool,
    first_block: u32,
}

struct Layout<'a> {
    tree: &'a Tree,
    /// The nodes that have a name, with siblings together.
    order: Vec<NodeId>,
    /// By node.
    inodes: Vec<Inode>,
}

pub fn finish(tree: &Tree, mut disk: Disk) -> Result<()> {
    let mut layout = Layout::count_links(tree);
    layout.place_inodes();
    for &id in &layout.order {
        if !layout.inodes[id].is_inline {
            let body = layout.body(id);
            if !body.is_empty() {
                layout.inodes[id].first_block = disk.start_block()?;
                disk.write(&body)?;
            }
        }
    }
    let metadata_block = disk.start_block()?;
    let metadata_start = disk.position();
    for (serial, &id) in (1..).zip(&layout.order) {
        disk.zero_until(metadata_start + layout.inodes[id].offset as u64)?;
        disk.write(&layout.encode_inode(id, serial))?;
    }
    let blocks = disk.start_block()?;

    let mut start = vec![0; SUPERBLOCK_OFFSET];
    start.extend(MAGIC.to_le_bytes());
    start.extend([0; 4]); // No checksum.
    start.extend(FEATURE_COMPAT_MTIME.to_le_bytes());
    start.extend(&BLOCK_SIZE.ilog2().to_le_bytes()[..2]);
    start.extend(ROOT_NID.to_le_bytes());
    start.extend((layout.order.len() as u64).to_le_bytes());
    start.extend([0; 12]); // No time of building, so that an image always gives the same disk.
    start.extend(blocks.to_le_bytes());
    start.extend(metadata_block.to_le_bytes());
    disk.finish(&start)
}

impl<'a> Layout<'a> {
    fn count_links(tree: &'a Tree) -> Self {
        let mut inodes = vec![Inode::default(); tree.node_count()];
        let mut order = vec![ROOT];
        inodes[ROOT].links = 1;
        let mut visited = 0;
        while let Some(&id) = order.get(visited) {
            visited += 1;
            let Some(directory) = tree.node(id).directory() else {
                continue;
            };
            // For its own `.`.
            inodes[id].links += 1;
            for &child in directory.children.values() {
                if inodes[child].links == 0 {
                    order.push(child);
                }
                inodes[child].links += 1;
                // For the child's `..`.
                inodes[id].links += u32::from(tree.node(child).directory().is_some());
            }
        }
        Self {
            tree,
            order,
            inodes,
        }
    }

    fn place_inodes(&mut self) {
        let mut offset = usize::from(ROOT_NID) * SLOT_SIZE;
        for &id in &self.order {
            let mut size = INODE_SIZE + self.tree.node(id).metadata.attributes.len();
            let body_size = self.body(id).len();
            let room = BLOCK_SIZE - offset % BLOCK_SIZE;
            // The root cannot move to the next block.
            let most = if id == ROOT { room } else { BLOCK_SIZE };
            let is_inline = body_size > 0 && size + body_size <= most;
            if is_inline {
                size += body_size;
                if size > room {
                    offset += room;
                }
            }
            self.inodes[id].offset = offset;
            self.inodes[id].is_inline = is_inline;
            // Early kernels misread an inode that crosses the end of a block.
            offset = (offset + size).next_multiple_of(INODE_SIZE);
        }
    }

    /// The data that is not yet on the disk. Its size does not depend on the inodes' places.
    fn body(&self, id: NodeId) -> Cow<'a, [u8]> {
        match &self.tree.node(id).content {
            Content::Directory(directory) => self.encode_directory(id, directory).into(),
            Content::Symlink(target) => Cow::Borrowed(target),
            _ => Cow::Borrowed(&[]),
        }
    }

    /// Each block has records and then their names. The kernel searches them by bisection, so even
    /// `.` and `..` are in order.
    fn encode_directory(&self, id: NodeId, directory: &Directory) -> Vec<u8> {
        let children = directory.children.iter();
        let mut entries: Vec<_> = children.map(|(name, &id)| (&name[..], id)).collect();
        entries.extend([(&b"."[..], id), (&b".."[..], directory.parent)]);
        entries.sort();

        let mut bytes = Vec::new();
        let mut rest = &entries[..];
        while !rest.is_empty() {
            let mut size = 0;
            let fitting = rest.iter().take_while(|(name, _)| {
                size += DIRENT_SIZE + name.len();
                size <= BLOCK_SIZE
            });
            let block = &rest[..fitting.count()];
            rest = &rest[block.len()..];

            bytes.resize(bytes.len().next_multiple_of(BLOCK_SIZE), 0);
            let mut name_offset = block.len() * DIRENT_SIZE;
            for &(name, id) in block {
                bytes.extend(((self.inodes[id].offset / SLOT_SIZE) as u64).to_le_bytes());
                bytes.extend(&name_offset.to_le_bytes()[..2]);
                bytes.extend([file_type(self.tree.node(id)).in_dirent, 0]);
                name_offset += name.len();
            }
            bytes.extend(block.iter().flat_map(|(name, _)| *name));
        }
        bytes
    }

    fn encode_inode(&self, id: NodeId, serial: u32) -> Vec<u8> {
        let node = self.tree.node(id);
        let metadata = &node.metadata;
        let inode = self.inodes[id];
        let body = self.body(id);
        let size = match node.content {
            Content::File { size, .. } => size,
            _ => body.len() as u64,
        };
        let block_or_device = match node.content {
            Content::File { first_block, .. } => first_block,
            Content::CharacterDevice(device) | Content::BlockDevice(device) => device,
            _ => inode.first_block,
        };
        let data_layout = if inode.is_inline { FORMAT_INLINE } else { 0 };

        let mut bytes = Vec::with_capacity(INODE_SIZE);
        bytes.extend((FORMAT_EXTENDED | data_layout).to_le_bytes());
        bytes.extend(attributes::count(&metadata.attributes).to_le_bytes());
        bytes.extend((file_type(node).in_mode | metadata.permissions).to_le_bytes());
        bytes.extend([0; 2]);
        bytes.extend(size.to_le_bytes());
        bytes.extend(block_or_device.to_le_bytes());
        bytes.extend(serial.to_le_bytes());
        bytes.extend(metadata.uid.to_le_bytes());
        bytes.extend(metadata.gid.to_le_bytes());
        bytes.extend(metadata.seconds.to_le_bytes());
        bytes.extend(metadata.nanoseconds.to_le_bytes());
        bytes.extend(inode.links.to_le_bytes());
        bytes.resize(INODE_SIZE, 0);
        bytes.extend(&metadata.attributes);
        if inode.is_inline {
            bytes.extend(body.iter());
        }
        bytes
    }
}

struct FileType {
    in_mode: u16,
    in_dirent: u8,
}

fn file_type(node: &Node) -> FileType {
    let new = |in_mode, in_dirent| FileType { in_mode, in_dirent };
    match node.content {
        Content::File { .. } => new(0o100_000, 1),
        Content::Directory(_) => new(0o040_000, 2),
        Content::CharacterDevice(_) => new(0o020_000, 3),
        Content::BlockDevice(_) => new(0o060_000, 4),
        Content::Fifo => new(0o010_000, 5),
        Content::Symlink(_) => new(0o120_000, 7),
    }
}
