//! Images on disk: an OCI layout, as a directory or an archive, or what `docker save` writes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::documents::Index;
use crate::{Descriptor, Error, Result, parse, read_document, shown};

const MOST_MEMBERS: usize = 100_000;
const MOST_LINKS: usize = 8;
/// `O_NONBLOCK`, so that a FIFO in a layout cannot hang the open.
const NONBLOCK: i32 = 0o4000;

pub(crate) struct Local {
    path: PathBuf,
    tag: Option<String>,
    /// Absent for a directory.
    members: Option<HashMap<PathBuf, Member>>,
}

enum Member {
    File {
        start: u64,
        len: u64,
    },
    /// `docker save` stores a layer that occurs twice as a link.
    Link(PathBuf),
}

/// An entry of `docker save`'s `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Saved {
    pub config: String,
    pub layers: Vec<String>,
    repo_tags: Option<Vec<String>>,
}

/// `name` from the top, or `None` if it leads out.
fn normal(name: &Path) -> Option<PathBuf> {
    name.components().try_fold(PathBuf::new(), |mut path, part| match part {
        Component::Normal(part) => Some(path.join(part)),
        Component::CurDir => Some(path),
        Component::ParentDir => path.pop().then_some(path),
        Component::RootDir | Component::Prefix(_) => None,
    })
}

fn list(file: File) -> io::Result<HashMap<PathBuf, Member>> {
    let (mut archive, mut members) = (tar::Archive::new(file), HashMap::new());
    // Raw, since the crate would hold an extension header of any size. Every name here fits a plain one.
    for entry in archive.entries_with_seek()?.raw(true).take(MOST_MEMBERS) {
        let entry = entry.map_err(|_| {
            io::Error::other(
                "it is not a plain tar archive, or is damaged; if it is compressed, unpack it first",
            )
        })?;
        let Some(name) = normal(&entry.path()?) else { continue };
        let target = || normal(&name.parent()?.join(entry.link_name().ok()??));
        let member = match entry.header().entry_type() {
            tar::EntryType::Regular => {
                Some(Member::File { start: entry.raw_file_position(), len: entry.size() })
            }
            tar::EntryType::Symlink => target().map(Member::Link),
            _ => None,
        };
        members.extend(member.map(|member| (name.clone(), member)));
    }
    Ok(members)
}

impl Local {
    pub(crate) fn open(path: &Path, tag: Option<&str>) -> Result<Self> {
        let members = (!path.is_dir()).then(|| File::open(path).and_then(list)).transpose();
        let members = members.map_err(|cause| Error::Io { what: format!("read {path:?}"), cause })?;
        Ok(Self { path: path.to_owned(), tag: tag.map(str::to_owned), members })
    }

    /// One of its files, and the size of that.
    pub(crate) fn file(&self, name: &str) -> Result<(Take<File>, u64)> {
        let open = || {
            let name =
                normal(Path::new(name)).ok_or_else(|| io::Error::other("the name leads out of the image"))?;
            let Some(members) = &self.members else {
                let path = self.path.join(name).canonicalize()?;
                let file = File::options().read(true).custom_flags(NONBLOCK).open(&path)?;
                let found = file.metadata()?;
                let inside = found.is_file() && path.starts_with(self.path.canonicalize()?);
                return if inside {
                    Ok((file, found.len()))
                } else {
                    Err(io::Error::other("it is no file inside the image"))
                };
            };
            let next =
                |member: &&Member| if let Member::Link(target) = member { members.get(target) } else { None };
            match std::iter::successors(members.get(&name), next).take(MOST_LINKS).last() {
                Some(Member::File { start, len }) => {
                    let mut file = File::open(&self.path)?;
                    file.seek(SeekFrom::Start(*start)).map(|_| (file, *len))
                }
                _ => Err(io::Error::new(
                    io::ErrorKind::NotFound,
                    "the archive does not hold it; is it truncated?",
                )),
            }
        };
        let (file, len) = open().map_err(|cause| Error::Io {
            what: format!("read {:?} in {:?}", shown(name), self.path),
            cause,
        })?;
        Ok((file.take(len), len))
    }

    /// The layout's entry for the image. `None` if there is no layout, but a `manifest.json`.
    pub(crate) fn top(&self) -> Result<Option<Descriptor>> {
        let index = match self.file("index.json") {
            Err(_) if self.file("manifest.json").is_ok() => return Ok(None),
            index => parse::<Index>(&read_document(index?.0, "index.json")?, "index.json")?,
        };
        let names = |entry: &Descriptor| {
            let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
            keys.iter().filter_map(|key| entry.annotations.get(*key).cloned()).collect()
        };
        Index { manifests: self.named(index.manifests, names)? }.choose().map(Some)
    }

    pub(crate) fn saved(&self) -> Result<Saved> {
        let images = parse(&read_document(self.file("manifest.json")?.0, "manifest.json")?, "manifest.json")?;
        Ok(self.named(images, |image: &Saved| image.repo_tags.clone().unwrap_or_default())?.swap_remove(0))
    }

    /// The entries with the tag that was asked for, or all if they are of one image. There is at least one.
    fn named<T>(&self, mut entries: Vec<T>, names: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
        let mut known: Vec<String> =
            entries.iter().filter_map(|entry| names(entry).into_iter().next()).collect();
        known.dedup();
        if let Some(tag) = &self.tag {
            entries.retain(|entry| {
                names(entry).iter().any(|name| name == tag || name.ends_with(&format!("/{tag}")))
            });
        }
        if entries.is_empty() || (self.tag.is_none() && known.len() > 1) {
            return Err(Error::Invalid(format!(
                "name one image of {:?}, as PATH:TAG; it has: {}",
                self.path,
                shown(&known.join(", "))
            )));
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::{Digest, Source};

    fn saved(layer_name: &str) -> Vec<u8> {
        let config = format!(r#"{{"rootfs":{{"diff_ids":["{}"]}}}}"#, Digest::of(b"layer"));
        let manifest = format!(r#"[{{"Config":"c.json","Layers":["{layer_name}"]}}]"#);
        let mut archive = tar::Builder::new(Vec::new());
        for (name, text) in [("manifest.json", &*manifest), ("c.json", &config), ("l/layer.tar", "layer")] {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            archive.append_data(&mut header, name, text.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn layer_of(archive: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, archive).unwrap();
        let image = Source::open(file.path().to_str().unwrap())
            .and_then(Source::resolve)
            .map_err(|error| error.to_string())?;
        let layer = image.layer(0, Ok).map_err(|error| error.to_string())?;
        std::io::read_to_string(layer).map_err(|error| error.to_string())
    }

    #[test]
    fn a_layer_outside_the_archive_is_refused() {
        assert_eq!(layer_of(&saved("./l/layer.tar")).unwrap(), "layer");
        for name in ["../../etc/passwd", "/etc/passwd"] {
            assert!(layer_of(&saved(name)).unwrap_err().contains("leads out"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_damaged_archive_gives_the_right_layer_or_an_error(at in 0..3072usize, byte: u8, len in 2000..4097usize) {
            let mut archive = saved("l/layer.tar");
            archive[at] = byte;
            prop_assert!(layer_of(&archive[..len]).ok().is_none_or(|layer| layer == "layer"));
        }
    }
}
