//! The names of images in registries, such as `debian:12`.
//!
//! `oci_spec` parses these with a regular expression, whose compiling would slow every start.

use std::fmt;

use super::digest::Digest;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, PartialEq, Eq)]
pub struct Name {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Name {
    /// Fills in Docker's defaults. A digest overrides a tag.
    pub fn parse(text: &str) -> Option<Self> {
        let mut rest = text;
        let mut digest = None;
        if let Some((before, after)) = rest.split_once('@') {
            digest = Some(Digest::parse(after)?);
            rest = before;
        }
        let mut registry = DOCKER_HUB;
        if let Some((first, after)) = rest.split_once('/')
            && (first.contains(['.', ':']) || first == "localhost")
        {
            registry = first;
            rest = after;
        }
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        if !is_registry(registry) || !is_repository(repository) || !is_tag(tag) {
            return None;
        }
        if registry == "index.docker.io" {
            registry = DOCKER_HUB;
        }
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        let prefix = if is_official { "library/" } else { "" };
        Some(Self {
            registry: registry.to_ascii_lowercase(),
            repository: format!("{prefix}{repository}"),
            version: digest.map_or_else(|| Version::Tag(tag.into()), Version::Digest),
        })
    }
}

fn is_registry(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if !port.starts_with('+') && port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    if let Some(address) = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
    {
        return address.parse::<std::net::Ipv6Addr>().is_ok();
    }
    let is_label = |label| is_word(label, |letter| letter.is_ascii_alphanumeric(), "-");
    host.len() <= 255 && host.split('.').all(is_label)
}

fn is_repository(text: &str) -> bool {
    let is_letter = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    text.len() <= 255 && text.split('/').all(|word| is_word(word, is_letter, "._-"))
}

/// Whether `text` is letters with separators between them.
fn is_word(text: &str, is_letter: fn(char) -> bool, separators: &str) -> bool {
    text.starts_with(is_letter)
        && text.ends_with(is_letter)
        && text
            .chars()
            .all(|next| is_letter(next) || separators.contains(next))
}

fn is_tag(text: &str) -> bool {
    let is_letter = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    text.len() <= 128
        && text.starts_with(is_letter)
        && text
            .chars()
            .all(|next| is_letter(next) || ".-".contains(next))
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = match self.version {
            Version::Tag(_) => ':',
            Version::Digest(_) => '@',
        };
        write!(
            formatter,
            "{}/{}{separator}{}",
            self.registry, self.repository, self.version
        )
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(formatter),
            Self::Digest(digest) => digest.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_get_dockers_defaults() {
        let digest = Digest::of(b"");
        for (short, full) in [
            ("debian", "docker.io/library/debian:latest"),
            ("debian:12", "docker.io/library/debian:12"),
            ("index.docker.io/debian", "docker.io/library/debian:latest"),
            ("some/app:V1.0-x", "docker.io/some/app:V1.0-x"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/a/b__c", "[::1]:5000/a/b__c:latest"),
            ("Registry.Example/a:1", "registry.example/a:1"),
            (&format!("h:1/a:1@{digest}"), &format!("h:1/a@{digest}")),
        ] {
            assert_eq!(Name::parse(short).unwrap().to_string(), full);
        }
    }

    #[test]
    fn names_that_would_change_a_url_are_refused() {
        for text in [
            "",
            "Debian",
            "a:",
            "a//b",
            "h.x/../b",
            "a:1?x",
            "a:..",
            "a b",
            "u@h.x/a",
            "h:99999/a",
            "h.x#/a",
            "a@sha256:12",
            "http://h.x/a",
        ] {
            assert_eq!(Name::parse(text), None, "{text}");
        }
    }
}
