//! The guest's memory. What lies behind it is chosen in one place, by a [`Backend`].

mod backend;
mod image;
mod kvm;
mod mapping;
mod region;
mod shared;
#[cfg(test)]
mod tests;

pub use backend::{Anonymous, Backend, GuestRam, map};
pub use image::Image;
pub use kvm::{attach, forget_dirty_pages, gather_dirty_pages};
pub use region::Region;
pub use shared::Shared;
