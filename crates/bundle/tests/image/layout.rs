//! Writes OCI layouts blob by blob.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::tar::Tar;
use crate::work::Work;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// The directory `layout`.
pub struct Layout(PathBuf);

/// The descriptors of an image's parts.
pub struct Parts {
    pub manifest: Value,
    pub config: Value,
    pub layers: Vec<Value>,
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A layer that gzip cannot shrink.
pub fn noise(size: usize) -> Tar {
    let mut data = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut data);
    Tar::default().file("noise", data)
}

impl Layout {
    pub fn new(work: &Work) -> Self {
        fs::create_dir_all(work.path("layout/blobs/sha256")).unwrap();
        Self(work.path("layout"))
    }

    pub fn path(&self, descriptor: &Value) -> PathBuf {
        let digest = descriptor["digest"].as_str().unwrap();
        self.0.join("blobs").join(digest.replace(':', "/"))
    }

    pub fn blob(&self, kind: &str, bytes: impl AsRef<[u8]>) -> Value {
        let bytes = bytes.as_ref();
        let descriptor = json!({ "mediaType": kind, "digest": digest(bytes), "size": bytes.len() });
        fs::write(self.path(&descriptor), bytes).unwrap();
        descriptor
    }

    /// Makes this the layout's only image.
    pub fn image(&self, layers: &[Tar]) -> Parts {
        let layers = layers.iter().map(|tar| (gzip(&tar.0), digest(&tar.0)));
        self.stored_image("amd64", &layers.collect::<Vec<_>>())
    }

    /// Each layer is its stored bytes and the digest of its content.
    pub fn stored_image(&self, architecture: &str, layers: &[(Vec<u8>, String)]) -> Parts {
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.1).collect();
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "config": { "Cmd": null, "Volumes": null, "User": "", "WorkingDir": "" },
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        });
        let config = self.blob(
            "application/vnd.oci.image.config.v1+json",
            config.to_string(),
        );
        let kind = "application/vnd.oci.image.layer.v1.tar+gzip";
        let layers: Vec<_> = layers
            .iter()
            .map(|layer| self.blob(kind, &layer.0))
            .collect();
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        let manifest = self.blob(MANIFEST, manifest.to_string());
        self.set_index(&[&manifest]);
        Parts {
            manifest,
            config,
            layers,
        }
    }

    pub fn set_index(&self, entries: &[&Value]) {
        let index = json!({ "schemaVersion": 2, "manifests": entries });
        fs::write(self.0.join("index.json"), index.to_string()).unwrap();
    }
}
