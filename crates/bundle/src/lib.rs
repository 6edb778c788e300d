//! Gets the host's programs, libraries and files into a guest.
//!
//! [`Contents`] lists what the guest should have. [`Contents::pack`] adds the interpreters and
//! shared libraries that the programs need, and returns an [`Archive`], which is an initramfs.
//! Programs and libraries keep the paths that they have on the host, so that a profile made in the
//! guest names files that exist on the host.
//!
//! The programs may be hostile, so this crate only reads them and never runs anything.
//!
//! This crate is an internal part of `tallyvm`, and changes with it.

#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod archive;
mod bundle;
mod contents;
mod elf;
mod environment;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "image")]
pub mod image;
mod input;
mod layout;
mod ld_cache;
mod libraries;
mod library_search;
mod modules;
mod network;
mod newc;
mod overlay;
mod root_disk;
mod setup;
mod shebang;
mod tree;
mod working_files;

pub use archive::Archive;
pub use contents::{Contents, Mount, Root, is_named_like_perf};
pub use error::{Error, Result};
pub use input::Input;
pub use layout::kernel_arguments;
pub use modules::{ModuleIndex, resolve_modules};
pub use network::Ipv4;
pub use overlay::Overlay;
pub use root_disk::RootDisk;
