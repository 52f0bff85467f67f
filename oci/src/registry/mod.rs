//! One repository of a registry, by the OCI distribution specification.

mod credentials;
mod session;

use std::io::{self, Read};

use ureq::http::StatusCode;
use ureq::http::request::Builder;
use ureq::{Agent, SendBody};

use crate::documents::ACCEPTED;
use crate::{
    Descriptor, Digest, Error, MANIFEST_TYPE, Manifest, Reference, Result, Verified, parse, read_document,
};
pub use session::fuzz_challenge;
use session::{ATTEMPTS, Answer, Session, back_off, header};

pub struct Registry(Session);

/// A blob, which goes on where it was if its connection breaks.
struct Download<'a> {
    registry: &'a Registry,
    descriptor: Descriptor,
    body: Box<dyn Read>,
    offset: u64,
}

fn bare(agent: &Agent, request: Builder) -> Answer {
    agent.run(request.body(())?)
}

impl Registry {
    /// `writing` is whether it will be pushed to.
    pub fn connect(reference: Reference, writing: bool) -> Result<Self> {
        if writing && reference.is_pinned() {
            return Err(Error::Reference {
                text: reference.to_string(),
                reason: "a push needs a tag, not a digest",
            });
        }
        Ok(Self(Session::new(reference, writing)))
    }

    /// The manifest or index with `digest`, or else the one that the reference names.
    pub(crate) fn manifest(&self, digest: Option<&Digest>) -> Result<Vec<u8>> {
        let Self(session) = self;
        let url = session.url(&format!(
            "manifests/{}",
            digest.map_or_else(|| session.reference.version(), Digest::to_string)
        ));
        let response = session
            .call("fetch", ("GET", &url), |agent, request| bare(agent, request.header("Accept", ACCEPTED)))?;
        if response.status() == StatusCode::NOT_FOUND {
            return Err(session.failure("fetch", "the registry has no such name or tag"));
        }
        let document = read_document(response.into_body().into_reader(), "the manifest")?;
        match digest.or(session.reference.digest.as_ref()) {
            Some(wanted) if *wanted != Digest::of(&document) => {
                Err(Error::Invalid(format!("manifest {wanted} does not match its digest")))
            }
            _ => Ok(document),
        }
    }

    /// The manifest that the reference names, and its configuration, if that is of `config_type`.
    pub fn artifact(&self, config_type: &str) -> Result<Option<(Manifest, Vec<u8>)>> {
        let manifest = parse::<Manifest>(&self.manifest(None)?, "the manifest").ok();
        let manifest = manifest.filter(|manifest| manifest.config.media_type == config_type);
        let with_config = |manifest: Manifest| {
            read_document(self.blob(&manifest.config)?, "the configuration").map(|config| (manifest, config))
        };
        manifest.map(with_config).transpose()
    }

    pub fn blob(&self, descriptor: &Descriptor) -> Result<impl Read + use<'_>> {
        let download = Download {
            registry: self,
            descriptor: descriptor.clone(),
            body: self.blob_from(&descriptor.digest, 0)?,
            offset: 0,
        };
        Ok(Verified::new(download, descriptor.digest.clone(), Some(descriptor.size)))
    }

    fn blob_from(&self, digest: &Digest, offset: u64) -> Result<Box<dyn Read>> {
        let send = |agent: &Agent, request: Builder| {
            bare(
                agent,
                if offset == 0 { request } else { request.header("Range", format!("bytes={offset}-")) },
            )
        };
        let response =
            self.0.call("download from", ("GET", &self.0.url(&format!("blobs/{digest}"))), send)?;
        let (status, mut body) = (response.status(), response.into_body().into_reader());
        if status == StatusCode::NOT_FOUND {
            return Err(self.0.failure("download from", format_args!("the registry lacks blob {digest}")));
        } else if status != StatusCode::PARTIAL_CONTENT {
            io::copy(&mut body.by_ref().take(offset), &mut io::sink())
                .map_err(|error| self.0.failure("download from", error))?;
        }
        Ok(Box::new(body))
    }

    pub fn has_blob(&self, digest: &Digest) -> Result<bool> {
        Ok(self
            .0
            .call("push to", ("HEAD", &self.0.url(&format!("blobs/{digest}"))), bare)?
            .status()
            .is_success())
    }

    /// `open` gives the bytes, once for each attempt.
    pub fn put_blob<R: Read>(
        &self,
        descriptor: &Descriptor,
        mut open: impl FnMut() -> io::Result<R>,
    ) -> Result<()> {
        let Self(session) = self;
        let empty = |agent: &Agent, request: Builder| agent.run(request.body(&[0u8; 0][..])?);
        let mut attempt = 0;
        loop {
            let begun = session.call("push to", ("POST", &session.url("blobs/uploads/")), empty)?;
            let place = match header(&begun, "location") {
                "" => return Err(session.failure("push to", "the registry takes no uploads there")),
                path if path.starts_with('/') => format!("{}{path}", session.origin),
                url => url.to_owned(),
            };
            let url =
                format!("{place}{}digest={}", if place.contains('?') { '&' } else { '?' }, descriptor.digest);
            let mut sent = 0;
            let send = |agent: &Agent, request: Builder| {
                sent += 1;
                let request = request
                    .header("Content-Type", "application/octet-stream")
                    .header("Content-Length", descriptor.size);
                agent.run(request.body(SendBody::from_reader(&mut open()?))?)
            };
            match session.call("push to", ("PUT", &url), send) {
                Ok(response) if response.status().is_success() => return Ok(()),
                // An upload that broke off may have spoilt its place, so it gets a new one.
                _ if sent > 1 && attempt == 0 => attempt += 1,
                Ok(_) => return Err(session.failure("push to", "the registry lost the upload")),
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives the manifest's digest.
    pub fn put_manifest(&self, manifest: &Manifest) -> Result<Digest> {
        let document = serde_json::to_vec(manifest).expect("plain data is JSON");
        let send = |agent: &Agent, request: Builder| {
            agent.run(request.header("Content-Type", MANIFEST_TYPE).body(&document[..])?)
        };
        let url = self.0.url(&format!("manifests/{}", self.0.reference.tag));
        match self.0.call("push to", ("PUT", &url), send)?.status().is_success() {
            true => Ok(Digest::of(&document)),
            false => Err(self.0.failure("push to", "the registry has no such repository")),
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut attempt = 0;
        loop {
            match self.body.read(buffer) {
                Ok(count) => {
                    self.offset += count as u64;
                    return Ok(count);
                }
                Err(_) if self.offset == self.descriptor.size => return Ok(0),
                Err(error) if attempt + 1 == ATTEMPTS => return Err(error),
                Err(_) => back_off(attempt),
            }
            attempt += 1;
            self.body =
                self.registry.blob_from(&self.descriptor.digest, self.offset).map_err(io::Error::other)?;
        }
    }
}
