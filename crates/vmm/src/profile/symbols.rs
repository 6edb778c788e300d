//! The names of functions, from an ELF file or from the kernel's list.

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSegment, ObjectSymbol, SymbolKind};

/// Of a name, in bytes. The symbols of a file can share their text, and so exceed its size.
const MAX_NAME: usize = 1024;

#[derive(Default)]
pub struct Symbols {
    /// Sorted by their starts.
    functions: Vec<Function>,
    /// The text that their names lie in.
    names: String,
}

struct Function {
    start: u64,
    size: u64,
    name: std::ops::Range<usize>,
}

impl Symbols {
    /// Places are offsets in the file. What is no ELF file has no symbols.
    pub fn of_elf(bytes: &[u8]) -> Self {
        let Ok(file) = ElfFile64::<Endianness>::parse(bytes) else {
            return Self::default();
        };
        let segments = file.segments().take(16);
        let segments = Vec::from_iter(segments.map(|it| (it.address(), it.file_range())));
        let offset_of = |address: u64| {
            segments.iter().find_map(|&(start, (offset, size))| {
                offset.checked_add(address.checked_sub(start).filter(|&within| within < size)?)
            })
        };
        let symbols = file.symbols().chain(file.dynamic_symbols());
        let functions = symbols.filter(|it| it.kind() == SymbolKind::Text && it.is_definition());
        let functions =
            functions.filter_map(|it| Some((offset_of(it.address())?, it.size(), it.name().ok()?)));
        Self::new(functions, 2 * bytes.len())
    }

    /// Places are addresses.
    pub fn of_kallsyms(text: &[u8]) -> Self {
        let lines = str::from_utf8(text).unwrap_or_default().lines();
        let functions = lines.filter_map(|line| {
            let mut words = line.split_whitespace();
            let start = u64::from_str_radix(words.next()?, 16).ok()?;
            words
                .next()
                .filter(|kind| ["t", "T", "w", "W"].contains(kind))?;
            Some((start, u64::MAX, words.next()?))
        });
        Self::new(functions, text.len())
    }

    fn new<'a>(functions: impl Iterator<Item = (u64, u64, &'a str)>, mut room: usize) -> Self {
        let mut symbols = Self::default();
        for (start, size, name) in functions {
            let Some(left) = room.checked_sub(name.len()) else {
                break;
            };
            room = left;
            let begin = symbols.names.len();
            symbols.names += &name[..name.floor_char_boundary(MAX_NAME)];
            let name = begin..symbols.names.len();
            symbols.functions.push(Function { start, size, name });
        }
        symbols.functions.sort_by_key(|it| (it.start, it.size));
        symbols
    }

    /// The function at `place`, as its source names it.
    pub fn name(&self, place: u64) -> Option<String> {
        let after = self.functions.partition_point(|it| it.start <= place);
        let function = self.functions[..after].last()?;
        (place - function.start < function.size)
            .then(|| demangle(&self.names[function.name.clone()]))
    }
}

fn demangle(name: &str) -> String {
    let as_rust = rustc_demangle::try_demangle(name).map(|name| format!("{name:#}"));
    let as_cpp = || {
        // The demangler would also take a C function's name for that of a type.
        let symbol = cpp_demangle::Symbol::new(name)
            .ok()
            .filter(|_| name.starts_with("_Z"))?;
        let (mut text, options) = (
            Short::default(),
            cpp_demangle::DemangleOptions::new().no_params(),
        );
        _ = symbol.structured_demangle(&mut text, &options);
        Some(text.0).filter(|text| !text.is_empty())
    };
    let mut name = as_rust.ok().or_else(as_cpp).unwrap_or_else(|| name.into());
    name.truncate(name.floor_char_boundary(MAX_NAME));
    name
}

/// A short mangled name can stand for an enormous one.
#[derive(Default)]
struct Short(String);

impl std::fmt::Write for Short {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0 += text;
        (self.0.len() < MAX_NAME)
            .then_some(())
            .ok_or(std::fmt::Error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_their_sources() {
        assert_eq!(
            demangle("_ZN4core3fmt5write17h0123456789abcdefE"),
            "core::fmt::write"
        );
        assert_eq!(demangle("_ZN5space3fooEii"), "space::foo");
        assert_eq!(demangle("i"), "i");
    }

    #[test]
    fn the_kernels_functions_reach_to_the_next() {
        let symbols = Symbols::of_kallsyms(b"20 t b\t[module]\n10 T a\n18 d data\n");
        let names = [0xf, 0x10, 0x1f, 0x20].map(|place| symbols.name(place).unwrap_or_default());
        assert_eq!(names, ["", "a", "a", "b"]);
    }
}
