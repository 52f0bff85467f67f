//! Content digests, and readers and writers that check or make them.

use std::fmt;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// `sha256:` and 64 lower-case hex digits, so it is safe in a path or a URL.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("{:x}", Sha256::digest(bytes)))
    }

    pub fn hex(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_hex =
            |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let hex = text.strip_prefix("sha256:").filter(is_hex);
        hex.map(|hex| Self(hex.to_owned())).ok_or("a digest must be sha256: and 64 lower-case hex digits")
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

/// Hashes what passes through it.
pub struct Hashing<T> {
    inner: T,
    hasher: Sha256,
    count: u64,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, hasher: Sha256::new(), count: 0 }
    }

    /// The digest and the size so far.
    pub fn result(&self) -> (Digest, u64) {
        (Digest(format!("{:x}", self.hasher.clone().finalize())), self.count)
    }

    fn add(&mut self, bytes: &[u8]) -> usize {
        self.hasher.update(bytes);
        self.count += bytes.len() as u64;
        bytes.len()
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        Ok(self.add(&buffer[..count]))
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        Ok(self.add(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Ends with an error, in place of the end, unless it gave exactly the bytes that were promised.
pub struct Verified<R> {
    reader: Hashing<R>,
    digest: Digest,
    size: Option<u64>,
}

impl<R: Read> Verified<R> {
    pub fn new(reader: R, digest: Digest, size: Option<u64>) -> Self {
        Self { reader: Hashing::new(reader), digest, size }
    }
}

impl<R: Read> Read for Verified<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let (ended, got) = (count == 0 && !buffer.is_empty(), self.reader.count);
        let fault = match self.size {
            Some(size) if got > size => format!("is longer than the {size} bytes that it should have"),
            Some(size) if ended && got < size => format!("is truncated: it has {got} of {size} bytes"),
            _ if ended && self.reader.result().0 != self.digest => "does not match its digest".into(),
            _ => return Ok(count),
        };
        Err(io::Error::new(io::ErrorKind::InvalidData, format!("blob {} {fault}", self.digest)))
    }
}
