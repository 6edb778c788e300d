//! A container image's archive, a layer, or one of its documents.

#![cfg_attr(fuzzing, no_main)]

use std::fs;
use std::path::Path;

use serde_json::json;
use sha2::{Digest, Sha256};
use tallyvm_bundle::image::{Cache, Error};

/// Every reference here is a path that exists, so no registry is asked.
fn get(root: &Path, name: &str) -> Result<(), Error> {
    let cache = Cache::new(root.join("cache"));
    let result = cache.get(root.join(name).as_os_str(), &mut |progress| {
        assert!(progress.done <= progress.total);
    });
    match &result {
        Ok(image) => {
            assert!(image.disk.starts_with(root.join("cache")));
            assert_eq!(image.disk.metadata().unwrap().len() % 4096, 0);
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
    let partial = fs::read_dir(root.join("cache/partial"));
    assert_eq!(partial.into_iter().flatten().count(), 0);
    result.map(drop)
}

/// Applies the input twice, so that its whiteouts and links meet a lower layer.
fn as_layer(root: &Path, diff_id: &str) -> Result<(), Error> {
    let configuration = json!({
        "os": "linux",
        "architecture": "amd64",
        "rootfs": { "type": "layers", "diff_ids": [diff_id, diff_id] },
    });
    fs::write(root.join("saved/config"), configuration.to_string()).unwrap();
    let manifest = json!([{ "Config": "config", "Layers": ["input", "input"] }]);
    fs::write(root.join("saved/manifest.json"), manifest.to_string()).unwrap();
    get(root, "saved")
}

fn exercise(input: &[u8]) {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    fs::create_dir(root.join("saved")).unwrap();
    fs::write(root.join("saved/input"), input).unwrap();
    _ = get(root, "saved/input");

    // No fuzzer can guess the digest of a compressed layer's content, but the error tells it.
    let digest = format!("sha256:{:x}", Sha256::digest(input));
    if let Err(Error::Digest { actual, .. }) = as_layer(root, &digest) {
        _ = as_layer(root, &actual);
    }

    let manifest = root.join("saved/manifest.json");
    fs::write(&manifest, r#"[{"Config":"input","Layers":["input"]}]"#).unwrap();
    _ = get(root, "saved");
    fs::write(&manifest, input).unwrap();
    _ = get(root, "saved");
    fs::rename(&manifest, root.join("saved/index.json")).unwrap();
    _ = get(root, "saved");

    // An index leads to the input as a manifest.
    let blobs = root.join("saved/blobs/sha256");
    fs::create_dir_all(&blobs).unwrap();
    fs::write(blobs.join(&digest["sha256:".len()..]), input).unwrap();
    let kind = "application/vnd.oci.image.manifest.v1+json";
    let index =
        json!({ "manifests": [{ "mediaType": kind, "digest": digest, "size": input.len() }] });
    fs::write(root.join("saved/index.json"), index.to_string()).unwrap();
    _ = get(root, "saved");

    assert_eq!(fs::read_dir(root).unwrap().count(), 2);
}

tallyvm_fuzz::target!(exercise);
