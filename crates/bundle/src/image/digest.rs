//! Digests, and a reader that computes one.

use std::fmt;
use std::io::{self, Read};

use sha2::digest::DynDigest;
use sha2::{Digest as _, Sha256, Sha512};

use super::error::{Error, Result};

/// A SHA-256 or SHA-512 digest. Its digits are checked, so it is safe in a path or a URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Digest {
    hex: String,
}

impl Digest {
    pub fn parse(text: &str) -> Option<Self> {
        let (algorithm, hex) = text.split_once(':')?;
        Self::from_hex(hex).filter(|digest| digest.algorithm() == algorithm)
    }

    /// Parses a digest that an image gives.
    pub fn given(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            Error::Unsupported(format!(
                "the image has the digest {text:.150}; use an image with SHA-256 or SHA-512 digests"
            ))
        })
    }

    pub fn from_hex(hex: &str) -> Option<Self> {
        let is_digit = |digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f');
        let is_valid = matches!(hex.len(), 64 | 128) && hex.bytes().all(is_digit);
        is_valid.then(|| Self { hex: hex.into() })
    }

    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(&Sha256::digest(bytes))
    }

    pub fn algorithm(&self) -> &'static str {
        if self.is_sha256() { "sha256" } else { "sha512" }
    }

    pub fn hex(&self) -> &str {
        &self.hex
    }

    fn is_sha256(&self) -> bool {
        self.hex.len() == 64
    }

    fn from_hash(hash: &[u8]) -> Self {
        let nibbles = hash.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        let digits = nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16));
        Self {
            hex: digits.collect(),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.algorithm(), self.hex)
    }
}

/// Counts what is read, and hashes it if a digest is expected.
pub struct Verifier<R> {
    input: R,
    check: Option<(Digest, Box<dyn DynDigest>)>,
    pub count: u64,
}

impl<R> Verifier<R> {
    pub fn new(input: R, expected: Option<&Digest>) -> Self {
        let check = expected.map(|expected| {
            let hasher: Box<dyn DynDigest> = if expected.is_sha256() {
                Box::new(Sha256::new())
            } else {
                Box::new(Sha512::new())
            };
            (expected.clone(), hasher)
        });
        Self {
            input,
            check,
            count: 0,
        }
    }

    pub fn verify(self, part: &str) -> Result<()> {
        let Some((expected, hasher)) = self.check else {
            return Ok(());
        };
        let actual = Digest::from_hash(&hasher.finalize());
        if actual == expected {
            return Ok(());
        }
        Err(Error::Digest {
            part: part.into(),
            expected: expected.to_string(),
            actual: actual.to_string(),
        })
    }
}

impl<R: Read> Read for Verifier<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        if let Some((_, hasher)) = &mut self.check {
            hasher.update(&buffer[..length]);
        }
        self.count += length as u64;
        Ok(length)
    }
}
