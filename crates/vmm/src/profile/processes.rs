//! Which file each process had at each address, as the records go by.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::records::Meaning;

/// The most mappings to copy for children. Without a limit, forks would multiply them.
const MAX_COPIES: usize = 1 << 22;

#[derive(Default)]
pub struct Processes<'a> {
    by_id: HashMap<u32, Process<'a>>,
    copies: usize,
}

#[derive(Clone, Default)]
struct Process<'a> {
    name: &'a [u8],
    /// By their starts. A child shares its parent's until either maps more.
    mappings: Rc<BTreeMap<u64, Mapping<'a>>>,
}

#[derive(Clone, Copy)]
struct Mapping<'a> {
    size: u64,
    offset: u64,
    path: &'a [u8],
}

impl<'a> Processes<'a> {
    pub fn follow(&mut self, meaning: &Meaning<'a>) {
        match *meaning {
            Meaning::Exec { process, name } => {
                let mappings = Rc::default();
                self.by_id.insert(process, Process { name, mappings });
            }
            Meaning::Fork { process, parent } => {
                let parent = self.by_id.get(&parent).cloned();
                self.by_id.insert(process, parent.unwrap_or_default());
            }
            Meaning::Map {
                process,
                start,
                size,
                offset,
                path,
            } => {
                let mappings = &mut self.by_id.entry(process).or_default().mappings;
                if Rc::strong_count(mappings) > 1 {
                    self.copies += mappings.len();
                    if self.copies > MAX_COPIES {
                        *mappings = Rc::default();
                    }
                }
                map(
                    Rc::make_mut(mappings),
                    start,
                    Mapping { size, offset, path },
                );
            }
            _ => {}
        }
    }

    pub fn name(&self, process: u32) -> Option<&'a [u8]> {
        (self.by_id.get(&process).map(|it| it.name)).filter(|name| !name.is_empty())
    }

    /// The file, and the offset in it.
    pub fn locate(&self, process: u32, address: u64) -> Option<(&'a [u8], u64)> {
        let mut below = self.by_id.get(&process)?.mappings.range(..=address);
        let (start, mapping) = below.next_back()?;
        let within = Some(address - start).filter(|&within| within < mapping.size)?;
        Some((mapping.path, mapping.offset.checked_add(within)?))
    }
}

/// What the new mapping covers only in part keeps the rest.
fn map<'a>(mappings: &mut BTreeMap<u64, Mapping<'a>>, start: u64, new: Mapping<'a>) {
    let end = start.saturating_add(new.size);
    if let Some((&old_start, &old)) = mappings.range(..end).next_back()
        && let covered = end - old_start
        && covered < old.size
    {
        mappings.entry(end).or_insert(Mapping {
            size: old.size - covered,
            offset: old.offset.saturating_add(covered),
            path: old.path,
        });
    }
    if let Some((&old_start, old)) = mappings.range_mut(..start).next_back() {
        old.size = old.size.min(start - old_start);
    }
    mappings.extract_if(start..end, |_, _| true).for_each(drop);
    mappings.insert(start, new);
}
