//! Asks Cargo about the workspace's packages.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// A member of the workspace. Its paths are relative to the workspace's root.
pub struct Package {
    /// The name in its manifest.
    pub name: String,
    /// The directory of its manifest.
    pub directory: PathBuf,
    /// The packages that it depends on, without build and dev dependencies.
    pub dependencies: Vec<String>,
    /// The root files of its library, binaries, examples and benchmarks.
    pub roots: Vec<PathBuf>,
}

/// Lists the members of the workspace at `directory`.
pub fn packages(directory: &Path) -> io::Result<Vec<Package>> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .current_dir(directory)
        .output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
    }
    let metadata: Value = serde_json::from_slice(&output.stdout)?;
    let root = text(&metadata["workspace_root"]);
    let members = list(&metadata["packages"]);
    Ok(members.map(|member| package(member, &root)).collect())
}

fn package(metadata: &Value, root: &str) -> Package {
    let relative = |path: &Value| {
        let path = PathBuf::from(text(path));
        path.strip_prefix(root).unwrap_or(&path).to_owned()
    };
    let mut directory = relative(&metadata["manifest_path"]);
    directory.pop();
    Package {
        name: text(&metadata["name"]),
        directory,
        dependencies: list(&metadata["dependencies"])
            .filter(|dependency| dependency["kind"].is_null())
            .map(|dependency| text(&dependency["name"]))
            .collect(),
        roots: list(&metadata["targets"])
            .filter(|target| target["kind"][0] != "test" && target["kind"][0] != "custom-build")
            .map(|target| relative(&target["src_path"]))
            .collect(),
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
