//! The parts of the OCI image specification's documents that forkd uses. Docker's have the same shape.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Result, shown};

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const ACCEPTED: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    #[serde(default, skip_serializing)]
    pub(crate) platform: Option<Platform>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: u32,
    #[serde(default)]
    pub media_type: String,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub(crate) struct Index {
    pub manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub(crate) struct Configuration {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<Defaults>,
    pub rootfs: Option<RootFs>,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    pub diff_ids: Vec<Digest>,
}

/// What an image asks of the programs that run in it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Defaults {
    /// Each is `NAME=VALUE`.
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
}

impl Descriptor {
    pub fn new(media_type: &str, (digest, size): (Digest, u64)) -> Self {
        Self { media_type: media_type.to_owned(), digest, size, annotations: BTreeMap::new(), platform: None }
    }
}

impl Platform {
    fn fits(&self) -> bool {
        matches!(self.os.as_str(), "linux" | "") && matches!(self.architecture.as_str(), "amd64" | "")
    }

    fn name(&self) -> String {
        shown(&format!("{}/{}", self.os, self.architecture))
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.fits() {
            Ok(())
        } else {
            Err(Error::Invalid(format!("the image is for {}, and guests are linux/amd64", self.name())))
        }
    }
}

impl Index {
    /// The entry for this kind of machine. Of several, the one that asks least of the CPU.
    pub(crate) fn choose(self) -> Result<Descriptor> {
        let platform = |entry: &Descriptor| entry.platform.clone().unwrap_or_default();
        let fitting = self.manifests.iter().filter(|entry| platform(entry).fits());
        fitting.min_by_key(|entry| platform(entry).variant).cloned().ok_or_else(|| {
            let names: Vec<String> =
                self.manifests.iter().take(20).map(|entry| platform(entry).name()).collect();
            Error::Invalid(format!("the image has no build for linux/amd64, only for: {}", names.join(", ")))
        })
    }
}
