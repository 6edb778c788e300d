//! Tracks which file each process has mapped at each address, as the records go by.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use crate::records::RecordKind;

/// The most mappings to copy for child processes. Without a limit, forks would multiply them.
const MAX_COPIES: usize = 1 << 22;

#[derive(Default)]
pub struct Processes<'a> {
    by_pid: HashMap<i32, Process<'a>>,
    copies: usize,
}

#[derive(Clone, Default)]
struct Process<'a> {
    name: &'a [u8],
    /// The key is the start address. A child shares its parent's until either maps another file.
    mappings: Rc<BTreeMap<u64, Mapping<'a>>>,
}

#[derive(Clone, Copy)]
struct Mapping<'a> {
    size: u64,
    offset: u64,
    path: &'a [u8],
}

impl<'a> Processes<'a> {
    /// Applies a record. Records must come in order of time.
    pub fn update(&mut self, record: &RecordKind<'a>) {
        match *record {
            RecordKind::Exec { pid, name } => {
                let mappings = Rc::default();
                self.by_pid.insert(pid, Process { name, mappings });
            }
            RecordKind::Fork { pid, parent } => {
                let parent = self.by_pid.get(&parent).cloned();
                self.by_pid.insert(pid, parent.unwrap_or_default());
            }
            RecordKind::Mmap {
                pid,
                start,
                size,
                offset,
                path,
            } => {
                let mappings = &mut self.by_pid.entry(pid).or_default().mappings;
                if Rc::strong_count(mappings) > 1 {
                    self.copies += mappings.len();
                    if self.copies > MAX_COPIES {
                        *mappings = Rc::default();
                    }
                }
                let mapping = Mapping { size, offset, path };
                insert_mapping(Rc::make_mut(mappings), start, mapping);
            }
            _ => {}
        }
    }

    pub fn name(&self, pid: i32) -> Option<&'a [u8]> {
        let process = self.by_pid.get(&pid)?;
        Some(process.name).filter(|name| !name.is_empty())
    }

    /// Returns the path of the file that is mapped at `address`, and the offset in that file.
    pub fn locate(&self, pid: i32, address: u64) -> Option<(&'a [u8], u64)> {
        let process = self.by_pid.get(&pid)?;
        let (start, mapping) = process.mappings.range(..=address).next_back()?;
        let within = address - start;
        if within >= mapping.size {
            return None;
        }
        Some((mapping.path, mapping.offset.checked_add(within)?))
    }
}

/// Adds a mapping as `mmap` does: older ones keep the parts that it does not cover.
fn insert_mapping<'a>(mappings: &mut BTreeMap<u64, Mapping<'a>>, start: u64, new: Mapping<'a>) {
    let end = start.saturating_add(new.size);
    if let Some((&old_start, &old)) = mappings.range(..end).next_back() {
        let covered = end - old_start;
        if covered < old.size {
            mappings.entry(end).or_insert(Mapping {
                size: old.size - covered,
                offset: old.offset.saturating_add(covered),
                path: old.path,
            });
        }
    }
    if let Some((&old_start, old)) = mappings.range_mut(..start).next_back() {
        old.size = old.size.min(start - old_start);
    }
    mappings.extract_if(start..end, |_, _| true).for_each(drop);
    mappings.insert(start, new);
}
