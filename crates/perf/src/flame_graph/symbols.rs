//! A table of functions, from an ELF file or from `/proc/kallsyms`.

use std::ops::Range;

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSegment, ObjectSymbol, SymbolKind};

use super::demangle::{MAX_NAME, demangle};

/// Each symbol is looked for in every segment, so a file must not bring thousands.
const MAX_SEGMENTS: usize = 16;

#[derive(Default)]
pub struct Symbols {
    /// These are sorted by their starts.
    functions: Vec<Function>,
    /// The names of all the functions, one after another.
    names: String,
}

struct Function {
    start: u64,
    size: u64,
    name: Range<usize>,
}

impl Symbols {
    /// Reads a table whose addresses are offsets in the file. It is empty if the file is not ELF.
    pub fn from_elf(bytes: &[u8]) -> Self {
        let Ok(file) = ElfFile64::<Endianness>::parse(bytes) else {
            return Self::default();
        };
        let segments = Vec::from_iter(file.segments().take(MAX_SEGMENTS));
        let offset_of = |address: u64| {
            segments.iter().find_map(|segment| {
                let (offset, size) = segment.file_range();
                let within = address.checked_sub(segment.address())?;
                offset.checked_add(within).filter(|_| within < size)
            })
        };
        let functions = file
            .symbols()
            .chain(file.dynamic_symbols())
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
            .filter_map(|symbol| {
                let start = offset_of(symbol.address())?;
                Some((start, symbol.size(), symbol.name().ok()?))
            });
        Self::new(functions, 2 * bytes.len())
    }

    /// Reads the kernel's table. It has no sizes, so each function reaches to the next.
    pub fn from_kallsyms(text: &[u8]) -> Self {
        let lines = str::from_utf8(text).unwrap_or_default().lines();
        let functions = lines.filter_map(|line| {
            let mut words = line.split_whitespace();
            let start = u64::from_str_radix(words.next()?, 16).ok()?;
            let kind = words.next()?;
            let name = words.next()?;
            let is_code = ["t", "T", "w", "W"].contains(&kind);
            is_code.then_some((start, u64::MAX, name))
        });
        Self::new(functions, text.len())
    }

    /// Takes each function's start, size and name, until the names add up to `budget` bytes. Symbols
    /// can share their text, so without that limit the names could be far larger than their file.
    fn new<'a>(functions: impl Iterator<Item = (u64, u64, &'a str)>, mut budget: usize) -> Self {
        let mut symbols = Self::default();
        for (start, size, name) in functions {
            if name.len() > budget {
                break;
            }
            budget -= name.len();
            let begin = symbols.names.len();
            symbols.names += &name[..name.floor_char_boundary(MAX_NAME)];
            let name = begin..symbols.names.len();
            symbols.functions.push(Function { start, size, name });
        }
        symbols
            .functions
            .sort_by_key(|function| (function.start, function.size));
        symbols
    }

    /// Returns the demangled name of the function at `address`.
    pub fn name(&self, address: u64) -> Option<String> {
        let after = self
            .functions
            .partition_point(|function| function.start <= address);
        let function = self.functions[..after].last()?;
        if address - function.start >= function.size {
            return None;
        }
        Some(demangle(&self.names[function.name.clone()]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_functions_reach_to_the_next() {
        let symbols = Symbols::from_kallsyms(b"20 t b\t[module]\n10 T a\n18 d data\n");
        let names = [0xf, 0x10, 0x1f, 0x20].map(|place| symbols.name(place).unwrap_or_default());
        assert_eq!(names, ["", "a", "a", "b"]);
    }
}
