use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::*;

fn bundle_of(program: impl AsRef<OsStr>) -> Result<Bundle> {
    let mut bundle = Bundle::new(Path::new("/"));
    bundle.add_program(program.as_ref())?;
    Ok(bundle)
}

fn executable(path: PathBuf, contents: impl AsRef<[u8]>) -> PathBuf {
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

#[test]
fn it_finds_the_libraries_that_the_hosts_loader_does() {
    for program in ["/bin/sh", "/bin/ls", "/bin/tar"] {
        let bundle = bundle_of(program).unwrap();
        let files = bundle.tree.archive.unpack();
        let listing = Command::new("ldd").arg(program).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        let libraries = listing.split_whitespace().filter(|w| w.starts_with('/'));
        assert!(libraries.clone().count() >= 2, "{listing}");
        for name in libraries.chain([program]).map(Path::new) {
            let stored = bundle.tree.links.get(name).map_or(name, PathBuf::as_path);
            assert!(files[stored] == fs::read(name).unwrap(), "{name:?}");
        }
    }
}

#[test]
fn a_script_brings_the_interpreter_that_env_would_find() {
    let directory = tempfile::tempdir().unwrap();
    let script = executable(directory.path().join("a"), "#! /usr/bin/env -S A=1 sh -e\n");
    let files = bundle_of(script).unwrap().tree.archive.unpack();
    for program in ["/usr/bin/env", "/bin/sh"] {
        assert!(files.contains_key(&fs::canonicalize(program).unwrap()));
    }
}

#[test]
fn a_script_cannot_name_a_data_file_to_have_it_copied_in() {
    let directory = tempfile::tempdir().unwrap();
    let private = directory.path().canonicalize().unwrap().join("private");
    fs::write(&private, "secret").unwrap();
    let script = executable(
        directory.path().join("a"),
        format!("#!{}", private.display()),
    );

    let mut bundle = Bundle::new(Path::new("/"));
    bundle.add_to_working_directory(&[script]).unwrap();
    assert!(!bundle.tree.archive.unpack().contains_key(&private));
}

#[test]
fn a_damaged_program_is_bundled_or_refused() {
    let directory = tempfile::tempdir().unwrap();
    let original = fs::read("/bin/true").unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..300 {
        let mut bytes = original.clone();
        for _ in 0..40 {
            // The headers and strings are at the start, and the dynamic section near the end.
            let offset = random.usize(4..4096);
            let offset = if random.bool() {
                offset
            } else {
                bytes.len() - offset
            };
            bytes[offset] = random.choice([0, 1, 0x80, 0xff]).unwrap();
        }
        match bundle_of(executable(directory.path().join("a"), bytes)) {
            Ok(_) => {}
            Err(Error::ProgramCannotRun { .. }) => refused += 1,
            Err(error) => panic!("{error}"),
        }
    }
    assert!((1..300).contains(&refused), "{refused}");
}
