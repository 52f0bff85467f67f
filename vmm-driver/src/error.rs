use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {cause}")]
    Io { step: &'static str, cause: io::Error },
    /// No VMM of the wanted kind can run here.
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Release(#[from] forkd_release::Error),
    #[error("{vmm} refused {request}: {message}")]
    Refused { vmm: crate::Vmm, request: String, message: String },
    #[error("the snapshot cannot run here: {0}")]
    Incompatible(String),
    /// The VMM ended or the guest broke the protocol. The text says which, and how.
    #[error("{0}")]
    Died(String),
    #[error("{what} did not answer within {seconds} s")]
    Silent { what: &'static str, seconds: u64 },
    /// The host cannot start or restrain a VMM as was asked.
    #[error("{}", .0.message)]
    Host(forkd_wire::Failure),
    /// The agent refused a request.
    #[error("{}", .0.message)]
    Guest(forkd_wire::Failure),
}

/// Names the step that an I/O error belongs to.
pub(crate) trait Step<T> {
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Io { step, cause: cause.into() })
    }
}
