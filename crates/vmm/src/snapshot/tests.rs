//! The files of a memory that the tests themselves change. No guest is needed.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use tempfile::TempDir;
use vm_memory::{Bytes, GuestAddress};

use super::lineage::Lineage;
use super::memory_file::{self, Pages};
use super::merge::merge;
use super::writer::{Contents, Files};
use crate::arch::x86::layout::SNAPSHOT_MARKS;
use crate::memory::{self, Anonymous, GuestRam};
use crate::sys::{Extents, MIB, PAGE, to_usize};

const SIZE: u64 = 2 * MIB;

struct Machine {
    directory: TempDir,
    memory: GuestRam,
    last: Option<Lineage>,
    random: fastrand::Rng,
}

impl Machine {
    /// It has a full snapshot, `full`.
    fn new() -> Self {
        let mut machine = Self {
            directory: TempDir::new().unwrap(),
            memory: memory::map(Some(0..SIZE), &Anonymous, true).unwrap(),
            last: None,
            random: fastrand::Rng::with_seed(1),
        };
        machine.save("full").unwrap();
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Changes some pages, one of them to zeros, and takes a diff if it can.
    fn save(&mut self, name: &str) -> Result<(), String> {
        for byte in [0, 1, 2, 3] {
            let address = GuestAddress(MIB + self.random.u64(..32) * PAGE);
            self.memory.write_slice(&[byte; 4096], address).unwrap();
        }
        let state = self.path("state");
        let memory = self.path(name);
        let last = self.last.as_ref();
        let files = Files::open(&state, &memory, &[], last).map_err(|it| it.to_string())?;
        let contents = Contents {
            state: name.into(),
            // SAFETY: only this thread has the memory.
            pages: unsafe { Pages::of(&self.memory, last.is_some()) },
            lineage: last.map_or_else(Lineage::new, Lineage::next).unwrap(),
        };
        files.prepare(&contents).unwrap();
        files.finish(&contents).unwrap();
        self.last = Some(contents.lineage);
        memory::forget_dirty_pages(&self.memory);
        Ok(())
    }

    fn merge(&self, base: &str, diff: &str, merged: &str) -> Result<(), String> {
        merge(&self.path(base), &self.path(diff), &self.path(merged)).map_err(|it| it.to_string())
    }

    /// As Firecracker's tools do, which check nothing.
    fn overlay(&self, diff: &str, base: &str) {
        let diff = File::open(self.path(diff)).unwrap();
        let base = File::options().write(true).open(self.path(base)).unwrap();
        memory_file::copy(&Extents::of_data(&diff).unwrap(), &diff, &base).unwrap();
    }

    /// A file that is accepted must hold the memory as it is now.
    fn load(&self, name: &str) -> Result<(), String> {
        let file = File::open(self.path(name)).unwrap();
        memory_file::check(&file, SIZE, self.last.as_ref().unwrap().stamps())?;
        let mut saved = fs::read(self.path(name)).unwrap();
        saved[to_usize(SNAPSHOT_MARKS.start)..to_usize(SNAPSHOT_MARKS.end)].fill(0);
        let mut actual = vec![0; saved.len()];
        self.memory
            .read_slice(&mut actual, GuestAddress(0))
            .unwrap();
        assert!(saved == actual, "{name} loads, and is wrong");
        Ok(())
    }
}

#[track_caller]
fn assert_refused(result: Result<(), String>, words: &str) {
    let refusal = result.unwrap_err();
    assert!(refusal.contains(words), "{refusal}");
}

#[test]
fn a_long_chain_of_diffs_merges_in_every_way() {
    let mut machine = Machine::new();
    for copy in ["ours", "theirs"] {
        fs::copy(machine.path("full"), machine.path(copy)).unwrap();
    }
    for index in 0..30 {
        let diff = format!("diff{index}");
        machine.save(&diff).unwrap();
        assert_refused(machine.load(&diff), "it is a diff");
        machine.merge("ours", &diff, "ours").unwrap();
        machine.overlay(&diff, "theirs");
        machine.load("ours").unwrap();
        machine.load("theirs").unwrap();
    }
    for _ in 0..30 {
        machine.save("cumulative").unwrap();
    }
    machine.merge("ours", "cumulative", "cumulative").unwrap();
    machine.save("cumulative").unwrap();
    machine.load("cumulative").unwrap();
}

#[test]
fn a_diff_that_is_left_out_or_out_of_turn_is_noticed() {
    let mut machine = Machine::new();
    for diff in ["1", "2", "3"] {
        machine.save(diff).unwrap();
    }
    assert_refused(machine.merge("full", "2", "full"), "does not follow");
    assert_refused(machine.merge("2", "1", "out"), "does not follow");
    assert_refused(machine.merge("1", "full", "1"), "a whole memory");
    for order in [&["1", "3"][..], &["2", "3"], &["2", "1", "3"]] {
        fs::copy(machine.path("full"), machine.path("out")).unwrap();
        order.iter().for_each(|diff| machine.overlay(diff, "out"));
        assert_refused(machine.load("out"), "left out");
    }
    machine.merge("2", "3", "3").unwrap();
    machine.merge("1", "3", "3").unwrap();
    machine.merge("full", "3", "full").unwrap();
    machine.load("full").unwrap();
}

#[test]
fn a_diff_whose_holes_a_copy_has_changed_is_not_merged() {
    let mut machine = Machine::new();
    machine.save("diff").unwrap();
    let bytes = fs::read(machine.path("diff")).unwrap();
    fs::write(machine.path("filled"), &bytes).unwrap();
    let thinned = File::create(machine.path("thinned")).unwrap();
    thinned.set_len(SIZE).unwrap();
    for (index, page) in (0..).zip(bytes.chunks(4096)) {
        // The marks that a diff has would make up for a few pages.
        if page != [0; 4096] && index * PAGE < MIB {
            thinned.write_all_at(page, index * PAGE).unwrap();
        }
    }
    for copy in ["filled", "thinned"] {
        assert_refused(machine.merge("full", copy, "full"), "its holes");
    }
    machine.merge("full", "diff", "full").unwrap();
    machine.load("full").unwrap();
}

#[test]
fn a_diff_overwrites_no_memory_that_it_needs() {
    let mut machine = Machine::new();
    machine.save("1").unwrap();
    machine.save("2").unwrap();
    for needed in ["full", "1"] {
        assert_refused(machine.save(needed), "a diff would overwrite");
    }
    let full = machine.path("full");
    let last = machine.last.as_ref();
    let swapped = Files::open(&full, &machine.path("state"), &[], last).map(drop);
    assert_refused(swapped.map_err(|it| it.to_string()), "the state would");

    machine.save("3").unwrap();
    for diff in ["1", "2", "3"] {
        machine.merge("full", diff, "full").unwrap();
    }
    machine.load("full").unwrap();
}

#[test]
fn the_outputs_are_two_files_and_neither_is_an_input() {
    let machine = Machine::new();
    fs::hard_link(machine.path("full"), machine.path("hard")).unwrap();
    std::os::unix::fs::symlink("new", machine.path("soft")).unwrap();
    for (state, memory, words) in [
        ("full", "hard", "two files"),
        ("new", "soft", "two files"),
        ("new", "./new", "two files"),
        ("new", "hard", "made from"),
    ] {
        let state = machine.path(state);
        let memory = machine.path(memory);
        let opened = Files::open(&state, &memory, &[&machine.path("full")], None).map(drop);
        assert_refused(opened.map_err(|it| it.to_string()), words);
    }
}

#[test]
fn a_hard_link_is_written_in_place_unless_a_clone_has_it() {
    let mut machine = Machine::new();
    machine.last = None;
    fs::write(machine.path("outside"), "").unwrap();
    fs::hard_link(machine.path("outside"), machine.path("inside")).unwrap();
    for _full_and_then_diff in 0..2 {
        machine.save("inside").unwrap();
        machine.load("outside").unwrap();
    }

    let clone = File::open(machine.path("outside")).unwrap();
    clone.lock_shared().unwrap();
    let before = fs::read(machine.path("outside")).unwrap();
    machine.save("inside").unwrap();
    machine.load("inside").unwrap();
    assert!(fs::read(machine.path("outside")).unwrap() == before);
    assert_eq!(clone.metadata().unwrap().nlink(), 1);
}

#[test]
fn a_file_whose_writing_in_place_was_interrupted_is_refused() {
    let machine = Machine::new();
    fs::hard_link(machine.path("full"), machine.path("link")).unwrap();
    let path = machine.path("link");
    let (file, _) = super::target::SnapshotFile::open_memory(&path).unwrap();
    let fail = |_: &File| Err(std::io::ErrorKind::StorageFull.into());
    file.write_memory(SIZE, true, machine.last.as_ref(), fail)
        .unwrap_err();
    assert_refused(machine.load("full"), "interrupted");
}

#[test]
fn a_diffs_zeros_are_merged_and_its_holes_are_not() {
    let directory = tempfile::tempdir().unwrap();
    let [base, diff] = ["base", "diff"].map(|name| directory.path().join(name));
    fs::write(&base, [1; 3 << 12]).unwrap();
    let file = File::create(&diff).unwrap();
    file.set_len(3 << 12).unwrap();
    file.write_all_at(&[0; 4096], 4096).unwrap();
    merge(&base, &diff, &base).unwrap();
    let expected = [[1; 4096], [0; 4096], [1; 4096]];
    assert!(fs::read(base).unwrap() == expected.as_flattened());
}
