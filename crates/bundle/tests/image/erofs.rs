//! Reads a disk back, since `fsck.erofs` extracts owners and devices only for root, and in Debian 12
//! no attributes.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use tallyvm_bundle::image::Image;

#[derive(Debug, Clone, PartialEq)]
pub struct Inode {
    pub number: usize,
    pub mode: usize,
    pub owner: [usize; 2],
    pub links: usize,
    pub time: (i64, usize),
    pub device: usize,
    /// By the prefix's index and the rest of the name.
    pub attributes: BTreeMap<(u8, String), Vec<u8>>,
    pub data: Vec<u8>,
}

/// Has `fsck.erofs` check the disk, and returns its files by their paths. The root's is empty.
pub fn read(image: &Image) -> BTreeMap<String, Inode> {
    let check = Command::new("fsck.erofs")
        .arg("--extract")
        .arg(&image.disk)
        .output()
        .unwrap();
    assert!(
        check.status.success() && check.stderr.is_empty(),
        "{check:?}"
    );
    let disk = fs::read(&image.disk).unwrap();
    assert_eq!(disk.len(), number(&disk, 1024 + 36, 4) * 4096);
    let root = number(&disk, 1024 + 14, 2);
    let mut files = BTreeMap::new();
    walk(&disk, "", root, root, &mut files);
    files
}

/// The paths, each followed by `/`, by `>` and a link's target, or by `=` and a file's data.
pub fn summary(image: &Image) -> String {
    let files = read(image);
    let words = files.iter().skip(1).map(|(path, inode)| {
        let data = String::from_utf8_lossy(&inode.data);
        match inode.mode >> 12 {
            0o04 => format!("{path}/"),
            0o12 => format!("{path}>{data}"),
            _ => format!("{path}={data}"),
        }
    });
    words.collect::<Vec<_>>().join(" ")
}

fn number(bytes: &[u8], offset: usize, size: usize) -> usize {
    let mut value = [0; 8];
    value[..size].copy_from_slice(&bytes[offset..][..size]);
    usize::from_le_bytes(value)
}

fn walk(disk: &[u8], path: &str, nid: usize, parent: usize, files: &mut BTreeMap<String, Inode>) {
    let inode = read_inode(disk, nid);
    if inode.mode >> 12 == 0o04 {
        let entries: Vec<_> = inode.data.chunks(4096).flat_map(read_entries).collect();
        assert!(entries.is_sorted_by(|first, second| first.0 < second.0));
        for (name, child) in entries {
            match name {
                b"." => assert_eq!(child, nid),
                b".." => assert_eq!(child, parent),
                _ => {
                    let path = format!("{path}/{}", name.escape_ascii());
                    walk(disk, path.trim_start_matches('/'), child, nid, files);
                }
            }
        }
    }
    files.insert(path.into(), inode);
}

fn read_entries(block: &[u8]) -> Vec<(&[u8], usize)> {
    let count = number(block, 8, 2) / 12;
    let start = |index| {
        if index < count {
            number(block, index * 12 + 8, 2)
        } else {
            block.len()
        }
    };
    let entry = |index| {
        let name = block[start(index)..start(index + 1)]
            .split(|&byte| byte == 0)
            .next();
        (name.unwrap(), number(block, index * 12, 8))
    };
    (0..count).map(entry).collect()
}

fn read_inode(disk: &[u8], nid: usize) -> Inode {
    let start = number(disk, 1024 + 40, 4) * 4096 + nid * 32;
    let field = |offset, size| number(disk, start + offset, size);
    let end = start + 64 + field(2, 2).checked_sub(1).map_or(0, |words| 12 + words * 4);
    let mut attributes = BTreeMap::new();
    let mut offset = start + 64 + 12;
    while offset < end {
        let name = &disk[offset + 4..][..number(disk, offset, 1)];
        let value = &disk[offset + 4 + name.len()..][..number(disk, offset + 2, 2)];
        attributes.insert(
            (disk[offset + 1], name.escape_ascii().to_string()),
            value.into(),
        );
        offset += 4 + (name.len() + value.len()).next_multiple_of(4);
    }
    let size = field(8, 8);
    let data = match field(0, 2) {
        1 if size == 0 => &[],
        1 => &disk[field(16, 4) * 4096..][..size],
        5 => {
            assert!(
                end % 4096 + size <= 4096,
                "inline data stays within its block"
            );
            &disk[end..][..size]
        }
        format => panic!("the inode has the format {format}"),
    };
    Inode {
        number: nid,
        mode: field(4, 2),
        owner: [field(24, 4), field(28, 4)],
        links: field(44, 4),
        time: ((field(32, 8) as u64).cast_signed(), field(40, 4)),
        device: field(16, 4),
        attributes,
        data: data.into(),
    }
}
