//! Encodes a file's extended attributes as EROFS stores them after an inode.

use std::collections::BTreeMap;

use super::error::Result;
use super::limits;

const HEADER_SIZE: usize = 12;

/// Returns nothing if no attribute is kept, and otherwise a multiple of four bytes.
pub fn encode(attributes: &[(Vec<u8>, Vec<u8>)]) -> Result<Box<[u8]>> {
    // Of two records for one name, the last counts.
    let mut kept = BTreeMap::new();
    for (name, value) in attributes {
        if let Some(key) = index_and_suffix(name) {
            limits::NAME.check(name.len())?;
            limits::ATTRIBUTE.check(value.len())?;
            kept.insert(key, value);
        }
    }
    if kept.is_empty() {
        return Ok(Box::default());
    }
    let mut bytes = vec![0; HEADER_SIZE];
    for ((index, suffix), value) in kept {
        bytes.extend(&suffix.len().to_le_bytes()[..1]);
        bytes.push(index);
        bytes.extend(&value.len().to_le_bytes()[..2]);
        bytes.extend(suffix);
        bytes.extend(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    limits::ATTRIBUTES.check(bytes.len())?;
    Ok(bytes.into())
}

/// The inode's `i_xattr_icount`, in which the header counts as one word.
pub fn count(encoded: &[u8]) -> u16 {
    let words = encoded
        .len()
        .checked_sub(HEADER_SIZE)
        .map(|size| size / 4 + 1);
    words.and_then(|words| words.try_into().ok()).unwrap_or(0)
}

fn index_and_suffix(name: &[u8]) -> Option<(u8, &[u8])> {
    // The guest puts an overlay on the disk, which would obey these.
    if name.starts_with(b"trusted.overlay.") || name.contains(&0) {
        return None;
    }
    match name {
        b"system.posix_acl_access" => Some((2, &[])),
        b"system.posix_acl_default" => Some((3, &[])),
        _ => [(1, "user."), (4, "trusted."), (6, "security.")]
            .into_iter()
            .find_map(|(index, prefix)| Some((index, name.strip_prefix(prefix.as_bytes())?)))
            .filter(|(_, suffix)| !suffix.is_empty()),
    }
}
