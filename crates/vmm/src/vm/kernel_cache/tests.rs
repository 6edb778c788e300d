use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use linux_loader::bootparam::{LOADED_HIGH, XLF_KERNEL_64, setup_header};
use tallyvm_bundle::resolve_modules;
use tempfile::TempDir;
use vm_memory::ByteValued;

use super::*;
use crate::{Balloon, Config, Drive, Entropy, Interface};

const INDEX: &str = "k/virtio_mmio.ko.gz: k/ring.ko.zst k/core.ko\nk/ring.ko.zst: k/core.ko\n\
    k/core.ko:\nk/virtio-rng.ko.xz: k/core.ko\nk/sound.ko.gz:\nk/erofs.ko.gz:\n";

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

fn lz4(content: &[u8]) -> Vec<u8> {
    let block = lz4_flex::block::compress(content);
    [&b"\x02\x21\x4c\x18"[..], &size_of(&block), &block].concat()
}

fn xz(content: &[u8]) -> Vec<u8> {
    let options = lzma_rust2::XzOptions::with_preset(0);
    let mut encoder = lzma_rust2::XzWriter::new(Vec::new(), options).unwrap();
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

fn zstd(content: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(content, ruzstd::encoding::CompressionLevel::Fastest)
}

fn size_of(content: &[u8]) -> [u8; 4] {
    u32::try_from(content.len()).unwrap().to_le_bytes()
}

/// The payload that Linux's build makes with a format other than gzip.
fn sized(compress: fn(&[u8]) -> Vec<u8>, content: &[u8]) -> Vec<u8> {
    [&compress(content)[..], &size_of(content)].concat()
}

/// An ELF kernel of one segment, which ends with `version`.
fn vmlinux(version: &str) -> Vec<u8> {
    let address = 16 << 20;
    let header = [0x0001_0102_464c_457f, 0, 0x1_003e_0002, address, 64, 0];
    let sizes = [0x0038_0040_0000_0000, 1];
    let segment = [0x5_0000_0001, 0, address, address, 120, 120, 0];
    let words = [&header[..], &sizes, &segment].concat();
    let bytes = words.into_iter().flat_map(u64::to_le_bytes);
    bytes.chain(version.bytes()).collect()
}

fn bzimage(payload: &[u8]) -> Vec<u8> {
    let header = setup_header {
        setup_sects: 1,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x020f,
        loadflags: LOADED_HIGH,
        xloadflags: XLF_KERNEL_64,
        payload_offset: 100,
        payload_length: payload.len().try_into().unwrap(),
        ..Default::default()
    };
    let mut image = [&[0; 0x1f1], header.as_slice()].concat();
    image.resize(1024 + 100, 0);
    [&image, payload, b"the decompressor"].concat()
}

struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn cache(&self) -> PathBuf {
        self.0.path().join("cache/kernels")
    }

    fn install(&self, release: &str, payload: &[u8]) -> InstalledKernel {
        let modules = self.0.path().join("lib/modules").join(release);
        fs::create_dir_all(modules.join("k")).unwrap();
        for (name, content) in [
            ("vmlinuz", bzimage(payload)),
            ("modules.dep", INDEX.into()),
            ("k/virtio_mmio.ko.gz", gzip(b"mmio")),
            ("k/ring.ko.zst", zstd(b"ring")),
            ("k/core.ko", b"core".into()),
            ("k/virtio-rng.ko.xz", xz(b"rng")),
            ("k/sound.ko.gz", gzip(b"sound")),
        ] {
            fs::write(modules.join(name), content).unwrap();
        }
        InstalledKernel {
            image: modules.join("vmlinuz"),
            modules,
            needs_keys: true,
        }
    }

    fn install_plain(&self, release: &str) -> InstalledKernel {
        self.install(release, &gzip(&vmlinux(release)))
    }

    fn unpack(&self, kernel: &InstalledKernel) -> InstalledKernel {
        kernel.unpacked(self.cache()).unwrap()
    }

    fn entry_count(&self) -> usize {
        let found = fs::read_dir(self.cache()).unwrap().flatten();
        found.filter(|it| it.path().is_dir()).count()
    }
}

#[test]
fn a_kernel_is_unpacked_from_each_format() {
    let elf = vmlinux("1");
    for payload in [
        gzip(&elf),
        sized(lz4, &elf),
        sized(xz, &elf),
        sized(zstd, &elf),
    ] {
        let host = Host::new();
        let kernel = host.unpack(&host.install("1", &payload));
        assert_eq!(fs::read(kernel.image).unwrap(), elf);
    }
}

#[test]
fn a_kernel_that_cannot_be_unpacked_boots_as_it_is() {
    let elf = vmlinux("1");
    let mut wrong_checksum = sized(zstd, &elf);
    *wrong_checksum.iter_mut().nth_back(4).unwrap() ^= 1;
    for payload in [
        b"BZh91AY&SY".into(),
        Vec::new(),
        sized(xz, &elf)[..60].into(),
        [&lz4(&elf)[..], &size_of(b"less")].concat(),
        wrong_checksum,
        gzip(b"no ELF file"),
    ] {
        let host = Host::new();
        let installed = host.install("1", &payload);
        let kernel = host.unpack(&installed);
        assert_eq!(kernel.image, installed.image);
        assert!(kernel.modules.join("virtio_mmio.ko").exists());
        assert_eq!(host.unpack(&installed), kernel);
    }
}

#[test]
fn modules_are_unpacked_and_keep_their_order() {
    let host = Host::new();
    let installed = host.install_plain("1");
    let kernel = host.unpack(&installed);
    let resolve = |wanted| resolve_modules(&kernel.modules, wanted).unwrap();
    let files = resolve(&["virtio_mmio", "ext4", "virtio_rng", "sound"]);
    let contents = files.iter().map(|file| fs::read_to_string(file).unwrap());
    assert_eq!(Vec::from_iter(contents), ["core", "ring", "mmio", "rng"]);
    assert!(files.iter().all(|file| file.extension().unwrap() == "ko"));
    // A module whose file is missing must not pass for built in.
    assert_eq!(
        resolve(&["erofs"]),
        [installed.modules.join("k/erofs.ko.gz")]
    );
}

#[test]
fn only_a_kernel_that_is_known_not_to_enforce_signatures_does_without_keys() {
    let optional = "CONFIG_MODULE_SIG=y\n# CONFIG_MODULE_SIG_FORCE is not set\n";
    for (path, config, needs_keys) in [
        ("boot/config-1", optional, false),
        ("lib/modules/1/config", optional, false),
        ("boot/config-2", optional, true),
        ("boot/config-1", "CONFIG_MODULE_SIG_FORCE=y\n", true),
    ] {
        let host = Host::new();
        let installed = host.install_plain("1");
        fs::create_dir(host.0.path().join("boot")).unwrap();
        fs::write(host.0.path().join(path), config).unwrap();
        assert_eq!(host.unpack(&installed).needs_keys, needs_keys, "{path}");
    }
}

#[test]
fn every_driver_of_a_machine_is_cached() {
    let config = Config::builder("")
        .drive(Drive::new("a", "a"))
        .interface(Interface::new("a", "a"))
        .share(crate::Share::new("a"))
        .entropy(Entropy::default())
        .balloon(Balloon::default());
    for driver in config.machine.drivers() {
        assert!(entry::DRIVERS.contains(&driver), "{driver}");
    }
}

#[test]
fn parallel_and_later_calls_share_one_copy() {
    let host = Host::new();
    let installed = host.install_plain("1");
    let identity = || {
        let status = host.unpack(&installed).image.metadata().unwrap();
        (status.ino(), status.modified().unwrap())
    };
    let identities = thread::scope(|scope| {
        let threads = [(); 8].map(|()| scope.spawn(identity));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(identities, [identity(); 8]);
    assert_eq!(host.entry_count(), 1);
}

#[test]
fn an_upgrade_under_the_same_name_replaces_the_copy() {
    let host = Host::new();
    host.unpack(&host.install_plain("1"));
    let upgraded = host.unpack(&host.install("1", &gzip(&vmlinux("upgraded"))));
    assert!(fs::read(upgraded.image).unwrap().ends_with(b"upgraded"));
    assert_eq!(host.entry_count(), 1);
}

#[test]
fn a_copy_goes_with_its_kernel_and_foreign_files_stay() {
    let host = Host::new();
    let old = host.install_plain("1");
    let new = host.install_plain("2");
    let old_copy = host.unpack(&old);
    host.unpack(&new);
    fs::create_dir(host.cache().join("linux-7.3")).unwrap();
    assert!(old_copy.image.exists());

    fs::remove_dir_all(old.modules).unwrap();
    host.unpack(&new);
    assert!(!old_copy.modules.exists());
    assert_eq!(host.entry_count(), 2);
}

#[test]
fn what_a_killed_process_or_a_cleaner_left_is_made_anew() {
    let host = Host::new();
    let installed = host.install_plain("1");
    let kernel = host.unpack(&installed);
    let damages: [&dyn Fn() -> io::Result<()>; _] = [
        &|| fs::rename(&kernel.modules, host.cache().join(PARTIAL)),
        &|| fs::write(&kernel.image, "cut"),
        &|| fs::remove_file(kernel.modules.join("ring.ko")),
        &|| fs::write(kernel.modules.join("manifest"), "noise"),
    ];
    for damage in damages {
        damage().unwrap();
        assert_eq!(host.unpack(&installed), kernel);
        assert_eq!(fs::read(&kernel.image).unwrap(), vmlinux("1"));
        assert!(kernel.modules.join("ring.ko").exists());
        assert_eq!(host.entry_count(), 1);
    }
}

#[test]
fn a_held_lock_delays_no_reader_and_a_writer_gives_up() {
    let host = Host::new();
    let installed = host.install_plain("1");
    let kernel = host.unpack(&installed);
    let _held = lock(&host.cache(), PATIENCE).unwrap();
    assert_eq!(host.unpack(&installed), kernel);
    let refusal = lock(&host.cache(), POLL_INTERVAL).unwrap_err();
    assert!(refusal.to_string().contains("keeps it locked"));
}

#[test]
fn a_cache_that_cannot_be_written_is_named() {
    let host = Host::new();
    let installed = host.install_plain("1");
    let cache = installed.image.join("cache");
    let message = installed.unpacked(&cache).unwrap_err().to_string();
    assert!(message.contains(cache.to_str().unwrap()), "{message}");
}
