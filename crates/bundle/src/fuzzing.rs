//! What the fuzz targets call. It takes any bytes, and panics if something that must hold fails.

#![allow(clippy::unwrap_used, reason = "a panic is how these report")]

use std::fs::File;
use std::io::Write;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::elf::DynamicInfo;
use crate::layout::PathPair;
use crate::library_search::SearchPath;
use crate::shebang::Shebang;
use crate::{ld_cache, modules};

/// Reads the input as a program, as an index of modules, as a script, and as the loader's cache.
pub fn program(input: &[u8]) {
    let mut file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(input).unwrap();
    SearchPath::default().of_dependency(&DynamicInfo::read(&file), &PathPair::same("/"));
    modules::load_order(&String::from_utf8_lossy(input), &["a", "b_c"]);
    if let Some(shebang) = Shebang::parse(input) {
        let interpreter = shebang.interpreter.as_os_str().as_encoded_bytes();
        assert!(!interpreter.contains(&b'\n'));
    }
    assert!(ld_cache::parse(input).is_none_or(|cache| cache.len() <= input.len() / 24));
}
