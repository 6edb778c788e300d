//! Writes the files in `/etc` that the C library reads, unless the user has supplied them.
//!
//! Most programs run without these files, so a failure to write one is ignored.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::mounts;

/// Some programs, such as Java, look up the host name. This one is in every image's `/etc/hosts`.
const HOST_NAME: &str = "localhost";
const HOST_NAME_SETTING: &str = "/proc/sys/kernel/hostname";

const DEFAULTS: [(&str, &str); 5] = [
    ("/etc/group", "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n"),
    ("/etc/hostname", "localhost\n"),
    (
        "/etc/nsswitch.conf",
        "passwd: files\ngroup: files\nhosts: files dns\n",
    ),
    (
        "/etc/passwd",
        "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    ),
    ("/etc/resolv.conf", ""),
];

/// Adds the default files to the initramfs. A root disk brings its own.
pub fn add_defaults() {
    for (path, text) in DEFAULTS {
        _ = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    }
    _ = symlink("/proc/self/mounts", "/etc/mtab");
    if fs::read_to_string(HOST_NAME_SETTING).is_ok_and(|name| ["", "(none)"].contains(&name.trim()))
    {
        _ = fs::write(HOST_NAME_SETTING, HOST_NAME);
    }
}

pub fn add_localhost() {
    let lines = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n";
    append_unless_present(Path::new("/etc/hosts"), "localhost", lines);
}

pub fn add_name_servers(lines: &str) {
    append_unless_present(Path::new("/etc/resolv.conf"), "nameserver", lines);
}

/// Appends `lines` unless the file has `word`. On a read-only root, the change is kept in memory.
fn append_unless_present(path: &Path, word: &str, lines: &str) {
    let old = fs::read(path).unwrap_or_default();
    if has_word(&String::from_utf8_lossy(&old), word) {
        return;
    }
    let line_end = if old.last().is_none_or(|&last| last == b'\n') {
        ""
    } else {
        "\n"
    };
    let addition = format!("{line_end}{lines}");
    let append = || {
        let mut file = File::options().append(true).create(true).open(path)?;
        file.write_all(addition.as_bytes())
    };
    if !append().is_err_and(|error| error.kind() == ErrorKind::ReadOnlyFilesystem) {
        return;
    }
    if path.exists() {
        _ = mounts::shadow_file(path, &[&old, addition.as_bytes()].concat());
    } else {
        _ = mounts::add_to_read_only_directory(Path::new("/etc"), append);
    }
}

fn has_word(text: &str, word: &str) -> bool {
    let lines = text.lines().filter_map(|line| line.split('#').next());
    lines
        .flat_map(str::split_whitespace)
        .any(|found| found == word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_or_a_longer_name_is_no_entry() {
        assert!(has_word("127.0.0.1\tlocalhost # us\r\n", "localhost"));
        assert!(!has_word("# localhost\n::1 ip6-localhost\n", "localhost"));
    }
}
