//! Streams an image's layers into a disk, and verifies them on the way.

use std::io::{self, Read};

use super::blob::{Blob, Source};
use super::digest::{Digest, Verifier};
use super::disk::Disk;
use super::error::{Error, Result};
use super::layer::Layer;
use super::manifest::Plan;
use super::tree::Tree;
use super::types::Progress;
use super::{compression, erofs, limits};

struct Unpacker<'a> {
    tree: Tree,
    disk: Disk<'a>,
    decompressed: u64,
}

pub fn unpack(
    source: &mut dyn Source,
    plan: &Plan,
    disk: Disk,
    report: &mut dyn FnMut(Progress),
) -> Result<()> {
    let mut unpacker = Unpacker {
        tree: Tree::new(),
        disk,
        decompressed: 0,
    };
    let total = plan.layers.iter().map(|layer| layer.blob.size).sum();
    let mut done = 0;
    report(Progress { done, total });
    for (number, layer) in (1..).zip(&plan.layers) {
        let part = format!("layer {number} of {}", plan.layers.len());
        let mut advance = |length| {
            done = total.min(done + length);
            report(Progress { done, total });
        };
        let mut stored = Stored {
            input: source.open(&layer.blob)?.take(layer.blob.size + 1),
            advance: &mut advance,
            failure: None,
        };
        let result = unpacker.add_blob(&part, &layer.blob, &layer.diff_id, &mut stored);
        if let Some(failure) = stored.failure {
            return Err(Error::reading(part, failure));
        }
        result?;
    }
    erofs::finish(&unpacker.tree, unpacker.disk)
}

impl Unpacker<'_> {
    fn add_blob(
        &mut self,
        part: &str,
        blob: &Blob,
        diff_id: &Digest,
        input: impl Read,
    ) -> Result<()> {
        // An uncompressed layer need not be hashed twice.
        let digest = blob.digest.as_ref().filter(|&digest| digest != diff_id);
        let mut input = Verifier::new(input, digest);
        let result = self.add_layer(part, diff_id, &mut input);
        // A wrong size or digest explains damage better than a decoder's complaint does.
        if let Ok(()) | Err(Error::Damaged { .. } | Error::Digest { .. }) = result {
            drain(part, &mut input)?;
            blob.check_size(part, input.count)?;
            input.verify(part)?;
        }
        result
    }

    fn add_layer(&mut self, part: &str, diff_id: &Digest, input: impl Read) -> Result<()> {
        let room = limits::SIZE.most - self.decompressed;
        let input = compression::decompress(part, input)?.take(room + 1);
        let mut input = Verifier::new(input, Some(diff_id));
        let layer = Layer::read(part, &mut input, &mut self.tree, &mut self.disk)
            .and_then(|layer| drain(part, &mut input).map(|()| layer));
        self.decompressed += input.count;
        limits::SIZE.check(self.decompressed)?;
        let layer = layer?;
        input.verify(&format!("the content of {part}"))?;
        layer.apply(&mut self.tree)
    }
}

fn drain(part: &str, input: &mut impl Read) -> Result<()> {
    let drained = io::copy(input, &mut io::sink());
    drained
        .map(drop)
        .map_err(|cause| Error::reading(part, cause))
}

/// Reports progress, and keeps the source's error, which a decoder would pass off as damage.
struct Stored<'a, R> {
    input: R,
    advance: &'a mut dyn FnMut(u64),
    failure: Option<io::Error>,
}

impl<R: Read> Read for Stored<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            match self.input.read(buffer) {
                Ok(0) => return Ok(0),
                Ok(length) => {
                    (self.advance)(length as u64);
                    return Ok(length);
                }
                Err(failure) => self.failure = Some(failure),
            }
        }
        Err(io::ErrorKind::Other.into())
    }
}
