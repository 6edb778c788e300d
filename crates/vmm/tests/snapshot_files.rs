//! What is found of a snapshot's files before KVM is even opened.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::process::Command;

use tallyvm::pmu::{Mode, Policy};
use tallyvm::{Error, Snapshot};
use tempfile::TempDir;

struct Files(TempDir);

impl Files {
    fn of_format(version: u32) -> Self {
        let directory = TempDir::new().unwrap();
        let formats = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");
        let archive = format!("{formats}/snapshot-{version}.tar.gz");
        let mut tar = Command::new("tar");
        assert!(
            tar.args(["-xzf", &archive])
                .current_dir(&directory)
                .status()
                .unwrap()
                .success()
        );
        Self(directory)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn open(&self) -> tallyvm::Result<Snapshot> {
        Snapshot::open(self.0.path().join("state"), self.0.path().join("memory"))
    }

    /// Why it is refused once the file of that name has these contents.
    fn refusal(&self, name: &str, contents: &[u8]) -> String {
        fs::write(self.0.path().join(name), contents).unwrap();
        match self.open() {
            Err(Error::Snapshot { path, problem, .. }) if path.ends_with(name) => problem,
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn each_format_opens_whole() {
    for version in [1, 2] {
        let files = Files::of_format(version);
        assert_eq!(
            Snapshot::version_of(files.0.path().join("state")).unwrap(),
            version
        );
        check_settings(files.open().unwrap());
    }
}

fn check_settings(snapshot: Snapshot) {
    let machine = snapshot.machine();
    assert_eq!((machine.cpus, machine.memory_mib), (2, 2));
    assert_eq!(
        (machine.pmu.mode, machine.pmu.lbr),
        (Mode::NmiPassthrough(Policy::Always), true)
    );
    assert_eq!(machine.drives[0].limit.bytes.unwrap().size, 1);
    assert_eq!(machine.interfaces[0].mac, Some([6, 0, 0, 0, 0, 1].into()));
    assert!(machine.pmu.filter.is_some() && machine.vsock.is_some() && machine.balloon.is_some());
    let refusal = snapshot
        .drive_path("absent", "file")
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains(r#"no drive "absent"; it has ["a"]"#),
        "{refusal}"
    );
}

#[test]
fn a_state_that_is_cut_or_changed_anywhere_is_refused() {
    let files = Files::of_format(2);
    let mut random = fastrand::Rng::with_seed(7);
    let whole = files.read("state");
    for place in (0..24).chain((0..200).map(|_| random.usize(..whole.len()))) {
        assert!(
            files
                .refusal("state", &whole[..place])
                .contains("truncated")
        );
        let mut changed = whole.clone();
        changed[place] ^= 1;
        let expected = match place {
            0..8 => "not the state of a tallyvm snapshot",
            8..12 => "version",
            _ => "damaged",
        };
        assert!(
            files.refusal("state", &changed).contains(expected),
            "{place}"
        );
    }
    assert!(
        files
            .refusal("state", &files.read("memory"))
            .contains("smaller of the two")
    );
}

#[test]
fn memory_that_is_cut_or_anothers_is_refused() {
    let files = Files::of_format(1);
    let whole = files.read("memory");
    assert!(
        files
            .refusal("memory", &whole[..1 << 20])
            .contains("truncated")
    );
    assert!(
        files
            .refusal("memory", &vec![1; whole.len()])
            .contains("another snapshot's")
    );
}
