//! Adds programs and files to a guest, each with the interpreters and libraries that it needs.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::elf::DynamicInfo;
use crate::environment::{Environment, ProgramFinder, join_paths, standard_environment};
use crate::error::{Error, Result};
use crate::input::Input;
use crate::layout::{LAST_LIBRARY_DIRECTORIES, PathPair};
use crate::libraries::Libraries;
use crate::shebang::Shebang;
use crate::tree::{FileTree, canonical_file};
use crate::working_files::{self, Added, Placement};

/// Linux follows no longer chain of interpreters than this.
const MAX_INTERPRETER_DEPTH: u8 = 5;

pub struct Bundle {
    pub tree: FileTree,
    pub libraries: Libraries,
    program_finder: ProgramFinder,
    /// The loader of each dynamic executable. The key is the executable's stored path.
    loaders: BTreeMap<PathBuf, PathBuf>,
    /// The names of the files in the working directory, each with the reason, if there is one, why
    /// it could not run as a program.
    working_files: BTreeMap<OsString, Option<String>>,
    /// The reason why the file that is being added could not run. Finding one does not stop the
    /// search for its other dependencies, since the file may never be run.
    problem: Option<String>,
}

impl Bundle {
    pub fn new(host_working_directory: &Path) -> Self {
        Self {
            tree: FileTree::new(host_working_directory),
            libraries: Libraries::new(),
            program_finder: ProgramFinder::default(),
            loaders: BTreeMap::new(),
            working_files: BTreeMap::new(),
            problem: None,
        }
    }

    /// Adds files and directories to the guest's working directory.
    pub fn add_to_working_directory(&mut self, paths: &[PathBuf]) -> Result<()> {
        let directory = self.tree.working_directory.clone();
        for added in
            working_files::add(&mut self.tree.archive, &directory, paths, Placement::Final)?
        {
            let Added {
                file,
                stored,
                given,
            } = added;
            let name = stored.file_name().unwrap_or_default();
            let is_library = name.to_string_lossy().contains(".so");
            if file.is_executable() || is_library {
                self.add_dependencies(&file, &stored, 0)?;
            }
            // It may be mere data, so a problem matters only if it turns out to be the program.
            let problem = self.problem.take();
            if stored.parent() == Some(&directory) {
                self.working_files.insert(name.into(), problem);
            }
            if let Some(given) = given.filter(|_| is_library) {
                // `dlopen` then finds it by its name alone, and by the path that it has on the host.
                let by_name = LAST_LIBRARY_DIRECTORIES.map(|it| Path::new(it).join(name));
                for link in by_name.into_iter().chain([directory.join(given)]) {
                    let entry = self.tree.links.entry(link);
                    entry.or_insert_with(|| stored.clone());
                }
            }
        }
        Ok(())
    }

    pub fn is_in_working_directory(&self, name: &OsStr) -> bool {
        self.working_files.contains_key(name)
    }

    /// Adds a program, and returns the path by which the guest runs it.
    ///
    /// `name` is a file that is already in the working directory, a path, or a name on `PATH`.
    pub fn add_program(&mut self, name: &OsStr) -> Result<PathBuf> {
        let cannot_run = |problem| Error::ProgramCannotRun {
            program: name.into(),
            problem,
        };
        let file_name = Path::new(name).strip_prefix(".").unwrap_or(Path::new(name));
        if let Some(problem) = self.working_files.get(file_name.as_os_str()) {
            return match problem {
                Some(problem) => Err(cannot_run(problem.clone())),
                None => Ok(Path::new(".").join(file_name)),
            };
        }

        let Some(path) = self.program_finder.find(name) else {
            return Err(Error::ProgramNotFound(name.into()));
        };
        if let Err(Error::File { cause, .. }) = canonical_file(&path) {
            return Err(cannot_run(cause.to_string()));
        }
        self.add_executable(&path, 0)?;
        match self.problem.take() {
            Some(problem) => Err(cannot_run(problem)),
            None => Ok(path),
        }
    }

    /// Returns the loader of a program that was added, if it is a dynamic executable.
    pub fn loader_of(&self, program: &Path) -> Option<&Path> {
        let stored = self.tree.stored_path(program);
        self.loaders.get(&stored).map(PathBuf::as_path)
    }

    /// Returns the variables with which the guest finds the programs and libraries that were added.
    pub fn environment(&self) -> Environment {
        let mut variables = standard_environment(&self.program_finder.extra_directories);
        let directories = self.libraries.extra_directories();
        if !directories.is_empty() {
            variables.push(("LD_LIBRARY_PATH", join_paths(directories)));
        }
        variables
    }

    /// Adds a program or an interpreter. `depth` is 0 for a program, 1 for its interpreter, and so
    /// on.
    fn add_executable(&mut self, path: &Path, depth: u8) -> Result<()> {
        if depth > MAX_INTERPRETER_DEPTH {
            self.problem = Some("its interpreters name each other without end".into());
        } else if !path.is_file() {
            self.problem = Some(format!("its interpreter {path:?} is not on this host"));
        } else if !canonical_file(path)?.is_executable() {
            self.problem = Some(format!("{path:?} is not executable (chmod +x)"));
        } else {
            let (file, stored) = self.tree.add_file(&PathPair::same(path))?;
            self.add_dependencies(&file, &stored, depth)?;
        }
        Ok(())
    }

    /// Adds a script's interpreter, or an ELF file's loader and libraries. `stored` is the file's
    /// path in the guest.
    fn add_dependencies(&mut self, file: &Input, stored: &Path, depth: u8) -> Result<()> {
        let mut start = [0; Shebang::MAX_SIZE];
        let length = file.explain(file.open()?.read(&mut start))?;
        if let Some(shebang) = Shebang::parse(&start[..length]) {
            return self.add_interpreter(&shebang, depth + 1);
        }

        let info = DynamicInfo::read(&file.open()?);
        if let Some(loader) = &info.interpreter {
            self.add_executable(Path::new(loader), depth + 1)?;
            self.loaders.insert(stored.into(), loader.into());
        }
        let path = PathPair {
            host: file.path.clone(),
            guest: stored.into(),
        };
        let origin = path.directory();
        if let Some(name) = self.libraries.add_needed(&mut self.tree, info, &origin)? {
            self.problem = Some(format!(
                "it needs {name:?}, which is not on this host; install it or set LD_LIBRARY_PATH"
            ));
        }
        Ok(())
    }

    fn add_interpreter(&mut self, shebang: &Shebang<'_>, depth: u8) -> Result<()> {
        if shebang.has_windows_line_end {
            let problem = "its #! line ends as on Windows; save it with Unix line ends";
            self.problem = Some(problem.into());
            return Ok(());
        }
        self.add_executable(shebang.interpreter, depth)?;
        if let Some(name) = shebang.env_program {
            match self.program_finder.find(name) {
                Some(path) => self.add_executable(&path, depth)?,
                None => self.problem = Some(format!("its interpreter {name:?} is not on PATH")),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
