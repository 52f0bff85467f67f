//! Container images and artifacts, wherever they are kept: in a registry, an OCI layout or an archive.
//! Nothing that is read is trusted. This crate knows no filesystem image and no snapshot.

#![forbid(unsafe_code)]

mod digest;
mod documents;
mod image;
mod local;
mod reference;
mod registry;

pub use digest::{Digest, Hashing, Verified};
pub use documents::{Defaults, Descriptor, MANIFEST_TYPE, Manifest};
pub use image::{Image, Source};
pub use reference::Reference;
pub use registry::{Registry, fuzz_challenge};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is complete, and holds no credential.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{text:?} is not a reference such as host/name:tag: {reason}")]
    Reference { text: String, reason: &'static str },
    #[error("cannot {what}: {cause}")]
    Io { what: String, cause: std::io::Error },
    /// What was read is not what it should be.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {what}: {cause}")]
    Registry { what: String, cause: String },
    #[error("cannot read the credentials for {host}: {cause}")]
    Credentials { host: String, cause: String },
}

/// Manifests, indexes, configurations and tokens are held in memory.
const LARGEST_DOCUMENT: u64 = 16 << 20;

fn read_document(reader: impl std::io::Read, what: &str) -> Result<Vec<u8>> {
    use std::io::Read;
    let mut bytes = Vec::new();
    let read = reader.take(LARGEST_DOCUMENT + 1).read_to_end(&mut bytes);
    match read.map_err(|cause| Error::Io { what: format!("read {what}"), cause })? as u64 {
        0..=LARGEST_DOCUMENT => Ok(bytes),
        _ => Err(Error::Invalid(format!("{what} is larger than {} MiB", LARGEST_DOCUMENT >> 20))),
    }
}

fn parse<T: serde::de::DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::Invalid(format!("{what} is malformed: {}", shown(&error.to_string()))))
}

/// A stranger's text, fit for a terminal.
fn shown(text: &str) -> String {
    text.chars().take(300).map(|character| if character.is_control() { ' ' } else { character }).collect()
}
