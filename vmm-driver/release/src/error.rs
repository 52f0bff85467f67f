//! What can go wrong. Each message is complete: it holds the cause and the remedy.

use std::io;
use std::path::PathBuf;

use crate::binary::OLDEST;

/// Why there is no Firecracker to use.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "FORKD_FIRECRACKER names {path}, which {reason}; \
         point it at Firecracker {OLDEST} or later, or unset it"
    )]
    Configured { path: PathBuf, reason: Unusable },
    #[error(
        "cannot fetch Firecracker from {url}: {reason}. To install it by hand, unpack {member} \
         from that archive, then put it on PATH as `firecracker` or name it in FORKD_FIRECRACKER"
    )]
    Fetch { url: String, member: String, reason: FetchError },
}

/// Why a program will not do as Firecracker. Reads as the rest of a sentence about it.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("cannot be run: {0}")]
    Run(io::Error),
    #[error("did not answer `--version`")]
    Silent,
    #[error("is not Firecracker: `--version` printed {0:?}")]
    Foreign(String),
    #[error("is version {0}, and versions before {OLDEST} can lose vsock after a restore")]
    TooOld(String),
}

/// The step of a fetch that failed.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("the request failed: {0}")]
    Request(Box<ureq::Error>),
    #[error("the download broke off: {0}")]
    Download(io::Error),
    #[error("it is larger than {} MiB", .0 >> 20)]
    TooLarge(u64),
    #[error("its SHA-256 is {actual}, not {expected}")]
    Digest { expected: String, actual: String },
    #[error("the archive cannot be unpacked: {0}")]
    Unpack(io::Error),
    #[error("the archive holds no file {0}")]
    MissingMember(String),
    #[error("cannot write to {dir}: {cause}")]
    Install { dir: PathBuf, cause: io::Error },
    #[error("the program in it {0}")]
    Unusable(Unusable),
}
