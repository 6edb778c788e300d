//! The guest's memory, which also holds its files.

use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::sys::{self, O_NONBLOCK};

const TMPFS_MAGIC: u64 = 0x0102_1994;
const RAMFS_MAGIC: u64 = 0x8584_58f6;
/// What files must leave for the agent, and for the program to say that they do not fit.
const RESERVE: u64 = 4 << 20;

/// The bytes that further files can have.
fn room_for_files() -> Option<u64> {
    let figures = fs::read_to_string("/proc/meminfo").ok()?;
    let line = figures
        .lines()
        .find_map(|it| it.strip_prefix("MemAvailable:"))?;
    let kibibytes: u64 = line.trim_end_matches("kB").trim().parse().ok()?;
    // The kernel spends a little more on keeping track of each page.
    let room = (kibibytes - kibibytes / 64) * 1024;
    Some(room.saturating_sub(RESERVE).max(room / 2))
}

/// The options of a tmpfs at `place` that may fill the memory, but not exhaust it.
pub fn tmpfs_limits(place: impl AsRef<Path>) -> String {
    let used = match sys::file_system(place) {
        Ok(it) if it.magic == TMPFS_MAGIC => (it.blocks - it.free_blocks) * it.block_size,
        _ => 0,
    };
    // A size of 0 means no limit.
    let size = room_for_files().map_or(0, |room| used + room);
    format!("size={size},nr_inodes=0")
}

/// A ramfs fills a file's holes when they are read, and never frees them.
pub fn has_room_to_read(path: &Path, file: &Metadata) -> bool {
    let holes = file.len().saturating_sub(file.blocks() * 512);
    let is_on_ramfs = || sys::file_system(path).is_ok_and(|it| it.magic == RAMFS_MAGIC);
    holes == 0 || !is_on_ramfs() || room_for_files().is_none_or(|room| holes <= room)
}

/// Looks out for a lack of memory while a program runs.
///
/// It reads the kernel's log, since a small kernel keeps no count of the processes that it kills.
pub struct Shortage {
    log: Option<File>,
}

impl Shortage {
    pub fn watch() -> Self {
        let mut options = File::options();
        let log = options
            .read(true)
            .custom_flags(O_NONBLOCK)
            .open("/dev/kmsg");
        let at_end = log.and_then(|mut log| log.seek(SeekFrom::End(0)).and(Ok(log)));
        Self { log: at_end.ok() }
    }

    /// A process that was killed always counts. A refusal counts only if the program has failed,
    /// for many try a large allocation and then do without.
    pub fn has_struck(self, has_failed: bool) -> bool {
        let log = self.log.map(messages).unwrap_or_default();
        let has_killed = log.contains("invoked oom-killer") || log.contains("Out of memory: Kill");
        let has_refused =
            || log.contains("not enough memory for the allocation") || files_are_at_their_limit();
        has_killed || has_failed && has_refused()
    }
}

fn messages(mut log: File) -> String {
    /// A program could keep the log growing for as long as it is read.
    const MAX_RECORDS: usize = 10_000;
    let mut messages = String::new();
    let mut record = [0; 8192];
    for _ in 0..MAX_RECORDS {
        match log.read(&mut record) {
            Ok(length) => messages += &String::from_utf8_lossy(&record[..length]),
            // The oldest records have been overwritten.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(_) => break,
        }
    }
    messages
}

fn files_are_at_their_limit() -> bool {
    let mut systems = [".", "/tmp", "/dev/shm"]
        .into_iter()
        .flat_map(sys::file_system);
    systems.any(|it| it.magic == TMPFS_MAGIC && it.blocks > 0 && it.free_blocks == 0)
}
