//! What the first run of a test passes to the second, which runs on the host that the test needs.

use std::path::PathBuf;
use std::{env, fs};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Image;

/// In the second run of a test, the path of its [`Rerun`].
pub const RERUN: &str = "TALLYVM_TEST_RERUN";
/// The file in which the second run leaves the closure's value, beside the [`Rerun`]'s own.
pub const REPORT: &str = "report.json";

/// What the second run of a test is told.
#[derive(Serialize, Deserialize)]
pub struct Rerun {
    /// The values of the test's earlier calls of [`on_host`](super::on_host). The next call is the one to make.
    pub earlier: Vec<Value>,
    pub images: Vec<(Image, PathBuf)>,
    pub in_lab: bool,
}

impl Rerun {
    /// In a second run, returns what the first passed to it, and the path of that file.
    pub fn received() -> Option<(Self, PathBuf)> {
        let path = PathBuf::from(env::var_os(RERUN)?);
        let rerun = serde_json::from_slice(&fs::read(&path).expect("the first run wrote the file"));
        Some((rerun.expect("the file is whole"), path))
    }
}

impl Image {
    /// Where the image is, within [`on_host`](super::on_host).
    pub fn path(self) -> PathBuf {
        let (rerun, _) = Rerun::received().expect("images exist only within on_host");
        let found = rerun.images.into_iter().find(|(image, _)| *image == self);
        found
            .expect("the test asks for the image with Host::image")
            .1
    }
}
