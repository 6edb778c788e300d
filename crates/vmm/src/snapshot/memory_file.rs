//! The memory file: the guest's memory as it is, with holes for the pages that are zero or, in a
//! diff, unchanged.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::slice;

use kvm_ioctls::VmFd;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::format::Stamps;
use crate::error::{Context, Error, Result};
use crate::input::Input;
use crate::replacement::{Replacement, replacement_for};
use crate::x86::layout::{PAGE, SNAPSHOT_STAMPS};
use crate::x86::memory::{GuestMemoryMmap, file_offset, to_usize};

pub const WRITE: &str = "write the snapshot";
/// It holds the guest's secrets.
pub const MODE: u32 = 0o600;

type Page = [u8; 4096];

/// Says why `file` is not the whole memory of the snapshot that has these stamps.
pub fn check(file: &File, size: u64, stamps: &Stamps) -> Result<(), String> {
    let found = file.metadata().map_err(|error| error.to_string())?.len();
    if found != size {
        return Err(format!(
            "it has {found} bytes, and the guest's memory {size}; it is truncated, or not this \
             snapshot's memory"
        ));
    }
    match [0, 1].map(|index| has_stamp(file, index, stamps)) {
        [true, true] => Ok(()),
        [false, true] => Err("it is a diff; merge it over the memory that it follows".into()),
        [true, false] => Err(
            "it is from before or after this snapshot; merge the diffs up to \
            this one's, in their order"
                .into(),
        ),
        [false, false] => {
            Err("it is another snapshot's memory, or damaged; give this one's".into())
        }
    }
}

pub fn has_stamp(file: &File, index: usize, stamps: &Stamps) -> bool {
    let mut found = [0; _];
    file.read_exact_at(&mut found, SNAPSHOT_STAMPS[index])
        .is_ok()
        && found == stamps[index]
}

/// Adds the pages that the guest has written to those in the memory's own bitmaps.
pub fn gather_dirty_pages(vm: &VmFd, memory: &GuestMemoryMmap) -> Result<()> {
    for (slot, region) in (0..).zip(memory.iter()) {
        if let Some(bitmap) = region.get_mmap().bitmap() {
            let log = (vm.get_dirty_log(slot, region.size())).context("find the dirty pages")?;
            for (index, word) in log.into_iter().enumerate().filter(|&(_, word)| word != 0) {
                let bits = (0..64).filter(|bit| word >> bit & 1 == 1);
                bits.for_each(|bit| bitmap.set_bit(64 * index + bit));
            }
        }
    }
    Ok(())
}

pub fn forget_dirty_pages(memory: &GuestMemoryMmap) {
    (memory.iter()).for_each(|region| region.get_mmap().bitmap().iter().for_each(|it| it.reset()));
}

/// # Safety
///
/// Nothing may write to `memory` meanwhile.
pub unsafe fn write(memory: &GuestMemoryMmap, is_diff: bool, file: &File) -> io::Result<()> {
    for region in memory.iter() {
        let (mapping, start) = (region.get_mmap(), file_offset(region.start_addr().0));
        file.set_len(file.metadata()?.len().max(start + region.len()))?;
        // SAFETY: it is the whole mapping, which the caller keeps still.
        let bytes = unsafe { slice::from_raw_parts(region.as_ptr(), region.size()) };
        let pages: &[Page] = bytes.as_chunks().0;
        let is_wanted = |index| match mapping.bitmap() {
            Some(dirty) if is_diff => dirty.is_bit_set(index),
            _ => pages[index] != [0; _],
        };
        for run in runs(pages.len(), is_wanted) {
            let offset = start + run.start as u64 * PAGE;
            file.write_all_at(pages[run].as_flattened(), offset)?;
        }
    }
    Ok(())
}

fn runs(count: usize, is_wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Range<usize>> {
    let mut rest = 0..count;
    std::iter::from_fn(move || {
        let start = rest.find(|&index| is_wanted(index))?;
        Some(start..rest.find(|&index| !is_wanted(index)).unwrap_or(count))
    })
}

/// Copies all but the holes.
pub fn overlay(from: &File, to: &File) -> io::Result<()> {
    let (mut offset, mut buffer) = (0, vec![0; 1 << 20]);
    loop {
        offset = match rustix::fs::seek(from, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        let end = rustix::fs::seek(from, SeekFrom::Hole(offset))?;
        while offset < end {
            let chunk = &mut buffer[..to_usize(end - offset).min(1 << 20)];
            from.read_exact_at(chunk, offset)?;
            to.write_all_at(chunk, offset)?;
            offset += chunk.len() as u64;
        }
    }
}

pub fn merge(layers: [&Path; 2], merged: &Path) -> Result<()> {
    let [base, diff] = layers.map(|path| Input::check(path, "read the snapshot's memory"));
    let (base, diff) = (base?, diff?);
    if base.size != diff.size {
        return Err(Error::Config(format!(
            "{} and {} differ in size; give the memory files of one machine",
            base.path.display(),
            diff.path.display()
        )));
    }
    let layers = [base.open()?, diff.open()?];
    let write = || {
        let file = replacement_for(merged, MODE)?;
        file.as_file().set_len(base.size)?;
        (layers.iter()).try_for_each(|layer| overlay(layer, file.as_file()))?;
        file.replace_durably(merged)
    };
    write().file_context(WRITE, merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_just_the_wanted_pages() {
        let of =
            |pattern: &[u8]| Vec::from_iter(runs(pattern.len(), |index| pattern[index] == b'x'));
        assert_eq!(of(b"x.xx..x"), [0..1, 2..4, 6..7]);
        assert_eq!(of(b".."), []);
    }

    #[test]
    fn a_diffs_zeros_are_merged_and_its_holes_are_not() {
        let directory = tempfile::tempdir().unwrap();
        let [base, diff] = ["base", "diff"].map(|name| directory.path().join(name));
        std::fs::write(&base, [1; 3 << 12]).unwrap();
        let file = File::create(&diff).unwrap();
        file.set_len(3 << 12).unwrap();
        file.write_all_at(&[0; 4096], 4096).unwrap();
        merge([&base, &diff], &base).unwrap();
        let expected = [[1; 4096], [0; 4096], [1; 4096]];
        assert!(std::fs::read(base).unwrap() == expected.as_flattened());
    }
}
