//! The programs that every simulated host has.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::checkout::checkout;
use crate::progress::step;
use crate::tool::{self, Tool};
use crate::{Key, Lab, Variant, packages};

const INIT: &str = "tallyvm-lab-init";

/// A perf that needs only libelf and the C library, for it is copied into every host and many guests.
const PERF_OPTIONS: &[&str] = &[
    "EXTRA_CFLAGS=-O1 -g0",
    "WERROR=0",
    "BUILD_BPF_SKEL=0",
    "NO_BABELTRACE2=1",
    "NO_CAPSTONE=1",
    "NO_DEMANGLE=1",
    "NO_JEVENTS=1",
    "NO_JVMTI=1",
    "NO_LIBBPF=1",
    "NO_LIBDEBUGINFOD=1",
    "NO_LIBDW=1",
    "NO_LIBLLVM=1",
    "NO_LIBNUMA=1",
    "NO_LIBPFM4=1",
    "NO_LIBPYTHON=1",
    "NO_LIBTRACEEVENT=1",
    "NO_LIBZSTD=1",
    "NO_LZMA=1",
    "NO_PERF_READ_VDSO32=1",
    "NO_PERF_READ_VDSOX32=1",
    "NO_RUST=1",
    "NO_SDT=1",
    "NO_SHELLCHECK=1",
    "NO_SLANG=1",
];

const VIRTIOFSD: &str = "virtiofsd@1.14.0";
/// Its own profile has link-time optimization, which would double the time of the build.
const VIRTIOFSD_PROFILE: [(&str, &str); 6] = [
    ("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16"),
    ("CARGO_PROFILE_RELEASE_DEBUG", "false"),
    ("CARGO_PROFILE_RELEASE_INCREMENTAL", "false"),
    ("CARGO_PROFILE_RELEASE_LTO", "off"),
    ("CARGO_PROFILE_RELEASE_OPT_LEVEL", "2"),
    ("CARGO_PROFILE_RELEASE_STRIP", "true"),
];

/// Where the programs are on this machine.
#[derive(Debug)]
#[non_exhaustive]
pub struct Programs {
    /// The simulated host's init.
    pub init: PathBuf,
    /// BusyBox.
    pub busybox: PathBuf,
    /// perf, built from the kernel's source.
    pub perf: PathBuf,
    /// The static build of tallyvm.
    pub tallyvm: PathBuf,
    /// The stock server for shared directories.
    pub virtiofsd: PathBuf,
}

impl Programs {
    /// The name and path of each program that belongs on `PATH`.
    pub fn on_path(&self) -> Vec<(String, PathBuf)> {
        let all = [
            ("busybox", &self.busybox),
            ("perf", &self.perf),
            ("tallyvm", &self.tallyvm),
            ("virtiofsd", &self.virtiofsd),
        ];
        all.map(|(name, path)| (name.to_owned(), path.clone()))
            .into()
    }
}

impl Lab {
    /// The programs that every simulated host has.
    pub fn programs(&self) -> Result<Programs> {
        packages::require(&self.cache, packages::RUN)?;
        let virtiofsd = self.virtiofsd()?;
        let directory = release_build()?;
        Ok(Programs {
            init: directory.join(INIT),
            busybox: which::which("busybox")?,
            perf: self.perf()?,
            tallyvm: directory.join("tallyvm"),
            virtiofsd,
        })
    }

    fn virtiofsd(&self) -> Result<PathBuf> {
        let profile = VIRTIOFSD_PROFILE.map(|(name, value)| format!("{name}={value}"));
        let key = Key::default().with(VIRTIOFSD).with_all(profile);
        let entry = self.cache.entry("virtiofsd", &key, |entry| {
            packages::require(&self.cache, packages::VIRTIOFSD)?;
            let objects = entry.join("objects");
            step("building virtiofsd", || {
                let mut cargo = Command::new(env!("CARGO"));
                cargo.args(["install", "--locked", "--no-track", VIRTIOFSD]);
                cargo.arg("--root").arg(entry);
                cargo.arg("--target-dir").arg(&objects);
                cargo.envs(VIRTIOFSD_PROFILE).run()?;
                Ok(fs::remove_dir_all(objects)?)
            })
        })?;
        Ok(entry.join("bin/virtiofsd"))
    }

    fn perf(&self) -> Result<PathBuf> {
        let key = self.linux_archive()?.key.with_all(PERF_OPTIONS);
        let entry = self.cache.entry("perf", &key, |entry| {
            packages::require(&self.cache, packages::BUILD)?;
            let source = self.linux_source(Variant::Stock)?.join("tools/perf");
            let objects = entry.join("objects");
            fs::create_dir(&objects)?;
            step("building perf", || {
                let mut make = tool::make(&self.cache)?;
                make.args(["--file=Makefile.perf", &format!("O={}", objects.display())]);
                make.args(PERF_OPTIONS)
                    .arg("perf")
                    .current_dir(source)
                    .run()?;
                Command::new("strip")
                    .arg("-o")
                    .args([entry.join("perf"), objects.join("perf")])
                    .run()?;
                Ok(fs::remove_dir_all(objects)?)
            })
        })?;
        Ok(entry.join("perf"))
    }
}

/// Has cargo build the host's init and tallyvm, once in a process. Returns their directory.
fn release_build() -> Result<&'static Path> {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    if let Some(directory) = DIRECTORY.get() {
        return Ok(directory);
    }
    let cargo = |arguments: &[&str]| {
        let mut cargo = Command::new(env!("CARGO"));
        // Cargo sets these for the package that has called us. A build script that watches them
        // would have everything linked again whenever another package calls.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
            if prefixes.iter().any(|prefix| text.starts_with(prefix)) {
                cargo.env_remove(&name);
            }
        }
        cargo.current_dir(checkout()).args(arguments).run()
    };
    let messages = step("building tallyvm", || {
        cargo(&["static"])?;
        // With tallyvm selected too, the dependencies keep their features and are not built again.
        let selection = ["--package", "tallyvm", "--package", INIT, "--bin", INIT];
        let format = "--message-format=json-render-diagnostics";
        cargo(&[&["build", "--release", format][..], &selection].concat())
    })?;

    let parsed = messages.lines().flat_map(serde_json::from_str::<Value>);
    let mut built = parsed.filter_map(|message| message["executable"].as_str().map(PathBuf::from));
    let init = built.next().context("cargo built no program")?;
    Ok(DIRECTORY.get_or_init(|| init.with_file_name("")))
}
