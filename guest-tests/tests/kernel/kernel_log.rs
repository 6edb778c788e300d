//! What the host's kernel logs while a scenario runs.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

pub const UNKNOWN_NMI: &str = "NMI received for unknown reason";

pub struct KernelLog(File);

impl KernelLog {
    pub fn from_now() -> Self {
        let mut options = File::options();
        let options = options.read(true).custom_flags(libc::O_NONBLOCK);
        let mut log = options.open("/dev/kmsg").unwrap();
        log.seek(SeekFrom::End(0)).unwrap();
        Self(log)
    }

    /// The next record that has one of `texts`.
    pub fn find(&self, texts: &[&str]) -> Option<String> {
        let mut buffer = [0; 2048];
        loop {
            let length = match (&self.0).read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                length => length.unwrap(),
            };
            let record = String::from_utf8_lossy(&buffer[..length]);
            if texts.iter().any(|text| record.contains(text)) {
                return Some(record.trim_end().into());
            }
        }
    }
}
