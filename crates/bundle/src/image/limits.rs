//! The limits on an image. `docs/images.md` states them too.

use super::error::{Error, Result};

/// A largest amount, and how a message names it.
pub struct Limit {
    pub most: u64,
    text: &'static str,
}

impl Limit {
    const fn new(most: u64, text: &'static str) -> Self {
        Self { most, text }
    }

    pub fn check(&self, amount: impl TryInto<u64>) -> Result<()> {
        match amount.try_into() {
            Ok(amount) if amount <= self.most => Ok(()),
            _ => Err(Error::TooLarge { limit: self.text }),
        }
    }
}

/// It applies to the stored layers, to the decompressed layers, and to the files' data.
pub const SIZE: Limit = Limit::new(64 << 30, "64 GiB of unpacked data");
/// Directories that an entry only implies count too.
pub const ENTRIES: Limit = Limit::new(2_000_000, "2,000,000 entries");
/// This bounds memory. It bounds time too, because a link's target counts whenever it is followed.
pub const METADATA: Limit = Limit::new(512 << 20, "512 MiB of paths and extended attributes");
pub const LAYERS: Limit = Limit::new(256, "256 layers");
pub const JSON: Limit = Limit::new(8 << 20, "8 MiB for a manifest or configuration");
pub const NESTING: Limit = Limit::new(8, "8 nested indexes");
pub const MEMBERS: Limit = Limit::new(20_000, "20,000 files in its archive");
pub const DEPTH: Limit = Limit::new(256, "256 nested directories");
pub const PATH: Limit = Limit::new(4095, "4,095 bytes for a path");
pub const NAME: Limit = Limit::new(255, "255 bytes for a name");
pub const LINKS: Limit = Limit::new(40, "40 symbolic links in one path");
pub const ATTRIBUTE: Limit = Limit::new(65_535, "65,535 bytes for an extended attribute");
pub const ATTRIBUTES: Limit = Limit::new(128 << 10, "128 KiB of extended attributes for a file");
pub const HEADER: Limit = Limit::new(4 << 20, "4 MiB of headers for an entry");
