//! What layers do to the tree.

use std::collections::BTreeMap;
use std::fs;

use crate::erofs::{read, summary};
use crate::layout::{Layout, digest, gzip};
use crate::tar::Tar;
use crate::work::Work;

fn tar() -> Tar {
    Tar::default()
}

#[track_caller]
fn gives(layers: &[Tar], expected: &str) {
    let work = Work::new();
    Layout::new(&work).image(layers);
    assert_eq!(summary(&work.get("layout").unwrap()), expected);
}

#[test]
fn the_disk_has_what_umoci_unpacks() {
    let work = Work::with_umoci_image();
    let image = work.get("oci").unwrap();
    work.sh(&format!(
        r#"umoci raw unpack --rootless --image oci:v1 theirs
        fsck.erofs --extract=ours --preserve-perms --no-preserve-owner {}
        list() {{ (cd "$1" && find . -mindepth 1 -printf '%p %y %l\n' -type f -printf '%p %m %s %Ts\n' | sort); }}
        diff -a <(list ours) <(list theirs)
        diff -r --no-dereference --exclude=fifo ours theirs"#,
        image.disk.display()
    ));
    let files = read(&image);
    assert_eq!(files["usr/bin/big"], files["usr/bin/hard"]);
    assert_eq!(files["usr/bin/big"].links, 2);
    assert_eq!(files[""].links, 5);
    assert!(files.contains_key("caf\\xe9") && !files.contains_key("gone"));
}

#[test]
fn whiteouts_hide_only_lower_layers_in_any_order() {
    let lower = tar()
        .file("d/old", "")
        .file("d/sub/old", "")
        .file("f", "1")
        .file("g/old", "");
    let mut upper = [
        tar().file("d/.wh..wh..opq", ""),
        tar().file("d/sub/new", ""),
        tar().file(".wh.f", ""),
        tar().file("f", "2"),
        tar().file(".wh.g", ""),
        tar().file("g/new", ""),
        tar().file("nowhere/.wh.x", ""),
        tar()
            .file(".wh...", "")
            .file(".wh.", "")
            .file(".wh..wh.plnk/1", ""),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..8 {
        random.shuffle(&mut upper);
        let upper = Tar(upper.iter().flat_map(|entry| entry.0.clone()).collect());
        gives(
            &[lower.clone(), upper],
            "d/ d/sub/ d/sub/new= f=2 g/ g/new=",
        );
    }
}

#[test]
fn a_whiteout_follows_a_link_unless_its_layer_replaces_that() {
    let lower = tar()
        .file("real/a", "")
        .file("real/b", "")
        .symlink("link", "real");
    gives(
        &[lower.clone(), tar().file("link/.wh.a", "")],
        "link>real real/ real/b=",
    );
    let opaque = tar().file("link/.wh..wh..opq", "").directory("link");
    gives(&[lower, opaque], "link/ real/ real/a= real/b=");
}

#[test]
fn paths_and_links_stay_within_the_image() {
    let links = tar()
        .symlink("d/up", "../../../x")
        .symlink("d/root", "/")
        .symlink("via", "d/up");
    let files = tar()
        .file("../../a", "")
        .file("/d/./../b", "")
        .file("via/c", "")
        .file("d/root/e", "1")
        .hard_link("f", "/../d/root/e");
    gives(
        &[links, files],
        "a= b= d/ d/root>/ d/up>../../../x e=1 f=1 via>d/up x/ x/c=",
    );
}

#[test]
fn an_entry_replaces_one_of_any_kind_but_directories_merge() {
    let lower = tar()
        .file("a/x", "")
        .file("b", "")
        .symlink("c", "d/x")
        .file("d/x", "1");
    let upper = tar()
        .file("a", "")
        .directory("b")
        .file("c", "2")
        .directory("d");
    gives(&[lower, upper], "a= b/ c=2 d/ d/x=1");
}

#[test]
fn hard_links_keep_their_file_when_one_name_changes() {
    let work = Work::new();
    let lower = tar().file("a", "1").hard_link("b", "a").hard_link("c", "b");
    let upper = tar().hard_link("d", "a").file("a", "2").file(".wh.c", "");
    Layout::new(&work).image(&[lower, upper]);
    let files = read(&work.get("layout").unwrap());
    assert_eq!(files["b"], files["d"]);
    assert_ne!(files["a"].number, files["b"].number);
    assert_eq!([files["a"].links, files["b"].links], [1, 2]);
    assert_eq!(files["b"].data, b"1");
}

#[test]
fn owners_times_devices_and_attributes_are_kept() {
    let work = Work::new();
    let binary = b"\x02\0\0\0\n\n=\xff";
    let long = [b'x'; 4095];
    let layer = tar()
        .pax(&[("SCHILY.xattr.user.big", &[7; 3900])])
        .directory("./")
        .pax(&[
            ("uid", b"4000000000"),
            ("gid", b"70000"),
            ("mtime", b"5000000000.25"),
            ("SCHILY.xattr.user.a", b""),
            ("SCHILY.xattr.trusted.b", &[1; 9000]),
            ("SCHILY.xattr.security.capability", binary),
            ("SCHILY.xattr.system.posix_acl_access", binary),
            ("SCHILY.xattr.trusted.overlay.redirect", b"/etc"),
            ("SCHILY.xattr.com.apple.quarantine", b"1"),
        ])
        .file("implied/file", "data")
        .pax(&[("mtime", b"-1.25"), ("linkpath", &long)])
        .symlink("long", "")
        .header(b'3', "char", 0, &[(329, b"0000012"), (337, b"0000454")])
        .header(b'4', "block", 0, &[(329, b"0000010"), (337, b"0000001")]);
    Layout::new(&work).image(&[layer]);
    let files = read(&work.get("layout").unwrap());
    let file = &files["implied/file"];
    assert_eq!(file.owner, [4_000_000_000, 70_000]);
    assert_eq!(file.time, (5_000_000_000, 250_000_000));
    let attributes = BTreeMap::from([
        ((1, "a".into()), vec![]),
        ((2, String::new()), binary.into()),
        ((4, "b".into()), vec![1; 9000]),
        ((6, "capability".into()), binary.into()),
    ]);
    assert_eq!(file.attributes, attributes);
    assert_eq!(files["long"].time, (-2, 750_000_000));
    assert_eq!(files["long"].data, long);
    assert_eq!(
        [files["char"].device, files["block"].device],
        [0x10_0a2c, 0x801]
    );
    let modes = ["", "implied", "char", "block"].map(|path| files[path].mode);
    assert_eq!(modes, [0o40750, 0o40755, 0o20644, 0o60644]);
}

#[test]
fn directories_and_links_of_every_size_are_laid_out() {
    let work = Work::new();
    let mut layer = tar();
    // The directories' sizes pass through that of a block, with and without an inode.
    for last in 1..=255 {
        for length in (241..=255).chain([last % 240 + 1]) {
            let path = format!("{last}/{}", "n".repeat(length));
            layer = layer.pax(&[("path", path.as_bytes())]).file("", "");
        }
        let target = vec![b't'; 3840 + last];
        layer = layer
            .pax(&[("linkpath", &target)])
            .symlink(&format!("+{last}"), "");
    }
    Layout::new(&work).image(&[layer]);
    let files = read(&work.get("layout").unwrap());
    assert_eq!(files.len(), 1 + 255 * 18);
    assert!((1..=255).all(|last| files[&format!("+{last}")].data == vec![b't'; 3840 + last]));
}

#[test]
fn gnu_tars_sparse_files_and_long_names_are_read() {
    let work = Work::new();
    let name = "n".repeat(150);
    work.sh(&format!(
        "for hole in $(seq 70); do
            echo $hole | dd of={name} bs=16K seek=$hole conv=notrunc status=none
        done
        truncate -s 2M {name}
        ln -s {name} link"
    ));
    let expected = fs::read(work.path(&name)).unwrap();
    for format in [
        "gnu",
        "pax --sparse-version=0.0",
        "pax --sparse-version=0.1",
        "pax",
    ] {
        work.sh(&format!(
            "tar -cSf layer --hole-detection=raw --format={format} {name} link"
        ));
        let layer = fs::read(work.path("layer")).unwrap();
        assert!(layer.len() < expected.len() / 2);
        Layout::new(&work).image(&[Tar(layer)]);
        let files = read(&work.get("layout").unwrap());
        assert!(files[&name].data == expected, "{format}");
        assert_eq!(files["link"].data, name.as_bytes());
    }
}

#[test]
fn layers_may_be_plain_empty_unpadded_or_in_several_frames() {
    let work = Work::new();
    let layer = |name| tar().file(name, "1").0;
    let gzipped = layer("gzip");
    let gzipped = [gzip(&gzipped[..100]), gzip(&gzipped[100..])].concat();
    fs::write(work.path("layer"), layer("zstd")).unwrap();
    work.sh(r"skip() { printf 'P*M\030\1\0\0\0x'; }
        { skip; head -c 100 layer | zstd; skip; tail -c +101 layer | zstd; skip; } >layer.zst");
    let unpadded = layer("plain")[..513].to_vec();
    let layers = [
        (gzipped, digest(&layer("gzip"))),
        (
            fs::read(work.path("layer.zst")).unwrap(),
            digest(&layer("zstd")),
        ),
        (unpadded.clone(), digest(&unpadded)),
        (Vec::new(), digest(b"")),
    ];
    Layout::new(&work).stored_image("amd64", &layers);
    assert_eq!(
        summary(&work.get("layout").unwrap()),
        "gzip=1 plain=1 zstd=1"
    );
    gives(&[], "");
}
