//! Follows indexes and manifests to an image's configuration and layers.

use oci_spec::image::{Descriptor, ImageConfiguration, ImageIndex, ImageManifest};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::blob::{self, Blob, Source};
use super::digest::Digest;
use super::error::{Error, Result};
use super::limits;

/// The media types of indexes and manifests.
pub const MEDIA_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const CONFIGURATION_TYPES: [&str; 3] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    // Early versions of Docker pushed configurations so.
    "application/octet-stream",
];
const PLATFORM: &str = "linux/amd64";
pub const MANIFEST: &str = "the image's manifest";
const CONFIGURATION: &str = "the image's configuration";

/// All that is known of an image before its layers are read. It is within the limits.
pub struct Plan {
    pub id: Digest,
    pub settings: Settings,
    pub layers: Vec<PlannedLayer>,
}

pub struct PlannedLayer {
    pub blob: Blob,
    /// The digest of the layer when it is decompressed.
    pub diff_id: Digest,
}

/// What running an image needs from its configuration. The cache stores this.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub user: Option<String>,
    pub working_directory: Option<String>,
}

/// Enough of a document to tell its kind, since its `mediaType` is optional.
#[derive(Deserialize)]
struct Shape {
    manifests: Option<IgnoredAny>,
    #[serde(rename = "fsLayers")]
    schema_1_layers: Option<IgnoredAny>,
}

impl Plan {
    /// Starts from an index or a manifest.
    pub fn from_document(source: &mut dyn Source, mut document: Vec<u8>) -> Result<Self> {
        let mut depth = 0;
        loop {
            let shape: Shape = blob::parse(MANIFEST, &document)?;
            if shape.schema_1_layers.is_some() {
                return Err(Error::Unsupported(
                    "the image has Docker's obsolete schema 1; push it again with a current tool"
                        .into(),
                ));
            }
            if shape.manifests.is_none() {
                return Self::from_manifest(source, &blob::parse(MANIFEST, &document)?);
            }
            depth += 1;
            limits::NESTING.check(depth)?;
            let index: ImageIndex = blob::parse(MANIFEST, &document)?;
            let images = index.manifests().iter().filter(|entry| is_image(entry));
            let fitting = for_this_platform(images.collect())?;
            document = read_manifest(source, fitting[0])?;
        }
    }

    fn from_manifest(source: &mut dyn Source, manifest: &ImageManifest) -> Result<Self> {
        let kind = manifest.config().media_type().to_string();
        if !CONFIGURATION_TYPES.contains(&kind.as_str()) {
            return Err(Error::Unsupported(format!(
                "this is an artifact of the type {kind:.150}; name a container image instead"
            )));
        }
        let is_encrypted =
            |layer: &Descriptor| layer.media_type().to_string().ends_with("+encrypted");
        if manifest.layers().iter().any(is_encrypted) {
            return Err(Error::Unsupported(
                "the image is encrypted; decrypt it first, as `skopeo copy` can".into(),
            ));
        }
        let layers = manifest.layers().iter().map(Blob::described);
        let layers = layers.collect::<Result<_>>()?;
        Self::new(source, &Blob::described(manifest.config())?, layers)
    }

    pub fn new(source: &mut dyn Source, configuration: &Blob, layers: Vec<Blob>) -> Result<Self> {
        limits::LAYERS.check(layers.len())?;
        limits::SIZE.check(
            layers
                .iter()
                .map(|layer| u128::from(layer.size))
                .sum::<u128>(),
        )?;
        let document = configuration.read_document(CONFIGURATION, source.open(configuration)?)?;
        let id = configuration.digest.clone();
        let id = id.unwrap_or_else(|| Digest::of(&document));
        let configuration: ImageConfiguration = blob::parse(CONFIGURATION, &document)?;

        let platform = format!("{}/{}", configuration.os(), configuration.architecture());
        if platform != PLATFORM {
            return Err(Error::Platform {
                present: vec![platform],
            });
        }
        let diff_ids = configuration.rootfs().diff_ids();
        if diff_ids.len() != layers.len() {
            let problem = format!(
                "it lists {} layers, but the manifest lists {}",
                diff_ids.len(),
                layers.len()
            );
            return Err(Error::damaged(CONFIGURATION, problem));
        }
        let layers = layers.into_iter().zip(diff_ids).map(|(blob, diff_id)| {
            let diff_id = Digest::given(diff_id)?;
            Ok(PlannedLayer { blob, diff_id })
        });
        Ok(Self {
            id,
            settings: Settings::new(&configuration)?,
            layers: layers.collect::<Result<_>>()?,
        })
    }
}

impl Settings {
    fn new(configuration: &ImageConfiguration) -> Result<Self> {
        let config = configuration.config().clone().unwrap_or_default();
        let lists = [config.entrypoint(), config.cmd(), config.env()];
        let mut texts = lists
            .into_iter()
            .flatten()
            .flatten()
            .chain(config.user())
            .chain(config.working_dir());
        if texts.any(|text| text.contains('\0')) {
            return Err(Error::damaged(CONFIGURATION, "a setting has a NUL byte"));
        }
        let variables = config.env().iter().flatten();
        let if_set = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let mut entrypoint = config.entrypoint().clone().unwrap_or_default();
        // That is how `docker run --entrypoint ""` and a commit leave it.
        if entrypoint == [""] {
            entrypoint.clear();
        }
        Ok(Self {
            entrypoint,
            command: config.cmd().clone().unwrap_or_default(),
            environment: variables
                .filter_map(|variable| variable.split_once('='))
                .filter(|(name, _)| !name.is_empty())
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            user: if_set(config.user()),
            working_directory: if_set(config.working_dir()),
        })
    }
}

pub fn read_manifest(source: &mut dyn Source, entry: &Descriptor) -> Result<Vec<u8>> {
    let blob = Blob::described(entry)?;
    blob.read_document(MANIFEST, source.open_manifest(&blob)?)
}

/// Whether an index's entry leads to an image, and not to an attestation or another artifact.
pub fn is_image(entry: &Descriptor) -> bool {
    let kind = entry.artifact_type().as_ref().map(ToString::to_string);
    MEDIA_TYPES.contains(&entry.media_type().to_string().as_str())
        && kind.is_none_or(|kind| CONFIGURATION_TYPES.contains(&kind.as_str()))
        && platform(entry).is_none_or(|platform| platform != "unknown/unknown")
}

/// Returns the entries that may run here, the best first. There is at least one.
pub fn for_this_platform(mut entries: Vec<&Descriptor>) -> Result<Vec<&Descriptor>> {
    if entries.is_empty() {
        return Err(Error::damaged("the image's index", "it lists no image"));
    }
    let mut present: Vec<_> = entries.iter().filter_map(|entry| platform(entry)).collect();
    entries.retain(|entry| platform(entry).is_none_or(|platform| platform == PLATFORM));
    if entries.is_empty() {
        present.sort();
        present.dedup();
        return Err(Error::Platform { present });
    }
    // The lowest variant needs the fewest instruction sets. An unnamed platform is a last resort.
    entries.sort_by_key(|entry| {
        let platform = entry.platform().as_ref();
        (
            platform.is_none(),
            platform.map(|platform| platform.variant()),
        )
    });
    Ok(entries)
}

fn platform(entry: &Descriptor) -> Option<String> {
    let platform = entry.platform().as_ref()?;
    Some(format!("{}/{}", platform.os(), platform.architecture()))
}
