//! Why an image cannot be had.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub type Result<T> = std::result::Result<T, Error>;
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// The reason why an image cannot be had. The cache stays usable after any of these.
///
/// Each message is one line, without control characters.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The reference is neither an image on this machine nor a name that can be pulled.
    #[error("{} is not an image: {problem}", printable(reference))]
    Reference {
        reference: String,
        problem: &'static str,
    },

    /// The source has no image with this tag or digest.
    #[error(
        "{} has no image {}; {}",
        printable(place),
        printable(tag),
        choices(present)
    )]
    MissingTag {
        place: String,
        tag: String,
        present: Vec<String>,
    },

    /// The source has several images, and the reference chooses none of them.
    #[error(
        "{} has several images, so add a colon and a tag; {}",
        printable(place),
        choices(present)
    )]
    Ambiguous { place: String, present: Vec<String> },

    /// The image is for another architecture or operating system.
    #[error(
        "the image is for {}; use one that is built for linux/amd64",
        list(present)
    )]
    Platform { present: Vec<String> },

    /// A part of the image does not have the digest that the image gives for it.
    #[error(
        "{} is damaged: its digest is {actual} instead of {expected}; {AGAIN}",
        printable(part)
    )]
    Digest {
        part: String,
        expected: String,
        actual: String,
    },

    /// A part of the image is missing, truncated or malformed.
    #[error("{} is damaged: {}; {AGAIN}", printable(part), printable(cause))]
    Damaged {
        part: String,
        #[source]
        cause: Cause,
    },

    /// The image is in a format that cannot be read, or is no container image.
    #[error("{}", printable(.0))]
    Unsupported(String),

    /// The image exceeds a fixed limit.
    #[error("the image exceeds the limit of {limit}; use an image within that limit")]
    TooLarge { limit: &'static str },

    /// A file of the image or of the cache cannot be used.
    #[error("cannot {action} {}: {}", printable(path.display()), printable(cause))]
    File {
        action: &'static str,
        path: PathBuf,
        #[source]
        cause: io::Error,
    },

    /// The cache's disk is full, or the user's quota is used up.
    #[error(
        "there is no room for the image in {}; free some space, prune the cache, or keep it on another disk",
        printable(directory.display())
    )]
    CacheFull {
        directory: PathBuf,
        #[source]
        cause: io::Error,
    },

    /// The registry cannot be reached, or the connection broke.
    #[error(
        "the connection to {} failed: {}; check the name and the network, and try again",
        printable(host),
        printable(cause)
    )]
    Connection {
        host: String,
        #[source]
        cause: Cause,
    },

    /// The registry stopped sending.
    #[error(
        "{} sent nothing for {after:?}; check the network, and try again",
        printable(host)
    )]
    Stalled { host: String, after: Duration },

    /// The registry refuses further requests for now.
    #[error(
        "{registry} limits the rate of pulls; try again {}, or log in with `docker login {registry}`",
        retry_after.map_or("later".into(), |wait| format!("in {wait:?}"))
    )]
    RateLimited {
        registry: String,
        retry_after: Option<Duration>,
    },

    /// The registry wants a login, or refuses the one that it got. Many registries also answer so
    /// for a repository that does not exist.
    #[error(
        "{registry} denies access to {repository} {}; check the name, or log in with `docker login {registry}`",
        printable(login)
    )]
    Denied {
        registry: String,
        repository: String,
        login: String,
    },

    /// The registry's answer is of no use.
    #[error(
        "{registry} {}; check the name, or try again later",
        printable(problem)
    )]
    Registry { registry: String, problem: String },
}

const AGAIN: &str = "fetch or build the image again";

impl Error {
    pub(super) fn damaged(part: impl Display, cause: impl Into<Cause>) -> Self {
        Self::Damaged {
            part: part.to_string(),
            cause: cause.into(),
        }
    }

    /// Recovers an error that passed through a reader. Any other means that the data is malformed.
    pub(super) fn reading(part: impl Display, cause: io::Error) -> Self {
        cause
            .downcast()
            .unwrap_or_else(|cause| Self::damaged(part, cause))
    }

    pub(super) fn file(action: &'static str, path: &Path, cause: io::Error) -> Self {
        Self::File {
            action,
            path: path.into(),
            cause,
        }
    }

    pub(super) fn writing(cache: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::CacheFull {
                directory: cache.into(),
                cause,
            },
            _ => Self::file("write to the image cache", cache, cause),
        }
    }
}

/// Shortens foreign text, and removes what would command a terminal, end the line or reorder it.
pub fn printable(text: impl Display) -> String {
    const MOST: usize = 400;
    let is_layout =
        |character| matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let text = text.to_string();
    let mut characters = text
        .chars()
        .filter(|&character| !character.is_control() && !is_layout(character));
    let mut shown: String = characters.by_ref().take(MOST).collect();
    if characters.next().is_some() {
        shown.push('…');
    }
    shown
}

fn list(items: &[String]) -> String {
    const MOST: usize = 20;
    let shown: Vec<_> = items.iter().take(MOST).map(printable).collect();
    let shown = shown.join(", ");
    match items.len().saturating_sub(MOST) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn choices(tags: &[String]) -> String {
    if tags.is_empty() {
        return "it lists no tags, so check the name".into();
    }
    format!("choose from {}", list(tags))
}
