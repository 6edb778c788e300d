//! Works out, before boot, all that a program needs in the guest.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use tallyvm_agent::protocol::{self, Kind};

use super::Program;
use super::archive::{Archive, MOUNT_POINTS};
use super::libraries::{Finder, Place, SearchPath};
use crate::elf::{self, Elf, Needs};
use crate::error::{Context, Error, Result};
use crate::input::Input;

const COPY: &str = "copy in";
const STANDARD_PATH: [&str; 6] = [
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
/// How much of a script Linux reads for its `#!` line.
const SHEBANG_LIMIT: usize = 256;

#[derive(Clone, Debug)]
pub struct Job {
    pub name: PathBuf,
    pub archive: Archive,
    /// The frames that describe the job to the agent.
    pub request: Vec<u8>,
    /// Where on the host each output file goes.
    pub outputs: Vec<PathBuf>,
}

impl Job {
    pub fn prepare(program: Program) -> Result<Self> {
        let host_directory = env::current_dir().context("find the working directory")?;
        let mut bundle = Bundle::new(&host_directory);
        for path in &program.files {
            bundle.add_to_working_directory(path)?;
        }
        let executable = bundle.add_program(&program.name)?;

        let outputs: Vec<_> = (program.outputs.iter())
            .map(|path| host_directory.join(path))
            .collect();
        for path in &outputs {
            super::session::create_output(path, 0)?;
        }
        Ok(Self {
            request: request(&program, &bundle, &executable)?,
            name: program.name.into(),
            archive: bundle.archive,
            outputs,
        })
    }
}

fn request(program: &Program, bundle: &Bundle, executable: &Path) -> Result<Vec<u8>> {
    let mut request = Vec::new();
    let mut add = |kind, fields: &[&OsStr]| {
        let fields: Vec<_> = fields.iter().map(|field| field.as_bytes()).collect();
        let payload = fields.join(&0);
        if payload.len() >= protocol::MAX_PAYLOAD || fields.iter().any(|f| f.contains(&0)) {
            let problem = "an argument or a path holds a NUL byte, or is 128 KiB or longer";
            return Err(cannot_run(&program.name, problem));
        }
        protocol::send(&mut request, kind, &payload).context("describe the program")
    };
    add(Kind::Directory, &[bundle.directory.as_ref()])?;
    for (name, target) in &bundle.links {
        add(Kind::Link, &[name.as_ref(), target.as_ref()])?;
    }
    for (name, value) in bundle.environment() {
        add(Kind::Variable, &[name.as_ref(), &value])?;
    }
    for argument in [&program.name].into_iter().chain(&program.arguments) {
        add(Kind::Argument, &[argument])?;
    }
    for path in &program.outputs {
        add(Kind::Output, &[path.as_ref()])?;
    }
    if program.merge_stderr {
        add(Kind::MergeStderr, &[])?;
    }
    add(Kind::Run, &[executable.as_ref()])?;
    Ok(request)
}

/// The guest's files. Each is stored at its real path, and its other names are symbolic links.
/// The agent makes those, so that they suit whatever layout the user's own initrd has.
struct Bundle {
    archive: Archive,
    links: BTreeMap<PathBuf, PathBuf>,
    /// The guest's working directory.
    directory: PathBuf,
    /// The files put there, by name, each with what it lacks to run.
    given: BTreeMap<OsString, Option<String>>,
    /// The directories of the host's `PATH` in which programs were found.
    path: Vec<PathBuf>,
    finder: Finder,
    /// What the program being added lacks to run.
    lack: Option<String>,
}

impl Bundle {
    fn new(host_directory: &Path) -> Self {
        Self {
            archive: Archive::default(),
            links: STANDARD_LINKS.map(|(a, b)| (a.into(), b.into())).into(),
            directory: storage_path(host_directory),
            given: BTreeMap::new(),
            path: Vec::new(),
            finder: Finder::new(),
            lack: None,
        }
    }

    fn add_to_working_directory(&mut self, path: &Path) -> Result<()> {
        let file = real_file(path)?;
        let name = path.file_name().unwrap_or_default();
        let guest = self.directory.join(name);
        self.archive.add(&guest, &file)?;
        if is_executable(&file) || name.to_string_lossy().contains(".so") {
            self.add_needs(&file, &guest, 0)?;
        }
        // It may be mere data, so what it lacks matters only if it turns out to be the program.
        self.given.insert(name.into(), self.lack.take());
        Ok(())
    }

    /// Returns the path by which the guest runs it.
    fn add_program(&mut self, name: &OsStr) -> Result<PathBuf> {
        let path = Path::new(name);
        let in_directory = path.strip_prefix(".").unwrap_or(path);
        let (path, lack) = if let Some(lack) = self.given.get(in_directory.as_os_str()) {
            (Path::new(".").join(in_directory), lack.clone())
        } else {
            let path = (self.locate(name)).ok_or_else(|| Error::ProgramNotFound(name.into()))?;
            if let Err(cause) = real_file(&path) {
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
        } else {
            let (file, guest) = self.add_file(&Place::same(path))?;
            if !is_executable(&file) {
                self.lack = Some(format!("{} is not executable (chmod +x)", path.display()));
            }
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
        if let Some(script) = start.strip_prefix(b"#!") {
            return self.add_interpreter(script, depth + 1);
        }
        let needs = elf_needs(file)?;
        let mut loaded = HashSet::new();
        if let Some(loader) = needs.interpreter.as_ref().map(Path::new) {
            self.add_executable(loader, depth + 1)?;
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
                let Some(place) = self.finder.find(&name, &search) else {
                    self.lack = Some(format!(
                        "it needs {name:?}, which is not on this host; install it or set LD_LIBRARY_PATH"
                    ));
                    continue;
                };
                let needs = elf_needs(&self.add_file(&place)?.0)?;
                let search = search.of_dependency(&needs, &origin(&place.host, &place.guest));
                queue.push_back((needs.libraries, search));
            }
        }
        Ok(())
    }

    fn add_interpreter(&mut self, script: &[u8], depth: u8) -> Result<()> {
        let line = script
            .split(|&byte| byte == b'\n')
            .next()
            .unwrap_or_default();
        if line.ends_with(b"\r") {
            self.lack = Some("its #! line ends as on Windows; save it with Unix line ends".into());
            return Ok(());
        }
        let mut words = (line.split(u8::is_ascii_whitespace)).filter(|word| !word.is_empty());
        let interpreter = Path::new(OsStr::from_bytes(words.next().unwrap_or_default()));
        self.add_executable(interpreter, depth)?;

        if interpreter.ends_with("env")
            && let Some(name) = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))
        {
            let name = OsStr::from_bytes(name);
            match self.locate(name) {
                Some(path) => self.add_executable(&path, depth)?,
                None => self.lack = Some(format!("its interpreter {name:?} is not on PATH")),
            }
        }
        Ok(())
    }

    fn environment(&self) -> Vec<(&'static str, OsString)> {
        let join = |directories: Vec<&OsStr>| directories.join(OsStr::new(":"));
        let standard = STANDARD_PATH.into_iter().chain(["."]).map(OsStr::new);
        let path = self.path.iter().map(AsRef::as_ref).chain(standard);
        let mut variables = vec![("HOME", "/root".into()), ("PATH", join(path.collect()))];
        if let libraries @ [_, ..] = &self.finder.unusual_directories[..] {
            let libraries = libraries.iter().map(AsRef::as_ref).collect();
            variables.push(("LD_LIBRARY_PATH", join(libraries)));
        }
        variables
    }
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

fn cannot_run(program: &OsStr, problem: impl Into<String>) -> Error {
    Error::ProgramCannotRun {
        program: program.into(),
        problem: problem.into(),
    }
}
