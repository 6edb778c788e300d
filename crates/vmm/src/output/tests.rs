use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use super::OutputFile;

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn nothing_shows_until_the_commit_and_then_all_does() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("result");
    fs::write(&path, "the last run's").unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    let link = directory.path().join("link");
    symlink("result", &link).unwrap();

    let begin = || {
        let mut file = OutputFile::create(&link).unwrap();
        file.write_all(&[b'x'; 100_000]).unwrap();
        assert_eq!(names(directory.path()), ["link", "result"]);
        file
    };
    drop(begin());
    assert_eq!(fs::read(&path).unwrap(), b"the last run's");
    begin().commit().unwrap();
    assert_eq!(fs::read(&path).unwrap(), [b'x'; 100_000]);
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);
    assert!(link.is_symlink());
    assert_eq!(names(directory.path()), ["link", "result"]);
}

#[test]
fn a_device_is_written_to_and_a_directory_is_refused() {
    let write = |path: &str| {
        let mut file = OutputFile::create(path)?;
        file.write_all(b"result")?;
        file.commit()
    };
    write("/dev/null").unwrap();
    let full = write("/dev/full").unwrap_err();
    assert_eq!(full.raw_os_error(), Some(libc::ENOSPC));
    for path in ["/tmp", "/absent/", "/absent/result"] {
        write(path).unwrap_err();
    }
}
