//! Turns container images into disks, and caches them.
//!
//! An image is never unpacked onto the host's file system. Its layers are streamed into one
//! read-only EROFS disk, so reading it needs no root, and no entry can land outside the cache.
//! `docs/images.md` is the manual.

mod archive;
mod attributes;
mod blob;
mod cache;
mod compression;
mod digest;
mod disk;
mod erofs;
mod error;
mod layer;
mod limits;
mod local;
mod manifest;
mod name;
mod reference;
#[cfg(feature = "registry")]
mod registry;
mod store;
mod tar;
mod tree;
mod types;
mod unpack;

pub use cache::Cache;
pub use error::Error;
pub use types::{Entry, Image, Progress};
