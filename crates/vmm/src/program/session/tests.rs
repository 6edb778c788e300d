//! These play an agent that has been taken over.

use super::exercise::{exercise, hear};
use super::*;

const SUCCESS: (Kind, &[u8]) = (Kind::Exited, &[0; 4]);
const SET_UID_FILE: (Kind, &[u8]) = (Kind::File, &0o104_755_u32.to_le_bytes());

fn frames(frames: &[(Kind, &[u8])]) -> Vec<u8> {
    let mut wire = Vec::new();
    for (kind, payload) in [(Kind::Hello, &[][..])].iter().chain(frames) {
        protocol::send(&mut wire, *kind, payload).unwrap();
    }
    wire
}

#[test]
fn an_output_file_loses_its_special_mode_bits() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("out");
    let wire = frames(&[
        SUCCESS,
        SET_UID_FILE,
        (Kind::FileData, b"new"),
        (Kind::FileData, b""),
    ]);
    hear(&wire, path.clone()).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o7700,
        0o700
    );
}

#[test]
fn an_endless_or_unfinished_output_file_leaves_the_old_one() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("out");
    fs::write(&path, "old").unwrap();
    for (data, complaint) in [
        (&b"more than eight"[..], "larger than the guest's memory"),
        (b"part", "panicked before the program had finished"),
    ] {
        let wire = frames(&[SUCCESS, SET_UID_FILE, (Kind::FileData, data)]);
        let error = hear(&wire, path.clone()).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}

#[test]
fn the_guests_words_cannot_drive_the_terminal() {
    let wire = frames(&[(Kind::NotStarted, b"\x1b[2J\x07\xc2\x9bno")]);
    let error = hear(&wire, "unused".into()).unwrap_err();
    assert_eq!(error.to_string(), "cannot run program: [2Jno");
}

#[test]
fn damaged_conversations_end_and_write_only_the_file_asked_for() {
    let whole = frames(&[
        (Kind::Stdout, b"out"),
        (Kind::Stderr, b"err"),
        SUCCESS,
        SET_UID_FILE,
        (Kind::FileData, b"data"),
        (Kind::FileData, b""),
    ]);
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..1000 {
        let mut wire = whole.clone();
        wire[random.usize(..whole.len())] = random.u8(..) >> random.u8(..8);
        exercise(&wire);
    }
}
