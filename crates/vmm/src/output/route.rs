//! The directories through which a path leads, so that one that a guest controls can be noticed.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use rustix::io::Errno;

use super::target::MAX_LINKS;

pub struct Route {
    /// Each name that is looked up on the way, with its directory's canonical path.
    steps: Vec<PathBuf>,
    /// The canonical path at which it ends, which need not exist.
    pub end: PathBuf,
}

impl Route {
    pub fn of(path: &Path) -> io::Result<Self> {
        let reversed = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let mut rest = reversed(&path::absolute(path)?);
        let mut steps = Vec::new();
        let mut end = PathBuf::new();
        let mut links = 0;
        while let Some(name) = rest.pop() {
            if name == ".." {
                end.pop();
            } else if name != "." {
                end.push(name);
                steps.push(end.clone());
                if let Ok(target) = fs::read_link(&end) {
                    end.pop();
                    rest.extend(reversed(&target));
                    links += 1;
                }
            }
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
        }
        Ok(Self { steps, end })
    }

    /// The names on the way that whoever can write in `directory` could turn into links.
    pub fn steps_inside(&self, directory: &Path) -> impl Iterator<Item = &PathBuf> {
        let steps = self.steps.iter();
        steps.filter(move |step| step.starts_with(directory) && *step != directory)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_that_leads_in_or_out_passes_through() {
        let temporary = tempfile::tempdir().unwrap();
        let top = temporary.path().canonicalize().unwrap();
        fs::create_dir(top.join("share")).unwrap();
        symlink(&top, top.join("share/out")).unwrap();
        symlink("share/x", top.join("in")).unwrap();
        for (path, end, steps) in [
            ("share/../x", "x", 0),
            ("share", "share", 0),
            ("share/out/x", "x", 1),
            ("in", "share/x", 1),
            ("share/a/b", "share/a/b", 2),
        ] {
            let route = Route::of(&top.join(path)).unwrap();
            assert_eq!(route.end, top.join(end));
            assert_eq!(
                route.steps_inside(&top.join("share")).count(),
                steps,
                "{path}"
            );
        }
    }
}
