//! Layouts and archives, and the choice of an image in them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::erofs::summary;
use crate::layout::{INDEX, Layout, MANIFEST, digest};
use crate::tar::Tar;
use crate::work::Work;

#[test]
fn every_format_gives_the_same_disk_and_settings() {
    let work = Work::with_umoci_image();
    work.sh("copy() { skopeo --insecure-policy copy oci:oci:v1 \"$@\"; }
        copy oci-archive:oci.tar:v1
        copy docker-archive:docker.tar:app:v1
        copy oci:zstd:v1 --dest-compress-format zstd --dest-compress
        copy oci:v2s2:v1 --format v2s2
        gzip -k docker.tar
        zstd -q oci.tar");
    let expected = fs::read(work.get("oci").unwrap().disk).unwrap();
    for source in [
        "oci:v1",
        "zstd",
        "v2s2",
        "oci.tar",
        "oci.tar.zst:v1",
        "docker.tar:v1",
        "docker.tar:app:v1",
        "docker.tar.gz",
    ] {
        work.cache.prune(Duration::ZERO).unwrap();
        let image = work.get(source).unwrap();
        assert!(fs::read(&image.disk).unwrap() == expected, "{source}");
        assert_eq!(image.entrypoint, ["/bin/big"]);
        assert_eq!(image.command, ["one", "two words"]);
        let environment = [("A".into(), "b=c".into()), ("EMPTY".into(), String::new())];
        assert_eq!(image.environment, environment);
        assert_eq!(image.user.as_deref(), Some("app:staff"));
        assert_eq!(image.working_directory.as_deref(), Some(Path::new("/srv")));
    }
}

#[test]
fn an_old_docker_archive_may_link_a_repeated_layer() {
    let work = Work::new();
    let first = Tar::default().file("a", "1").0;
    let second = Tar::default().file("a", "2").0;
    let diff_ids = [&first, &second, &first].map(|layer| digest(layer));
    let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
    let config = json!({ "os": "linux", "architecture": "amd64", "rootfs": rootfs }).to_string();
    let name = format!("{}.json", &digest(config.as_bytes())[7..]);
    let layers = ["1/layer.tar", "2/layer.tar", "3/layer.tar"];
    let manifest = json!([{ "Config": name, "RepoTags": null, "Layers": layers }]);
    let write = |path, config: &str| {
        let archive = Tar::default()
            .symlink("3/layer.tar", "../1/layer.tar")
            .file("1/layer.tar", &first)
            .file("2/layer.tar", &second)
            .file(&name, config)
            .file("./manifest.json", manifest.to_string());
        fs::write(work.path(path), archive.0).unwrap();
    };
    write("good.tar", &config);
    assert_eq!(summary(&work.get("good.tar").unwrap()), "a=1");
    write("bad.tar", &format!("{config} "));
    work.refuses(
        work.get("bad.tar"),
        &["configuration is damaged: its digest"],
    );
}

#[test]
fn a_new_docker_archive_has_both_lists() {
    let work = Work::new();
    let layout = Layout::new(&work);
    let saved = |tag: &str| {
        let parts = layout.image(&[Tar::default().file(tag, "")]);
        let path = |blob: &Value| {
            format!(
                "blobs/{}",
                blob["digest"].as_str().unwrap().replace(':', "/")
            )
        };
        json!({ "Config": path(&parts.config), "RepoTags": [format!("app:{tag}")], "Layers": [path(&parts.layers[0])] })
    };
    let manifest = json!([saved("one"), saved("two")]);
    fs::write(work.path("layout/manifest.json"), manifest.to_string()).unwrap();
    work.sh("tar -cf saved.tar -C layout .");
    assert_eq!(summary(&work.get("saved.tar:one").unwrap()), "one=");
    let image = work.get("saved.tar:docker.io/library/app:two").unwrap();
    assert_eq!(summary(&image), "two=");
    assert_eq!((image.user, image.working_directory), (None, None));
    work.refuses(
        work.get("saved.tar"),
        &["several images", "app:one, app:two"],
    );
    work.refuses(
        work.get("saved.tar:three"),
        &["no image three", "app:one, app:two"],
    );
}

#[test]
fn a_tag_chooses_among_a_layouts_images() {
    let work = Work::new();
    let layout = Layout::new(&work);
    let tagged = |tag: &str| {
        let mut entry = layout.image(&[Tar::default().file(tag, "")]).manifest;
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
        entry
    };
    layout.set_index(&[&tagged("a"), &tagged("b\x1b[2J\n")]);
    assert_eq!(summary(&work.get("layout:a").unwrap()), "a=");
    work.refuses(
        work.get("layout"),
        &["several images", "choose from a, b[2J"],
    );
    work.refuses(work.get("layout:c"), &["no image c", "choose from a, b[2J"]);
}

#[test]
fn an_index_gives_the_plainest_amd64_image_and_no_attestation() {
    let work = Work::new();
    let layout = Layout::new(&work);
    let absent = |platform| json!({ "mediaType": MANIFEST, "digest": digest(b""), "size": 0, "platform": platform });
    let attestation = absent(json!({ "os": "unknown", "architecture": "unknown" }));
    let arm = absent(json!({ "os": "linux", "architecture": "arm64" }));
    let windows = absent(json!({ "os": "windows", "architecture": "amd64" }));
    let newer = absent(json!({ "os": "linux", "architecture": "amd64", "variant": "v3" }));
    let mut ours = layout.image(&[Tar::default().file("ours", "")]).manifest;
    ours["platform"] = json!({ "os": "linux", "architecture": "amd64" });
    let nest = |entries: &[&Value]| {
        let index = json!({ "schemaVersion": 2, "manifests": entries });
        layout.set_index(&[&layout.blob(INDEX, index.to_string())]);
    };
    let all = [&attestation, &arm, &windows, &newer, &ours];
    layout.set_index(&all);
    assert_eq!(summary(&work.get("layout").unwrap()), "ours=");
    nest(&all);
    assert_eq!(summary(&work.get("layout").unwrap()), "ours=");
    nest(&all[..3]);
    work.refuses(
        work.get("layout"),
        &["is for linux/arm64, windows/amd64; use"],
    );
    layout.stored_image("riscv64", &[]);
    work.refuses(work.get("layout"), &["is for linux/riscv64", "linux/amd64"]);
}

#[test]
fn what_is_no_image_is_refused() {
    let work = Work::new();
    work.sh(
        r"mkdir directory; mkfifo fifo; seq 1000 >text; touch empty; tar -cf files.tar text
        printf '\3757zXZ\0\0' >image.tar.xz; umoci init --layout blank",
    );
    for (name, words) in [
        ("missing", "no such file"),
        ("directory", "without index.json"),
        ("fifo", "no regular file"),
        ("text", "no tar archive with"),
        ("empty", "no tar archive with"),
        ("files.tar", "no tar archive with"),
        ("image.tar.xz", "compressed with xz"),
        ("blank", "is empty"),
    ] {
        work.refuses(work.get(name), &[words]);
    }
}
