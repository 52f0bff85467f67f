//! What can go wrong, each with its cause and, where there is one, its fix.

use std::io;
use std::path::{Path, PathBuf};

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image could not be provided. Each message is complete: there is no source to walk.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error(transparent)]
    Container(#[from] forkd_oci::Error),

    #[error("no cache directory: set FORKD_CACHE, XDG_CACHE_HOME or HOME")]
    NoCacheDir,

    #[error("{program} is not installed; run `apt-get install {package}`")]
    MissingTool { program: &'static str, package: &'static str },

    #[error("{program} failed ({status}):\n{output}")]
    ToolFailed { program: &'static str, status: std::process::ExitStatus, output: String },

    #[error(
        "mmdebstrap cannot enter a user namespace:\n{output}\nrun as root, or allow user namespaces and give \
         this user a range in /etc/subuid and /etc/subgid"
    )]
    NoUserNamespace { output: String },

    #[error(
        "{0:?} is not a Debian package name: use two or more lower-case letters, digits, `+`, `-` or `.`, \
         starting with a letter or digit and not ending in `-`"
    )]
    BadPackage(String),

    #[error("FORKD_DEBIAN_MIRROR must be one http:// or https:// URL, without a user name or password")]
    BadMirror,

    #[error("{} is not a usable kernel: {reason}; give an x86-64 ELF vmlinux or bzImage", path.display())]
    BadKernel { path: PathBuf, reason: String },

    #[error("cannot use the kernel modules at {}: {reason}", path.display())]
    BadModules { path: PathBuf, reason: String },

    #[error("cannot make an image from {input}: {reason}")]
    BadInput { input: String, reason: String },

    #[error("{} changed while it was being read; try again once nothing writes to it", .0.display())]
    InputChanged(PathBuf),
}

/// Attaches the failed action and its path to an I/O error.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause })
    }
}

/// An error for malformed data.
pub(crate) fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}
