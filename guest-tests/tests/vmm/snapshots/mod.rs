//! Snapshots, and their clones.

mod cost;
mod devices;
mod format;
mod sampling;
mod storage;
