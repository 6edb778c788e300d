//! What the host and the agent say to each other.
//!
//! The agent connects to [`PORT`] and sends [`Kind::Hello`]. The host describes a job, ends the
//! description with [`Kind::Run`], and streams the program's input. The agent streams its output,
//! then how it ended, then each file asked for. A frame is one byte of kind, the payload's length
//! in four little-endian bytes, and the payload.

use std::io::{self, Read, Write};

/// The host's vsock port.
pub const PORT: u32 = 1024;

/// The longest payload: Linux's limit on one argument of a program.
pub const MAX_PAYLOAD: usize = 128 << 10;

/// Where the initramfs stays in view after [`Kind::SwitchRoot`]. A disk need have no place for it.
pub const HOST_FILES: &str = "/dev/host";

/// Declares [`Kind`] together with the table that decodes it.
macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What a frame means.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($(#[$doc])* $name,)*
        }

        const KINDS: &[Kind] = &[$(Kind::$name,)*];
    };
}

kinds! {
    /// From the agent: it is ready for a job.
    Hello,
    /// From the host: make a symbolic link unless the name is taken. The name, a NUL, the target.
    Link,
    /// From the host: the program's working directory, to be made if need be.
    Directory,
    /// From the host: a variable of the environment. The name, a NUL, the value.
    Variable,
    /// From the host: the next argument, starting with the program's own name.
    Argument,
    /// From the host: the path of a file to send back.
    Output,
    /// From the host: give the program one pipe for both standard output and standard error.
    MergeStderr,
    /// From the host: make standard input and output sockets, where they would be pipes.
    UseSockets,
    /// From the host: run the program at this path.
    Run,
    /// From the host: bytes of standard input. No bytes mean its end.
    Stdin,
    /// From the agent: bytes of standard output.
    Stdout,
    /// From the agent: bytes of standard error.
    Stderr,
    /// From the agent: the program has ended. Its wait status, as four little-endian bytes.
    Exited,
    /// From the agent: the program could not start. The reason.
    NotStarted,
    /// From the agent: the next output file begins. Its mode, as four little-endian bytes.
    File,
    /// From the agent: bytes of that file. No bytes mean its end.
    FileData,
    /// From the agent, in place of `File`: the next output file cannot be read. The reason.
    NoFile,
    /// From the host, before any path: make the root disk `/`. `ro` or `rw`.
    SwitchRoot,
    /// From the host: write out what is cached for the disks before saying how the program ended.
    SettleDisks,
    /// From the host: bring an interface up. Its name, and a NUL. Then, between spaces: nothing,
    /// an IPv4 address and its mask, or those and a gateway.
    Interface,
    /// From the host: a path to run in place of [`Kind::Run`]'s. The first that is a file wins.
    Candidate,
    /// From the host: start [`Kind::Run`]'s program through a loader. Its path, a NUL, the
    /// directories of the libraries.
    Loader,
    /// From the agent: there is no candidate, and [`Kind::Run`]'s path is empty.
    NotFound,
}

/// Writes one frame, with one call so that it travels in as few packets as it can.
pub fn send(mut to: impl Write, kind: Kind, payload: &[u8]) -> io::Result<()> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
    to.write_all(&[&[kind as u8][..], &length.to_le_bytes(), payload].concat())
}

/// Reads one frame. An unknown kind or an oversized payload is [`io::ErrorKind::InvalidData`].
pub fn receive(mut from: impl Read) -> io::Result<(Kind, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let length = u32::from_le_bytes(length) as usize;
    match KINDS.get(usize::from(kind)) {
        Some(&kind) if length <= MAX_PAYLOAD => {
            let mut payload = vec![0; length];
            from.read_exact(&mut payload)?;
            Ok((kind, payload))
        }
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_survives_the_wire() {
        for &kind in KINDS {
            let mut wire = Vec::new();
            send(&mut wire, kind, b"a\0\xff").unwrap();
            assert_eq!(receive(&wire[..]).unwrap(), (kind, b"a\0\xff".to_vec()));
        }
    }

    #[test]
    fn oversized_and_unknown_frames_are_refused_by_their_header() {
        for header in [[0, 0xff, 0xff, 0xff, 0xff], [0xff, 0, 0, 0, 0]] {
            let error = receive(&header[..]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
    }
}
