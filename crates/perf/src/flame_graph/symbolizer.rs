//! Gives each frame its name, and reads each file's symbols only once.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use super::symbols::Symbols;

/// The file that names the kernel's functions.
pub const KALLSYMS: &[u8] = b"/proc/kallsyms";
/// The most files to read symbols from.
const MAX_FILES: usize = 256;
/// No further file is read once this many bytes have been.
const MAX_FILE_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Symbolizer<'a> {
    files: HashMap<&'a [u8], Symbols>,
    bytes_read: usize,
    resolved: HashMap<(&'a [u8], u64), Arc<str>>,
    interned: HashMap<String, Arc<str>>,
}

impl<'a> Symbolizer<'a> {
    /// Returns the name of the frame at `address`, which is an offset in `file` unless that is
    /// [`KALLSYMS`].
    pub fn resolve<E>(
        &mut self,
        file: &'a [u8],
        address: u64,
        read_file: impl FnOnce(&Path) -> Result<Vec<u8>, E>,
    ) -> Result<Arc<str>, E> {
        if let Some(name) = self.resolved.get(&(file, address)) {
            return Ok(Arc::clone(name));
        }
        let path = Path::new(OsStr::from_bytes(file));
        let is_within_limits = self.files.len() < MAX_FILES && self.bytes_read < MAX_FILE_BYTES;
        if is_within_limits && path.is_absolute() && !self.files.contains_key(file) {
            self.load(file, &read_file(path)?);
        }
        let symbol = self
            .files
            .get(file)
            .and_then(|symbols| symbols.name(address));
        let name = match (file, symbol) {
            // Flame graph tools know the kernel's functions by this suffix.
            (KALLSYMS, symbol) => format!("{}_[k]", symbol.as_deref().unwrap_or("[kernel]")),
            (_, Some(symbol)) => symbol,
            (_, None) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                format!("[{:.255}]", name.trim_matches(['[', ']']))
            }
        };
        let name = self.intern(&name);
        self.resolved.insert((file, address), Arc::clone(&name));
        Ok(name)
    }

    /// Returns `text` as a frame's name, which all stacks with that frame share.
    pub fn intern(&mut self, text: &str) -> Arc<str> {
        let entry = self.interned.entry(text.into());
        Arc::clone(entry.or_insert_with(|| sanitize(text).into()))
    }

    fn load(&mut self, file: &'a [u8], contents: &[u8]) {
        self.bytes_read += contents.len();
        let symbols = match file {
            KALLSYMS => Symbols::from_kallsyms(contents),
            _ => Symbols::from_elf(contents),
        };
        self.files.insert(file, symbols);
    }
}

/// Replaces the characters that would end a frame or a line, and those that XML does not allow.
fn sanitize(text: &str) -> String {
    let is_special = |c: char| c == ';' || c.is_control() || ['\u{fffe}', '\u{ffff}'].contains(&c);
    let mut text = text.replace(is_special, "?").trim().to_owned();
    // In the folded format, a last word that is a number would be taken for a weight.
    let last_word = text.rsplit(' ').next().unwrap_or_default();
    if last_word.is_empty() || last_word.parse::<f64>().is_ok() {
        text.push('_');
    }
    text
}
