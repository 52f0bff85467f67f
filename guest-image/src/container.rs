//! Root images made from container images.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use forkd_oci::{Defaults, Image, Source};

use crate::cache::{Cache, ROOTS};
use crate::digest::Key;
use crate::error::{Context, Error, Result, invalid};
use crate::root::{GUEST_LIMITS, spool};
use crate::tree::{Limits, Tree};
use crate::{Progress, compression, squashfs};

/// An image's files may come to this many times its stored size, and this much more.
const LARGEST_RATIO: u64 = 200;
const ALLOWANCE: u64 = 1 << 30;
/// What may follow the end of a layer's archive.
const LARGEST_TRAILER: u64 = 16 << 20;
const REPORT_EVERY: u64 = 4 << 20;

impl Cache {
    /// A squashfs image of a container image's layers, and its settings. `name` is as for
    /// [`Source::open`]. Only the manifest is read if the cache has that image.
    pub fn container_root(&self, name: &str, progress: Progress) -> Result<(PathBuf, Defaults)> {
        let image = Source::open(name)?.resolve()?;
        let key = Key::new("container 2").field(image.id.hex()).finish();
        let settings = self.entry(ROOTS, &format!("{key}.json"), progress, |_, file| {
            fs::write(file, serde_json::to_vec(&image.defaults()?).expect("plain data is JSON"))
                .context("write", file)
        })?;
        let defaults = fs::read(&settings)
            .and_then(|text| Ok(serde_json::from_slice::<Defaults>(&text)?))
            .context("read", &settings)?;
        let root = self.root(&key, progress, |work, file| {
            let refuse =
                |error: io::Error| Error::BadInput { input: name.to_owned(), reason: error.to_string() };
            let mut tree = flatten(&image, spool(work)?, progress).map_err(refuse)?;
            defaults
                .working_dir
                .iter()
                .try_for_each(|dir| tree.ensure_dir(Path::new(dir)))
                .map_err(refuse)?;
            progress("writing the root image");
            squashfs::build(file, |output| tree.write_tar(output))
        })?;
        Ok((root, defaults))
    }
}

fn flatten(image: &Image, spool: File, progress: Progress) -> io::Result<Tree> {
    let most_for = |stored: u64| stored.saturating_mul(LARGEST_RATIO).saturating_add(ALLOWANCE);
    let declared = image.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.size));
    let content = most_for(declared).min(GUEST_LIMITS.content);
    let mut stack = Tree::stack(spool, Limits { content, ..GUEST_LIMITS });
    let (stored, decoded) = (Cell::new(0), Cell::new(0));
    for (index, layer) in image.layers.iter().enumerate() {
        let (title, start) = (format!("layer {} of {}", index + 1, image.layers.len()), stored.get());
        let report = |before: u64, done: u64| {
            if before == start || before / REPORT_EVERY < done / REPORT_EVERY {
                progress(&format!("{title}: {} of {} MiB", (done - start) >> 20, layer.size >> 20));
            }
            Ok(())
        };
        // A manifest may declare a large layer that never comes, so only what has come counts here.
        let check = |_, done| match done > most_for(stored.get()) {
            true => {
                Err(invalid(format!("its files come to more than {LARGEST_RATIO} times their stored size")))
            }
            false => Ok(()),
        };
        let reader = image
            .layer(index, |reader| compression::decode(Counting { reader, total: &stored, notice: report }))
            .map_err(io::Error::other)?;
        let mut tar = Counting { reader, total: &decoded, notice: check };
        let apply = || {
            stack.apply(&mut tar)?;
            // The digest is checked at the very end.
            match io::copy(&mut tar.take(LARGEST_TRAILER), &mut io::sink())? {
                LARGEST_TRAILER => Err(invalid("it goes on long after its archive has ended")),
                _ => Ok(()),
            }
        };
        apply().map_err(|error| io::Error::other(format!("{title}: {error}")))?;
    }
    Some(stack.finish()).filter(|tree| !tree.is_empty()).ok_or_else(|| invalid("it holds no files"))
}

struct Counting<'a, R, F> {
    reader: R,
    total: &'a Cell<u64>,
    /// Is given the total before and after each read.
    notice: F,
}

impl<R: Read, F: Fn(u64, u64) -> io::Result<()>> Read for Counting<'_, R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let before = self.total.replace(self.total.get() + count as u64);
        (self.notice)(before, self.total.get()).map(|()| count)
    }
}
