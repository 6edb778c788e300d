//! The guest's root disk.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tallyvm_lab::Lab;

const INIT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin/bench-init.rs");

/// Makes the disk in `directory`, and returns its path.
pub fn build(lab: &Lab, directory: &Path) -> Result<PathBuf> {
    let (root, disk) = (directory.join("root"), directory.join("root.ext4"));
    for name in ["dev", "sbin"] {
        fs::create_dir_all(root.join(name))?;
    }
    // Without a console init starts with no standard streams, and Rust's runtime opens this.
    File::create(root.join("dev/null"))?;
    fs::copy(lab.programs()?.busybox, root.join("busybox"))?;

    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc
        .args([INIT, "--edition=2024", "-O", "-Cstrip=symbols"])
        .args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static"])
        .args(["-Clink-arg=-Wl,--entry=read_meter_first", "-o"])
        .arg(root.join("sbin/init"));
    let status = rustc.status().context("cannot run rustc")?;
    ensure!(status.success(), "cannot compile the guest's init");

    let mut mke2fs = Command::new("/sbin/mke2fs");
    mke2fs
        .args(["-q", "-t", "ext4", "-b", "4096", "-d"])
        .args([&root, &disk])
        .arg("16M")
        .stdout(Stdio::null());
    let status = mke2fs.status().context("cannot run mke2fs")?;
    ensure!(status.success(), "cannot make the guest's disk");
    Ok(disk)
}
