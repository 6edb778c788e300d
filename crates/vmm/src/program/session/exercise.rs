//! What must hold whatever the agent says.

#![allow(clippy::unwrap_used, reason = "a panic is how it reports")]

use std::path::PathBuf;

use vmm_sys_util::eventfd::EventFd;

use super::*;

/// Runs a session whose guest sends `wire` and then panics.
pub fn hear(wire: &[u8], output: PathBuf) -> Result<Finished> {
    let (agent, mut guest) = UnixStream::pair().unwrap();
    guest.write_all(wire).unwrap();
    drop(guest);
    let lifecycle = Lifecycle::new().unwrap();
    lifecycle.end(Ok(Exit::Panic));
    let console = Console::new(EventFd::new(0).unwrap(), Box::new(io::sink())).unwrap();
    let session = Session {
        job: Job {
            name: "program".into(),
            archive: Default::default(),
            request: Vec::new(),
            outputs: vec![output],
        },
        agent,
        max_output_size: 8,
        boot_timeout: Duration::MAX,
    };
    session.run(
        &lifecycle,
        &console,
        None,
        [&mut io::sink(), &mut io::sink()],
    )
}

/// The conversation ends, and leaves no file but the one asked for.
pub fn exercise(wire: &[u8]) {
    let directory = tempfile::tempdir().unwrap();
    // More might not fit in the socket.
    let wire = &wire[..wire.len().min(64 << 10)];
    if let Err(error) = hear(wire, directory.path().join("out")) {
        assert!(!error.to_string().contains('\x1b'));
    }
    for entry in fs::read_dir(&directory).unwrap().map(Result::unwrap) {
        let metadata = entry.metadata().unwrap();
        assert_eq!(entry.file_name(), "out");
        assert!(metadata.len() <= 8 && metadata.permissions().mode() & 0o7000 == 0);
    }
}
