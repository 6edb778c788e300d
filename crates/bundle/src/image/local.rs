//! Chooses an image in an OCI layout or in the output of `docker save`, archived or not.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor};
use rustix::fs::{Mode, OFlags};
use serde::Deserialize;

use super::archive::Archive;
use super::blob::{self, Blob, Explained, Source};
use super::digest::Digest;
use super::error::{Error, Result};
use super::limits;
use super::manifest::{self, Plan};
use super::name::{Name, Version};
use super::reference::{DOCKER_MANIFEST, Local, OCI_INDEX};

/// Docker and containerd give the full name here, and only the tag in the standard annotation.
const ANNOTATION_FULL_NAME: &str = "io.containerd.image.name";

pub struct Files<'a> {
    local: &'a Local,
    archive: Option<Archive>,
}

/// `umoci` writes `null` for an empty list, which `oci_spec`'s index refuses.
#[derive(Deserialize)]
struct Index {
    manifests: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl<'a> Files<'a> {
    pub fn new(local: &'a Local, archive: Option<Archive>) -> Self {
        Self { local, archive }
    }

    /// Docker writes both lists since version 25. Its own names only what the archive has, while the
    /// index may name platforms that were left out, so Docker's comes first.
    pub fn plan(&mut self) -> Result<Plan> {
        let index = self.read_list(OCI_INDEX)?;
        let Some(saved) = self.read_list(DOCKER_MANIFEST)? else {
            let index = index.ok_or_else(|| self.not_an_image())?;
            return self.plan_from_index(&index);
        };
        match (self.plan_from_saved(&saved), index) {
            (Err(error @ (Error::Platform { .. } | Error::MissingTag { .. })), Some(index)) => {
                self.plan_from_index(&index).map_err(|_| error)
            }
            (result, _) => result,
        }
    }

    fn plan_from_index(&mut self, document: &[u8]) -> Result<Plan> {
        let index: Index = blob::parse(&self.part(OCI_INDEX), document)?;
        let entries = index.manifests.unwrap_or_default();
        let images = entries.iter().filter(|entry| manifest::is_image(entry));
        let tagged = self.with_tag(images.collect(), names)?;
        let fitting = manifest::for_this_platform(tagged)?;
        let best = fitting[0];
        // Entries with one name and different platforms are variants of one image.
        let is_same = |entry: &&Descriptor| {
            entry.digest() == best.digest()
                || names(entry) == names(best) && entry.platform() != best.platform()
        };
        if !fitting.iter().all(is_same) {
            return Err(self.ambiguous(&fitting, names));
        }
        let document = manifest::read_manifest(self, best)?;
        Plan::from_document(self, document)
    }

    fn plan_from_saved(&mut self, document: &[u8]) -> Result<Plan> {
        let images: Vec<SavedImage> = blob::parse(&self.part(DOCKER_MANIFEST), document)?;
        let names = |image: &SavedImage| image.repo_tags.clone().unwrap_or_default();
        let tagged = self.with_tag(images.iter().collect(), names)?;
        let image = tagged[0];
        if tagged.iter().any(|other| other.config != image.config) {
            return Err(self.ambiguous(&tagged, names));
        }
        let layers = image.layers.as_deref().unwrap_or_default();
        limits::LAYERS.check(layers.len())?;
        let layers = layers.iter().map(|path| self.saved_blob(path));
        let layers = layers.collect::<Result<_>>()?;
        let mut configuration = self.saved_blob(&image.config)?;
        // Old archives name a configuration by its digest too, but not a layer.
        let stem = image.config.trim_end_matches(".json");
        let by_name = Digest::from_hex(stem).or_else(|| Digest::parse(stem));
        configuration.digest = configuration.digest.or(by_name);
        Plan::new(self, &configuration, layers)
    }

    fn saved_blob(&self, path: &str) -> Result<Blob> {
        let file = self
            .file(path)
            .map_err(|cause| self.unreadable(path, cause))?;
        let digest = path.strip_prefix("blobs/");
        Ok(Blob {
            path: path.into(),
            digest: digest.and_then(|digest| Digest::parse(&digest.replace('/', ":"))),
            size: file.size,
        })
    }

    /// Keeps the images that the reference's tag names, or all if it has none. There is at least one.
    fn with_tag<'b, T>(
        &self,
        images: Vec<&'b T>,
        names: fn(&T) -> Vec<String>,
    ) -> Result<Vec<&'b T>> {
        if images.is_empty() {
            return Err(Error::Unsupported(format!(
                "{} is empty; add an image to it",
                self.place()
            )));
        }
        let Some(tag) = &self.local.tag else {
            return Ok(images);
        };
        let full_name = Name::parse(tag);
        let version = Version::Tag(tag.clone());
        let is_meant = |name: &String| {
            let in_full = |name: Name| name.version == version || Some(name) == full_name;
            name == tag || name.contains(':') && Name::parse(name).is_some_and(in_full)
        };
        let mut tagged = images.clone();
        tagged.retain(|image| names(image).iter().any(is_meant));
        if tagged.is_empty() {
            return Err(Error::MissingTag {
                place: self.place(),
                tag: tag.clone(),
                present: all_names(&images, names),
            });
        }
        Ok(tagged)
    }

    fn ambiguous<T>(&self, images: &[&T], names: fn(&T) -> Vec<String>) -> Error {
        Error::Ambiguous {
            place: self.place(),
            present: all_names(images, names),
        }
    }

    fn read_list(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self.file(name) {
            Ok(file) => {
                let input = Explained(file.input, |cause| self.unreadable(name, cause));
                blob::read_document(&self.part(name), input).map(Some)
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(self.unreadable(name, cause)),
        }
    }

    fn file(&self, name: &str) -> io::Result<Opened<'_>> {
        if let Some(archive) = &self.archive {
            let member = archive.member(name)?;
            return Ok(Opened {
                size: member.limit(),
                input: Box::new(member),
            });
        }
        // A manifest may name only what is in the directory.
        if Path::new(name).is_absolute() || name.split('/').any(|name| name == "..") {
            return Err(io::ErrorKind::NotFound.into());
        }
        // Without `NONBLOCK`, opening a FIFO would hang.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(rustix::fs::open(
            self.local.path.join(name),
            flags,
            Mode::empty(),
        )?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is no regular file"));
        }
        Ok(Opened {
            size: metadata.len(),
            input: Box::new(file),
        })
    }

    fn unreadable(&self, name: &str, cause: io::Error) -> Error {
        if cause.kind() == io::ErrorKind::NotFound {
            return Error::damaged(self.place(), format!("it lacks {name}"));
        }
        Error::file("read", &self.local.path.join(name), cause)
    }

    fn not_an_image(&self) -> Error {
        Error::Reference {
            reference: self.place(),
            problem: "it is no tar archive with index.json or manifest.json; make one with `docker save` or `skopeo copy`",
        }
    }

    fn place(&self) -> String {
        self.local.path.display().to_string()
    }

    fn part(&self, name: &str) -> String {
        format!("{name} in {}", self.place())
    }
}

struct Opened<'a> {
    input: Box<dyn Read + 'a>,
    size: u64,
}

impl Source for Files<'_> {
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        let files = &*self;
        let path = blob.path.clone();
        let unreadable = move |cause| files.unreadable(&path, cause);
        let file = files.file(&blob.path).map_err(&unreadable)?;
        Ok(Box::new(Explained(file.input, unreadable)))
    }
}

fn names(entry: &Descriptor) -> Vec<String> {
    let annotation = |key| entry.annotations().as_ref()?.get(key).cloned();
    let keys = [ANNOTATION_FULL_NAME, ANNOTATION_REF_NAME];
    keys.into_iter().filter_map(annotation).collect()
}

fn all_names<T>(images: &[&T], names: fn(&T) -> Vec<String>) -> Vec<String> {
    let mut all: Vec<_> = images.iter().flat_map(|image| names(image)).collect();
    all.sort();
    all.dedup();
    all
}
