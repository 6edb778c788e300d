//! Finds the host's virtiofsd, which serves shared directories.

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Context, Result, invalid};

/// Where distributions put it, off `PATH`.
const PACKAGED: [&str; 2] = ["/usr/libexec/virtiofsd", "/usr/lib/virtiofsd"];
const OLDEST: [u32; 2] = [1, 13];
const REMEDY: &str = "install version 1.13 or later, from the `virtiofsd` package or with \
    `cargo install virtiofsd`";

/// Finds the server for shared directories: on `PATH`, or else where distributions install it.
///
/// This runs nothing, and so does not know the version. [`check_virtiofsd`] does.
pub fn find_virtiofsd() -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).map(|directory| directory.join("virtiofsd"));
    first_program(on_path.chain(PACKAGED.map(PathBuf::from)))
}

/// Asks the virtiofsd at `path` for its version, and returns that unless it is too old.
pub fn check_virtiofsd(path: &Path) -> Result<String> {
    let output = Command::new(path).arg("--version").output();
    let output = output.file_context("run", path)?;
    judge_version(path, &String::from_utf8_lossy(&output.stdout))
}

fn first_program(candidates: impl IntoIterator<Item = PathBuf>) -> Result<PathBuf> {
    let is_program = |path: &PathBuf| {
        let status = path.metadata();
        status.is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    // A relative entry of PATH would run whatever the working directory holds.
    let mut absolute = candidates.into_iter().filter(|path| path.is_absolute());
    match absolute.find(is_program) {
        Some(path) => Ok(path),
        None => invalid(format!(
            "virtiofsd, which serves shared directories, is not installed; {REMEDY}"
        )),
    }
}

fn judge_version(path: &Path, answer: &str) -> Result<String> {
    let path = path.display();
    // QEMU's older program of this name has the word "version" here.
    let version = answer.split_whitespace().nth(1).unwrap_or_default();
    let numbers = Vec::from_iter(version.split('.').map_while(|it| it.parse::<u32>().ok()));
    if numbers.len() < OLDEST.len() {
        return invalid(format!(
            "{path} is not the virtiofsd from virtio-fs; {REMEDY}"
        ));
    }
    if numbers[..] < OLDEST[..] {
        return invalid(format!(
            "{path} is version {version}, which is too old; {REMEDY}"
        ));
    }
    Ok(version.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_first_executable_file_is_found() {
        let directory = tempfile::tempdir().unwrap();
        let paths = ["absent", "", "text", "first", "second"].map(|it| directory.path().join(it));
        for (path, mode) in paths[2..].iter().zip([0o644, 0o755, 0o755]) {
            fs::write(path, "").unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
        assert_eq!(first_program(paths.clone()).unwrap(), paths[3]);
        let refusal = first_program(paths[..3].to_vec()).unwrap_err().to_string();
        assert!(refusal.contains("cargo install virtiofsd"), "{refusal}");
    }

    #[test]
    fn versions_compare_as_numbers() {
        let judge = |answer| judge_version(Path::new("it"), answer).map_err(|it| it.to_string());
        assert_eq!(judge("virtiofsd 1.13.0\n").unwrap(), "1.13.0");
        assert_eq!(judge("virtiofsd 2.0.0-dev\n").unwrap(), "2.0.0-dev");
        assert!(judge("virtiofsd 1.9.0").unwrap_err().contains("too old"));
        for answer in ["virtiofsd version 7.2.0", ""] {
            assert!(judge(answer).unwrap_err().contains("is not the virtiofsd"));
        }
    }
}
