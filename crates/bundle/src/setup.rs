//! The frames that give the guest its working directory, symbolic links and environment.

use std::path::{Path, PathBuf};

use tallyvm_protocol::{Frames, Kind};

use crate::environment::Environment;
use crate::tree::FileTree;

/// Adds the working directory and the links. `map_path` turns a path in the archive into the path
/// at which the running guest finds it.
pub fn add_paths(frames: &mut Frames, tree: &FileTree, map_path: impl Fn(&Path) -> PathBuf) {
    frames.add(Kind::Directory, [map_path(&tree.working_directory)]);
    for (name, target) in &tree.links {
        frames.add(Kind::Link, [map_path(name), map_path(target)]);
    }
}

pub fn add_environment(frames: &mut Frames, environment: Environment) {
    for (name, value) in environment {
        frames.add(Kind::Variable, [name.into(), value]);
    }
}
