//! One kernel in the cache: a directory with its ELF file, some modules, their index and a manifest.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tallyvm_bundle::ModuleIndex;

use super::decompress;
use crate::arch::x86::Kernel;
use crate::error::{Context, Result};
use crate::vm::installed_kernel::{INDEX, InstalledKernel};

/// Every module that some machine may need.
pub const DRIVERS: [&str; 11] = [
    "crc32c_generic",
    "erofs",
    "ext4",
    "overlay",
    "virtio_balloon",
    "virtio_blk",
    "virtio_mmio",
    "virtio_net",
    "virtio_rng",
    "virtiofs",
    "vmw_vsock_virtio_transport",
];
pub const WRITE: &str = "write the cache of kernels at";
const MANIFEST: &str = "manifest";
const VMLINUX: &str = "vmlinux";
/// With any of these, a kernel refuses a module unless it has checked the signature.
const ENFORCING_OPTIONS: [&str; 4] = [
    "CONFIG_IMA_APPRAISE_REQUIRE_MODULE_SIGS=y",
    "CONFIG_LOCK_DOWN_KERNEL_FORCE_CONFIDENTIALITY=y",
    "CONFIG_LOCK_DOWN_KERNEL_FORCE_INTEGRITY=y",
    "CONFIG_MODULE_SIG_FORCE=y",
];

/// A file as it was at one time. Packages set a file's mtime, but cannot set its ctime.
#[derive(Debug, PartialEq, Hash, Serialize, Deserialize)]
struct Stamp {
    path: OsString,
    size: u64,
    times: [i64; 4],
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let status = path.metadata()?;
        Ok(Self {
            path: std::path::absolute(path)?.into(),
            size: status.len(),
            times: [
                status.mtime(),
                status.mtime_nsec(),
                status.ctime(),
                status.ctime_nsec(),
            ],
        })
    }

    fn is_current(&self) -> bool {
        Self::of(self.path.as_ref()).is_ok_and(|now| now == *self)
    }
}

/// All that an entry is made from. The index stands for the modules, since `depmod` rewrites it
/// whenever a package changes one.
#[derive(Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct Source {
    image: Stamp,
    index: Stamp,
    /// Another release of tallyvm may want others.
    drivers: Vec<String>,
}

impl Source {
    pub fn of(kernel: &InstalledKernel) -> Result<Self> {
        let index = kernel.modules.join(INDEX);
        Ok(Self {
            image: Stamp::of(&kernel.image).file_context("read the kernel", &kernel.image)?,
            index: Stamp::of(&index).file_context("read depmod's index", &index)?,
            drivers: DRIVERS.map(String::from).into(),
        })
    }

    /// It only names the entry. The manifest has the whole source.
    pub fn digest(&self) -> u64 {
        let mut hasher = crc32fast::Hasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    source: Source,
    needs_keys: bool,
    /// The size of each file, since a cleaner of old files may remove some and leave others.
    sizes: BTreeMap<OsString, u64>,
}

/// An entry that has all its files.
pub struct Entry {
    directory: PathBuf,
    manifest: Manifest,
}

impl Entry {
    pub fn open(directory: &Path) -> Option<Self> {
        let bytes = fs::read(directory.join(MANIFEST)).ok()?;
        let manifest: Manifest = ciborium::from_reader(&bytes[..]).ok()?;
        let is_there = |(name, size): (&OsString, &u64)| {
            fs::metadata(directory.join(name)).is_ok_and(|status| status.len() == *size)
        };
        manifest.sizes.iter().all(is_there).then(|| Self {
            directory: directory.into(),
            manifest,
        })
    }

    /// Fills the empty `directory`.
    pub fn create(directory: &Path, kernel: &InstalledKernel, source: Source) -> Result<Self> {
        let mut entry = Self {
            directory: directory.into(),
            manifest: Manifest {
                source,
                needs_keys: needs_keys(kernel),
                sizes: BTreeMap::new(),
            },
        };
        entry.add_kernel(&kernel.image)?;
        entry.add_modules(&kernel.modules)?;
        let mut bytes = Vec::new();
        let encoded = ciborium::into_writer(&entry.manifest, &mut bytes);
        encoded
            .map_err(io::Error::other)
            .file_context(WRITE, directory)?;
        write_durably(&directory.join(MANIFEST), &bytes)?;
        Ok(entry)
    }

    pub fn rename(&mut self, directory: PathBuf) -> Result<()> {
        fs::rename(&self.directory, &directory).file_context(WRITE, &directory)?;
        self.directory = directory;
        Ok(())
    }

    pub fn is_from(&self, source: &Source) -> bool {
        self.manifest.source == *source
    }

    /// Whether its kernel is still installed, and unchanged.
    pub fn is_current(&self) -> bool {
        let source = &self.manifest.source;
        source.image.is_current() && source.index.is_current()
    }

    pub fn into_kernel(self) -> InstalledKernel {
        let image = if self.manifest.sizes.contains_key(OsStr::new(VMLINUX)) {
            self.directory.join(VMLINUX)
        } else {
            self.manifest.source.image.path.into()
        };
        InstalledKernel {
            image,
            modules: self.directory,
            needs_keys: self.manifest.needs_keys,
        }
    }

    /// A kernel that cannot be unpacked here is left to unpack itself.
    fn add_kernel(&mut self, image: &Path) -> Result<()> {
        let Some(payload) = Kernel::inspect(image.into())?.payload()? else {
            return Ok(());
        };
        let content = match decompress::kernel(&payload) {
            Ok(content) => content,
            Err(problem) => {
                log::debug!("cannot unpack {}: {problem}", image.display());
                return Ok(());
            }
        };
        self.add(VMLINUX.as_ref(), &content)?;
        let path = self.directory.join(VMLINUX);
        if let Err(problem) = Kernel::inspect(path.clone()) {
            log::debug!("{problem}");
            self.manifest.sizes.remove(OsStr::new(VMLINUX));
            fs::remove_file(&path).file_context(WRITE, &path)?;
        }
        Ok(())
    }

    fn add_modules(&mut self, directory: &Path) -> Result<()> {
        let directory = std::path::absolute(directory).file_context("find", directory)?;
        let index = ModuleIndex::read(&directory)?;
        let mut places = BTreeMap::new();
        for file in index.load_order(&DRIVERS) {
            places.insert(file, self.add_module(&directory.join(file))?);
        }
        let excerpt = index.excerpt(&DRIVERS, &places);
        self.add(INDEX.as_ref(), excerpt.as_bytes())
    }

    /// Returns the module's path for the index. One that is not compressed, or that cannot be
    /// unpacked here, stays where it is, and so troubles only a guest that needs it.
    fn add_module(&mut self, path: &Path) -> Result<PathBuf> {
        let content = fs::read(path).and_then(|packed| decompress::file(&packed));
        match path.file_stem().zip(content.ok()) {
            Some((name, content)) => self.add(name, &content).map(|()| name.into()),
            None => Ok(path.into()),
        }
    }

    fn add(&mut self, name: &OsStr, content: &[u8]) -> Result<()> {
        let size = content.len() as u64;
        self.manifest.sizes.insert(name.into(), size);
        write_durably(&self.directory.join(name), content)
    }
}

/// Whether the kernel enforces modules' signatures, or has no configuration that would tell.
fn needs_keys(kernel: &InstalledKernel) -> bool {
    let release = kernel.modules.file_name().unwrap_or_default().display();
    let root = kernel.modules.ancestors().nth(3).unwrap_or(Path::new("/"));
    let paths = [
        kernel.modules.join("config"),
        root.join(format!("boot/config-{release}")),
    ];
    let config = paths.iter().find_map(|path| fs::read_to_string(path).ok());
    config.is_none_or(|it| it.lines().any(|line| ENFORCING_OPTIONS.contains(&line)))
}

/// Without the sync, a power cut could leave a file of the right size that holds zeros.
fn write_durably(path: &Path, content: &[u8]) -> Result<()> {
    let mut file = File::create_new(path).file_context(WRITE, path)?;
    file.write_all(content).file_context(WRITE, path)?;
    file.sync_data().file_context(WRITE, path)
}
