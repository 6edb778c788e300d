use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::*;
use crate::sys::{MIB, PAGE, to_usize};

const SIZE: u64 = 64 * MIB;

fn contents(memory: &GuestRam) -> Vec<u8> {
    let mut bytes = vec![0; to_usize(SIZE)];
    memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
    bytes
}

fn on_tmpfs() -> File {
    memfd_create("memory", MemfdFlags::CLOEXEC).unwrap().into()
}

/// Fills runs of pages that lie apart, more of them than a clone maps. Returns all of the file.
fn scatter(file: &File) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = vec![0; to_usize(SIZE)];
    file.set_len(SIZE).unwrap();
    for offset in (0..SIZE / 2).step_by(to_usize(32 * PAGE)) {
        let run = &mut bytes[to_usize(offset)..][..to_usize(random.u64(1..24) * PAGE)];
        run.fill(random.u8(1..));
        file.write_all_at(run, offset).unwrap();
    }
    bytes
}

#[test]
fn memory_of_any_size_is_aligned_for_huge_pages() {
    for mib in [1, 129, 255, 3 * 1024 + 1] {
        let ranges = [0..mib * MIB, 4096 * MIB..4097 * MIB];
        for region in map(ranges, &Anonymous, false).unwrap().iter() {
            assert!(region.as_ptr().addr().is_multiple_of(2 << 20), "{mib} MiB");
        }
    }
}

#[test]
fn reading_a_clone_leaves_the_holes_of_a_file_on_a_tmpfs() {
    let file = on_tmpfs();
    let expected = scatter(&file);
    let image = Image::new(file, &[]).unwrap();
    let blocks = || image.file.metadata().unwrap().blocks();
    let before = blocks();
    assert!(contents(&map(Some(0..SIZE), &image, false).unwrap()) == expected);
    assert_eq!(blocks(), before);
}

#[test]
fn a_clones_discarded_pages_are_zeros_and_dirty_however_scattered() {
    for file in [on_tmpfs(), tempfile::tempfile().unwrap()] {
        let mut expected = scatter(&file);
        let memory = map(Some(0..SIZE), &Image::new(file, &[]).unwrap(), true).unwrap();
        let region = memory.iter().next().unwrap();
        for page in (0..SIZE / PAGE).step_by(2).chain(1001..1100) {
            region.discard(page * PAGE..(page + 1) * PAGE);
            expected[to_usize(page * PAGE)..][..to_usize(PAGE)].fill(0);
            assert!(region.dirty_pages().unwrap().is_bit_set(to_usize(page)));
        }
        assert!(contents(&memory) == expected);
    }
}
