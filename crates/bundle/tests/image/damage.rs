//! Damaged images, and those beyond the limits.

use std::fs;

use serde_json::json;
use tallyvm_bundle::image::Error;

use crate::erofs;
use crate::layout::{Layout, MANIFEST, digest, gzip, noise};
use crate::tar::Tar;
use crate::work::Work;

#[test]
fn each_damaged_blob_is_named_and_the_cache_recovers() {
    let work = Work::new();
    let layout = Layout::new(&work);
    let parts = layout.image(&[Tar::default().file("a", ""), noise(300_000)]);
    for (blob, part) in [
        (&parts.manifest, "manifest is damaged"),
        (&parts.config, "configuration is damaged"),
        (&parts.layers[1], "layer 2 of 2 is damaged"),
    ] {
        let path = layout.path(blob);
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for (bytes, problem) in [
            (&flipped[..], "its digest is"),
            (&whole[..whole.len() / 2], "truncated"),
            (&whole.repeat(2), "longer"),
        ] {
            fs::write(&path, bytes).unwrap();
            work.refuses(work.get("layout"), &[part, problem]);
        }
        fs::remove_file(&path).unwrap();
        work.refuses(work.get("layout"), &["lacks blobs/sha256/"]);
        work.sh(&format!("mkfifo {}", path.display()));
        work.refuses(work.get("layout"), &["no regular file"]);
        fs::remove_file(&path).unwrap();
        fs::write(&path, whole).unwrap();
    }
    work.sh(
        "tar -c -C layout . >whole.tar; head -c 200000 whole.tar >cut.tar
        gzip -k whole.tar; head -c 200000 whole.tar.gz >cut.tgz",
    );
    work.refuses(
        work.get("cut.tar"),
        &["cut.tar is damaged: it is truncated"],
    );
    work.refuses(work.get("cut.tgz"), &["cut.tgz is damaged"]);
    assert_eq!(work.cache.list().unwrap(), []);
    assert_eq!(work.get("layout").unwrap().id, parts.config["digest"]);
}

#[test]
fn a_layers_content_must_have_the_configurations_digest() {
    let work = Work::new();
    let layer = gzip(&noise(10).0);
    Layout::new(&work).stored_image("amd64", &[(layer, digest(b"other"))]);
    work.refuses(
        work.get("layout"),
        &["the content of layer 1 of 1", &digest(b"other")],
    );
}

#[test]
fn impossible_and_excessive_layers_are_refused() {
    let tar = Tar::default;
    let named = |path: String| tar().pax(&[("path", path.as_bytes())]).file("", "");
    let sparse = |size: &[u8], map: &[u8]| {
        tar()
            .pax(&[("GNU.sparse.size", size), ("GNU.sparse.map", map)])
            .file("a", "12")
    };
    let huge = b"\x80\0\0\0\xff\xff\xff\xff\xff\xff\xfc\0";
    let endless_map = [
        ("GNU.sparse.major", &b"1"[..]),
        ("GNU.sparse.minor", b"0"),
        ("GNU.sparse.realsize", b"1"),
    ];
    let cases = [
        (
            tar().file("a", "").file("a/\x1bb", ""),
            "/a/b is below something",
        ),
        (tar().hard_link("a", "b"), "hard link to no file"),
        (
            tar().directory("d").hard_link("d/a", "d"),
            "hard link to no file",
        ),
        (tar().symlink("..", "a"), "/ is no directory"),
        (tar().symlink("a", ""), "without a target"),
        (tar().header(b'?', "a", 0, &[]), "unknown type"),
        (tar().header(b'0', "a", 9, &[]), "ends within a file"),
        (Tar(vec![1; 100]), "ends within a tar header"),
        (named("a\0b".into()), "NUL"),
        (sparse(b"9", b"5,1,0,1"), "sparse file's map"),
        (sparse(b"9", b"0,1"), "sparse file's map"),
        (sparse(b"99999999999", b"0,2"), "64 GiB"),
        (
            tar()
                .pax(&[("size", b"18446744073709551615")])
                .file("a", ""),
            "64 GiB",
        ),
        (
            tar()
                .pax(&[("a", &[0; 2000])])
                .header(b'L', "a", 0, &[(124, huge)]),
            "4 MiB",
        ),
        (
            tar().pax(&endless_map).file("a", vec![b'1'; 9 << 20]),
            "4 MiB",
        ),
        (
            tar().symlink("a", "b").symlink("b", "a").file("a/c", ""),
            "40 symbolic links",
        ),
        (named("a/".repeat(257) + "b"), "256 nested directories"),
        (named("a".repeat(256)), "255 bytes"),
        (named("abc/".repeat(1024) + "d"), "4,095 bytes"),
        (
            tar()
                .pax(&[("SCHILY.xattr.user.a", &[0; 65536])])
                .file("a", ""),
            "65,535 bytes",
        ),
    ];
    let work = Work::new();
    let layout = Layout::new(&work);
    for (layer, words) in cases {
        layout.image(&[layer]);
        work.refuses(work.get("layout"), &[words]);
    }
    layout.image(&vec![tar(); 257]);
    work.refuses(work.get("layout"), &["256 layers"]);
    layout.set_index(&[&layout.blob(MANIFEST, vec![b' '; (8 << 20) + 1])]);
    work.refuses(work.get("layout"), &["8 MiB"]);

    let mut parts = layout.image(&[tar()]);
    parts.layers[0]["size"] = u64::MAX.into();
    let manifest = json!({ "schemaVersion": 2, "config": parts.config, "layers": parts.layers });
    layout.set_index(&[&layout.blob(MANIFEST, manifest.to_string())]);
    work.refuses(work.get("layout"), &["64 GiB"]);
}

#[test]
fn implied_directories_count_as_entries() {
    let mut layer = Tar::default();
    for number in 0..8000 {
        let path = format!("{number}/{}f", "a/".repeat(250));
        layer = layer.pax(&[("path", path.as_bytes())]).file("", "");
    }
    let work = Work::new();
    Layout::new(&work).image(&[layer]);
    work.refuses(work.get("layout"), &["2,000,000 entries"]);
}

#[test]
fn random_layers_give_a_sound_disk_or_an_error() {
    let work = Work::new();
    let layout = Layout::new(&work);
    let mut random = fastrand::Rng::with_seed(1);
    let path = |random: &mut fastrand::Rng| {
        let names = [
            "a",
            "b",
            "c",
            "d",
            "e",
            "+",
            "..",
            "",
            ".wh.a",
            ".wh..wh..opq",
        ];
        let names = (0..random.usize(2..4)).map(|_| random.choice(names).unwrap());
        names.collect::<Vec<_>>().join("/")
    };
    let mut sound = 0;
    for _ in 0..60 {
        let layers = [(); 3].map(|()| {
            (0..3).fold(Tar::default(), |tar, _| {
                let name = path(&mut random);
                match random.u8(..16) {
                    0 => tar.hard_link(&name, &path(&mut random)),
                    1..5 => tar.symlink(&name, &path(&mut random)),
                    5..11 => tar.directory(&name),
                    _ => tar.file(&name, "data"),
                }
            })
        });
        layout.image(&layers);
        match work.get("layout") {
            Ok(image) => {
                assert!(
                    erofs::read(&image)
                        .keys()
                        .all(|path| !path.starts_with(".wh."))
                );
                sound += 1;
            }
            Err(error) => assert!(matches!(
                error,
                Error::Damaged { .. } | Error::TooLarge { .. }
            )),
        }
    }
    assert!(sound >= 10, "{sound}");
}
