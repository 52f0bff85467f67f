//! A container image, from any source, resolved to one platform's layers.

use std::cell::RefCell;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use crate::documents::{Configuration, Index};
use crate::local::Local;
use crate::{
    Defaults, Descriptor, Digest, Error, Manifest, Reference, Registry, Result, Verified, parse,
    read_document, shown,
};

const MOST_NESTED_INDEXES: usize = 8;
const MOST_LAYERS: usize = 1000;

/// Where an image's bytes are.
pub struct Source(Place);

enum Place {
    Registry(Box<Registry>),
    Local(Local),
}

pub struct Image {
    source: Source,
    /// Covers everything in the image.
    pub id: Digest,
    config: Config,
    /// The lowest first.
    pub layers: Vec<Descriptor>,
}

enum Config {
    Unread(Descriptor),
    /// That of a `docker save` archive, whose layers are files with these names.
    Saved(Vec<u8>, Vec<String>),
}

impl Source {
    /// `text` is a [`Reference`]; or `oci:`, `oci-archive:` or `docker-archive:` before `PATH[:TAG]`; or
    /// a path that begins with `.` or `/`, or ends in `.tar`.
    pub fn open(text: &str) -> Result<Self> {
        let prefixes = ["oci:", "oci-archive:", "docker-archive:"];
        let prefixed = prefixes
            .iter()
            .find_map(|prefix| text.strip_prefix(prefix))
            .filter(|rest| !rest.starts_with("//"));
        let Some(local) =
            prefixed.or((text.starts_with(['.', '/']) || text.ends_with(".tar")).then_some(text))
        else {
            return Ok(Self(Place::Registry(Box::new(Registry::connect(
                text.parse::<Reference>()?,
                false,
            )?))));
        };
        // Both a path and a tag may hold colons.
        let splits = local.match_indices(':').map(|(at, _)| (&local[..at], Some(&local[at + 1..])));
        let (path, tag) = [(local, None)]
            .into_iter()
            .chain(splits)
            .find(|(path, _)| Path::new(path).exists())
            .unwrap_or((local, None));
        Local::open(Path::new(path), tag).map(|local| Self(Place::Local(local)))
    }

    /// Finds the image's manifest. It reads no layer and no configuration from a registry.
    pub fn resolve(self) -> Result<Image> {
        let mut document = match &self.0 {
            Place::Registry(registry) => registry.manifest(None)?,
            Place::Local(local) => match local.top()? {
                Some(top) => self.manifest(&top)?,
                None => return self.resolve_saved(),
            },
        };
        for _ in 0..MOST_NESTED_INDEXES {
            if parse::<serde_json::Value>(&document, "the manifest")?.get("manifests").is_none() {
                let Manifest { config, layers, .. } = parse(&document, "the manifest")?;
                if !config.media_type.contains("image") {
                    return Err(Error::Invalid(format!(
                        "it is no container image, but {}; a snapshot is for `forkd pull`",
                        shown(&config.media_type)
                    )));
                }
                return Image {
                    source: self,
                    id: Digest::of(&document),
                    config: Config::Unread(config),
                    layers,
                }
                .checked();
            }
            document = self.manifest(&parse::<Index>(&document, "the index")?.choose()?)?;
        }
        Err(Error::Invalid("the image's indexes are nested too deeply".into()))
    }

    fn resolve_saved(self) -> Result<Image> {
        let Place::Local(local) = &self.0 else { return Err(Error::Invalid("it is no archive".into())) };
        let saved = local.saved()?;
        let config = read_document(local.file(&saved.config)?.0, "the configuration")?;
        let digests = parse::<Configuration>(&config, "the configuration")?.rootfs.map(|root| root.diff_ids);
        let digests = digests.filter(|digests| digests.len() == saved.layers.len());
        let digests = digests.ok_or_else(|| {
            Error::Invalid("the archive and its configuration list different layers".into())
        })?;
        let layer =
            |(digest, name): (Digest, &String)| Ok(Descriptor::new("tar", (digest, local.file(name)?.1)));
        let layers = digests.into_iter().zip(&saved.layers).map(layer).collect::<Result<_>>()?;
        Image { id: Digest::of(&config), config: Config::Saved(config, saved.layers), layers, source: self }
            .checked()
    }

    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        match &self.0 {
            Place::Registry(registry) => registry.manifest(Some(&descriptor.digest)),
            Place::Local(_) => read_document(self.blob(descriptor)?, "a manifest"),
        }
    }

    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        match &self.0 {
            Place::Registry(registry) => Ok(Box::new(registry.blob(descriptor)?)),
            Place::Local(local) => {
                let (file, _) = local.file(&format!("blobs/sha256/{}", descriptor.digest.hex()))?;
                Ok(Box::new(Verified::new(file, descriptor.digest.clone(), Some(descriptor.size))))
            }
        }
    }
}

impl Image {
    fn checked(self) -> Result<Self> {
        if self.layers.len() > MOST_LAYERS {
            return Err(Error::Invalid(format!("the image has more than {MOST_LAYERS} layers")));
        }
        match self
            .layers
            .iter()
            .find(|layer| !layer.media_type.contains("tar") || layer.media_type.contains("encrypted"))
        {
            Some(odd) => {
                Err(Error::Invalid(format!("a layer has the unknown type {}", shown(&odd.media_type))))
            }
            None => Ok(self),
        }
    }

    /// Fails if the image is for another kind of machine.
    pub fn defaults(&self) -> Result<Defaults> {
        let bytes = match &self.config {
            Config::Unread(descriptor) => read_document(self.source.blob(descriptor)?, "the configuration")?,
            Config::Saved(bytes, _) => bytes.clone(),
        };
        let configuration: Configuration = parse(&bytes, "the configuration")?;
        configuration.platform.check().map(|()| configuration.config.unwrap_or_default())
    }

    /// The tar stream of a layer, as `decode` makes it of the stored bytes. It is verified only when it
    /// has been read to the end.
    pub fn layer<'a>(
        &'a self,
        index: usize,
        decode: impl FnOnce(Box<dyn Read + 'a>) -> io::Result<Box<dyn Read + 'a>>,
    ) -> Result<Box<dyn Read + 'a>> {
        let layer = &self.layers[index];
        let decode = |stored| {
            decode(stored).map_err(|cause| Error::Io { what: format!("read layer {}", layer.digest), cause })
        };
        match (&self.config, &self.source.0) {
            // Such an archive has only the digests of the decoded bytes.
            (Config::Saved(_, names), Place::Local(local)) => Ok(Box::new(Verified::new(
                decode(Box::new(local.file(&names[index])?.0))?,
                layer.digest.clone(),
                None,
            ))),
            _ => {
                let stored = Shared(Rc::new(RefCell::new(self.source.blob(layer)?)));
                Ok(Box::new(decode(Box::new(stored.clone()))?.chain(Remainder(stored))))
            }
        }
    }
}

#[derive(Clone)]
struct Shared<'a>(Rc<RefCell<Box<dyn Read + 'a>>>);

impl Read for Shared<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut reader = self.0.borrow_mut();
        let count = reader.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            *reader = Box::new(io::empty());
        }
        Ok(count)
    }
}

/// Gives nothing, but reads a blob to its end, where its digest is checked. A decoder may stop sooner.
struct Remainder<'a>(Shared<'a>);

impl Read for Remainder<'_> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        io::copy(&mut self.0, &mut io::sink()).map(|_| 0)
    }
}
