//! Gathers the files that a program needs to run.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::archive::{Archive, MOUNT_POINTS};
use super::cannot_run;
use super::libraries::{Finder, Place, SearchPath};
use super::shebang::Shebang;
use crate::elf::{self, Elf, Needs};
use crate::error::{Error, Result};
use crate::input::Input;

const COPY: &str = "copy in";
pub const STANDARD_PATH: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];
const STANDARD_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];
/// What glibc loads by itself: to unwind a thread that exits, and before 2.34 to look names up.
const LOADED_BY_GLIBC: [&str; 3] = ["libgcc_s.so.1", "libnss_files.so.2", "libnss_dns.so.2"];
/// Every loader searches one of these last, so a library there hides no other.
pub const LAST_LIBRARY_DIRECTORIES: [&str; 2] = ["/usr/lib", "/usr/lib64"];
/// How much of a script Linux reads for its `#!` line.
const SHEBANG_LIMIT: usize = 256;

/// Each file is stored at its real path, and its other names are symbolic links.
/// The agent makes those, so that they suit whatever layout the user's own initrd has.
pub struct Bundle {
    pub archive: Archive,
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The loader of each dynamic executable, by the executable's place in the archive.
    pub loaders: BTreeMap<PathBuf, PathBuf>,
    /// Where libraries were found, in that order.
    pub library_directories: Vec<PathBuf>,
    /// The guest's working directory.
    pub directory: PathBuf,
    /// The files put there, by name, each with what it lacks to run.
    given: BTreeMap<OsString, Option<String>>,
    /// The directories of the host's `PATH` in which programs were found.
    path: Vec<PathBuf>,
    finder: Finder,
    /// What the program being added lacks to run.
    lack: Option<String>,
}

impl Bundle {
    pub fn new(host_directory: &Path) -> Self {
        Self {
            archive: Archive::default(),
            links: STANDARD_LINKS.map(|(a, b)| (a.into(), b.into())).into(),
            loaders: BTreeMap::new(),
            library_directories: Vec::new(),
            directory: storage_path(host_directory),
            given: BTreeMap::new(),
            path: Vec::new(),
            finder: Finder::new(),
            lack: None,
        }
    }

    pub fn add_to_working_directory(&mut self, path: &Path) -> Result<()> {
        let file = real_file(path)?;
        let name = path.file_name().unwrap_or_default();
        let guest = self.directory.join(name);
        self.archive.add(&guest, &file)?;
        let is_library = name.to_string_lossy().contains(".so");
        if is_executable(&file) || is_library {
            self.add_needs(&file, &guest, 0)?;
        }
        if is_library {
            // `dlopen` then finds it by its name alone, and by the path that it has on the host.
            let by_name = LAST_LIBRARY_DIRECTORIES.map(|it| Path::new(it).join(name));
            for link in by_name.into_iter().chain([self.directory.join(path)]) {
                self.links.entry(link).or_insert_with(|| guest.clone());
            }
        }
        // It may be mere data, so what it lacks matters only if it turns out to be the program.
        self.given.insert(name.into(), self.lack.take());
        Ok(())
    }

    /// Returns its path in the guest.
    pub fn add_module(&mut self, path: &Path) -> Result<PathBuf> {
        let guest = Path::new("/.tallyvm-modules").join(path.file_name().unwrap_or_default());
        self.archive.add(&guest, &real_file(path)?).and(Ok(guest))
    }

    pub fn is_in_working_directory(&self, name: &OsStr) -> bool {
        self.given.contains_key(name)
    }

    /// Returns the path by which the guest runs it.
    pub fn add_program(&mut self, name: &OsStr) -> Result<PathBuf> {
        let path = Path::new(name);
        let in_directory = path.strip_prefix(".").unwrap_or(path);
        let (path, lack) = if let Some(lack) = self.given.get(in_directory.as_os_str()) {
            (Path::new(".").join(in_directory), lack.clone())
        } else {
            let path = (self.locate(name)).ok_or_else(|| Error::ProgramNotFound(name.into()))?;
            if let Err(Error::File { cause, .. }) = real_file(&path) {
                return Err(cannot_run(name, cause.to_string()));
            }
            self.add_executable(&path, 0)?;
            (path, self.lack.take())
        };
        lack.map_or(Ok(path), |lack| Err(cannot_run(name, lack)))
    }

    /// Searches as a shell would.
    fn locate(&mut self, name: &OsStr) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            return fs::exists(name).unwrap_or(true).then(|| name.into());
        }
        let list = env::var_os("PATH").unwrap_or_else(|| STANDARD_PATH.join(":").into());
        let directory = env::split_paths(&list)
            .map(|directory| Path::new(".").join(directory))
            .find(|directory| real_file(&directory.join(name)).is_ok_and(|f| is_executable(&f)))?;
        let path = directory.join(name);
        if !STANDARD_PATH.iter().any(|standard| directory == **standard) {
            self.path.push(directory);
        }
        Some(path)
    }

    /// `depth` counts the scripts that led here.
    fn add_executable(&mut self, path: &Path, depth: u8) -> Result<()> {
        /// Linux's own limit.
        const MAX_DEPTH: u8 = 5;
        if depth > MAX_DEPTH {
            self.lack = Some("its interpreters name each other without end".into());
        } else if !path.is_file() {
            self.lack = Some(format!("its interpreter {path:?} is not on this host"));
        } else if !is_executable(&real_file(path)?) {
            self.lack = Some(format!("{path:?} is not executable (chmod +x)"));
        } else {
            let (file, guest) = self.add_file(&Place::same(path))?;
            self.add_needs(&file, &guest, depth)?;
        }
        Ok(())
    }

    /// Returns the real file, and its path in the guest.
    fn add_file(&mut self, place: &Place) -> Result<(Input, PathBuf)> {
        let file = real_file(&place.host)?;
        let stored = storage_path(&file.path);
        self.archive.add(&stored, &file)?;
        let name = self.directory.join(&place.guest);
        if name != stored {
            self.links.insert(name, stored.clone());
        }
        Ok((file, stored))
    }

    fn add_needs(&mut self, file: &Input, guest: &Path, depth: u8) -> Result<()> {
        let start = file.explain(elf::read_up_to(&file.open()?, 0, SHEBANG_LIMIT))?;
        if let Some(script) = Shebang::parse(&start) {
            return self.add_interpreter(&script, depth + 1);
        }
        let needs = elf_needs(file)?;
        let mut loaded = HashSet::new();
        if let Some(loader) = needs.interpreter.as_ref().map(Path::new) {
            self.add_executable(loader, depth + 1)?;
            self.loaders.insert(guest.into(), loader.into());
            let name = loader.file_name().unwrap_or_default();
            if name.as_bytes().starts_with(b"ld-musl") {
                // That loader is its own C library.
                loaded.insert("libc.so".into());
            }
        }

        // Breadth first and once for each name, as the loader goes.
        let search = SearchPath::default().of_dependency(&needs, &origin(&file.path, guest));
        let mut queue = VecDeque::from([(needs.libraries, search)]);
        while let Some((names, search)) = queue.pop_front() {
            for name in names.into_iter().filter(|name| loaded.insert(name.clone())) {
                let Some(place) = self.finder.find(&name, &search)? else {
                    self.lack = Some(format!(
                        "it needs {name:?}, which is not on this host; install it or set LD_LIBRARY_PATH"
                    ));
                    continue;
                };
                let (needs, origin) = self.add_library(&place)?;
                let search = search.of_dependency(&needs, &origin);
                let mut libraries = needs.libraries;
                if name == "libc.so.6" {
                    libraries.extend(self.libraries_loaded_by_glibc(&search)?);
                }
                queue.push_back((libraries, search));
            }
        }
        Ok(())
    }

    /// Returns what it needs in turn, and its `$ORIGIN`.
    fn add_library(&mut self, place: &Place) -> Result<(Needs, Place)> {
        let needs = elf_needs(&self.add_file(place)?.0)?;
        let origin = origin(&place.host, &place.guest);
        if !self.library_directories.contains(&origin.guest) {
            self.library_directories.push(origin.guest.clone());
        }
        Ok((needs, origin))
    }

    /// Those that the host has. Without them a program fails there too.
    fn libraries_loaded_by_glibc(&mut self, search: &SearchPath) -> Result<Vec<OsString>> {
        let mut names = Vec::new();
        for name in LOADED_BY_GLIBC.map(OsString::from) {
            if self.finder.find(&name, search)?.is_some() {
                names.push(name);
            }
        }
        Ok(names)
    }

    fn add_interpreter(&mut self, script: &Shebang<'_>, depth: u8) -> Result<()> {
        if script.ends_as_on_windows {
            self.lack = Some("its #! line ends as on Windows; save it with Unix line ends".into());
            return Ok(());
        }
        self.add_executable(script.interpreter, depth)?;
        if let Some(name) = script.through_env {
            match self.locate(name) {
                Some(path) => self.add_executable(&path, depth)?,
                None => self.lack = Some(format!("its interpreter {name:?} is not on PATH")),
            }
        }
        Ok(())
    }

    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let mut variables = standard_environment(&self.path);
        if let libraries @ [_, ..] = &self.finder.unusual_directories[..] {
            variables.push(("LD_LIBRARY_PATH", search_list(libraries)));
        }
        variables
    }
}

/// `PATH` starts with `directories`.
pub fn standard_environment(directories: &[PathBuf]) -> Vec<(&'static str, OsString)> {
    let standard = STANDARD_PATH.into_iter().chain(["."]).map(PathBuf::from);
    let path = Vec::from_iter(directories.iter().cloned().chain(standard));
    vec![("HOME", "/root".into()), ("PATH", search_list(&path))]
}

pub fn search_list(directories: &[PathBuf]) -> OsString {
    Vec::from_iter(directories.iter().map(|path| path.as_os_str())).join(OsStr::new(":"))
}

fn real_file(path: &Path) -> Result<Input> {
    let mut file = Input::check(path, COPY)?;
    file.path = file.explain(fs::canonicalize(path))?;
    Ok(file)
}

fn is_executable(file: &Input) -> bool {
    file.mode & 0o111 != 0
}

/// A damaged file needs nothing. If it is run, the guest's kernel or loader says what is wrong.
fn elf_needs(file: &Input) -> Result<Needs> {
    let file = file.open()?;
    let needs = || Elf::read(&file)?.ok_or(io::ErrorKind::InvalidData)?.needs();
    Ok(needs().unwrap_or_default())
}

/// What `$ORIGIN` stands for.
fn origin(host: &Path, guest: &Path) -> Place {
    let directory = |path: &Path| path.parent().unwrap_or(path).into();
    Place {
        host: directory(host),
        guest: directory(guest),
    }
}

/// A real path of the host's stays as it is, unless a mount would hide it.
fn storage_path(path: &Path) -> PathBuf {
    match path.strip_prefix("/") {
        Ok(rest) if MOUNT_POINTS.iter().any(|mount| path.starts_with(mount)) => {
            Path::new("/host").join(rest)
        }
        _ => path.into(),
    }
}

#[cfg(test)]
mod tests;
